"""The weight route and the LoRA: gates, the fold, verification and the fallback to an exact route."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from cast_export import CheckFailed, InputError, Plan, bake, calibrate, fold, load, steer, verify
from cast_export.architectures import identify_family
from cast_export.architectures.source import resolve_model_source
from cast_export.calibration import gates as gates_module
from cast_export.datasets import read_dataset
from cast_export.datasets.long_text import iter_training_texts, read_validation_text
from tests.helpers.folding import (
    assert_equals_hooks,
    decode_logits,
    edit_json,
    fold_random_plan,
    load_with_transformers,
    make_padded_batch,
)
from tests.helpers.tiny_models import TINY_FAMILIES, add_random_gates, build_tiny_model, make_random_plan

QWEN_FAMILIES = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"]
pytestmark = pytest.mark.usefixtures("short_completions")


def make_plan(directory):
    return make_random_plan(identify_family(resolve_model_source(directory)))


def edit_tensors(path, suffix, edit):
    tensors = load_file(path)
    edited = {key: edit(tensor) for key, tensor in tensors.items() if key.endswith(suffix)}
    assert edited
    save_file(tensors | edited, path, {"format": "pt"})


def describe_tensors(directory):
    tensors = (item for path in directory.glob("*.safetensors") for item in load_file(path).items())
    return {key: (tensor.shape, tensor.dtype) for key, tensor in tensors}


@pytest.fixture(scope="module")
def constant_input_model(tmp_path_factory):
    """A Qwen2-VL in which, as in a trained model, a combination of each `o_proj`'s inputs is constant."""
    directory = build_tiny_model("qwen2_vl", tmp_path_factory.mktemp("constant") / "qwen2_vl")
    index = torch.tensor([0])
    edit_tensors(directory / "model.safetensors", "v_proj.weight", lambda x: x.index_fill(0, index, 0))
    edit_tensors(directory / "model.safetensors", "v_proj.bias", lambda x: x.index_fill(0, index, 1))
    return directory


@pytest.fixture(scope="module")
def weight_output(constant_input_model, data_file, tmp_path_factory):
    out, plan = tmp_path_factory.mktemp("weight") / "out", make_plan(constant_input_model)
    return bake(constant_input_model, out, data_file, plan=plan, check=False, onnx=True)


@pytest.fixture(scope="module")
def lora_output(constant_input_model, weight_output, tmp_path_factory):
    return fold(
        constant_input_model, weight_output.plan, tmp_path_factory.mktemp("lora") / "out", format="lora"
    )


@pytest.mark.parametrize("name", TINY_FAMILIES)
def test_weight_route_on_each_family_keeps_layout_and_equals_gated_hooks(name, get_tiny_model, tmp_path):
    base, out = get_tiny_model(name), tmp_path / "out"
    family, plan, _ = fold_random_plan(base, out, route="weight")
    base_config, config = (json.loads((path / "config.json").read_text()) for path in (base, out))
    assert config == base_config | {"cast_export": {"route": "weight"}}
    assert describe_tensors(out) == describe_tensors(base)
    assert_equals_hooks(base, out, family, plan)


@pytest.mark.parametrize("name", QWEN_FAMILIES)
def test_fold_of_qwen_takes_weight_route_only_with_gates(name, get_tiny_model, tmp_path):
    base = get_tiny_model(name)
    plan = make_plan(base)
    assert fold(base, plan, tmp_path / "exact").record.details["exact"]
    assert fold(base, add_random_gates(plan), tmp_path / "gated").record.details["route"] == "weight"


def test_fold_with_free_bias_stays_exact(get_tiny_model, tmp_path):
    base = get_tiny_model("llava")
    details = fold(base, add_random_gates(make_plan(base)), tmp_path / "out").record.details
    assert (details["route"], details["exact"]) == ("attention_bias", True)


@pytest.mark.parametrize("options", [{"route": "weight"}, {"format": "lora"}])
def test_fold_without_gates_names_remedy(options, get_tiny_model, tmp_path):
    base = get_tiny_model("qwen2_vl")
    with pytest.raises(InputError, match=r"no gates.*`bake`"):
        fold(base, make_plan(base), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_plan_gates_survive_saving_and_are_validated(tmp_path):
    plan = add_random_gates(Plan(np.ones((2, 3, 4)), np.ones((2, 3))))
    plan.save(tmp_path / "plan.safetensors")
    assert np.array_equal(Plan.load(tmp_path / "plan.safetensors").with_scale(2).gates, plan.gates)
    with pytest.raises(InputError, match=r"gates has shape \[2, 3\].*here \[2, 12\]"):
        replace(plan, gates=np.ones((2, 3)))
    with pytest.raises(InputError, match="gates holds NaN"):
        replace(plan, gates=plan.gates * np.nan)


def test_plan_with_other_gates_loses_gated_effect():
    plan = add_random_gates(Plan(np.ones((2, 3, 4)), np.ones((2, 3))))
    plan = plan.with_effect({"plan": plan.key, "gates": plan.gates_key})
    assert "effect" in plan.metadata
    assert "effect" not in add_random_gates(plan, seed=1).metadata


def test_solve_gate_with_zero_input_finds_constant_combination():
    inputs = torch.randn(500, 4, generator=torch.Generator().manual_seed(0))
    inputs[:, 1], inputs[:, 3] = 2 - inputs[:, 0], 0
    gate = gates_module.solve_gate(inputs.T @ inputs / 500, inputs.mean(0))
    assert gate.tolist() == pytest.approx([0.5, 0.5, 0, 0], abs=1e-3)


def test_fit_gates_in_layer_groups_gives_same_gates(
    constant_input_model, weight_output, data_file, monkeypatch
):
    model, samples = load(constant_input_model), read_dataset(data_file).samples
    expected = gates_module.fit_gates(model, weight_output.plan, samples, 0).gates
    monkeypatch.setattr(gates_module, "MAX_MOMENT_BYTES", 1)
    assert np.array_equal(gates_module.fit_gates(model, weight_output.plan, samples, 0).gates, expected)


def test_validation_text_is_in_no_training_text():
    lines = {line for line in read_validation_text().splitlines() if len(line.strip()) > 60}
    training_lines = {line for text in iter_training_texts() for line in text[:12_000].splitlines()}
    assert len(lines) > 20
    assert len(lines & training_lines) == 0


def test_bake_of_plan_without_gates_adds_them_and_reports_approximation(weight_output):
    assert weight_output.record.details["route"] == "weight"
    assert Plan.load(weight_output.folder / "cast" / "plan.safetensors").gates is not None
    approximation = verify(weight_output.folder).approximation
    assert max(approximation.images, approximation.long_text) < 1e-3
    card = (weight_output.folder / "README.md").read_text()
    assert "weight, approximate" in card
    assert "on long text" in card
    assert "Warning" not in card


def test_onnx_export_of_weight_route_equals_constant_hooks(weight_output):
    verification = weight_output.onnx.verification
    assert verification.approximation is None
    assert verification.max_error < 1e-4


def test_bake_with_poor_gates_takes_exact_route_and_checks_it(constant_input_model, data_file, tmp_path):
    plan = add_random_gates(make_plan(constant_input_model)).with_scale(0.02)
    output = bake(constant_input_model, tmp_path / "out", data_file, plan=plan)
    assert (output.record.details["route"], output.verification.approximation) == ("widen", None)
    assert output.plan.info.validation.gates_key is None
    for text in (output.summary(), (output.folder / "README.md").read_text()):
        assert "The exact widen route was taken" in text


def test_bake_with_requested_weight_route_checks_gated_steering_and_warns(
    constant_input_model, data_file, tmp_path
):
    plan = make_plan(constant_input_model).with_scale(0.02)
    gated_plan = replace(plan, gates=add_random_gates(plan).gates * 0.2)
    output, exact_output = (
        bake(constant_input_model, tmp_path / route, data_file, plan=gated_plan, route=route)
        for route in ("weight", "widen")
    )
    result, exact_result = output.plan.info.validation, exact_output.plan.info.validation
    assert result.gates_key == gated_plan.gates_key
    assert result.divergence.kl_divergence < exact_result.divergence.kl_divergence / 4
    assert "poor approximation" in output.summary()


def test_calibrate_checks_steering_of_default_route(get_tiny_model, data_file):
    plans = [calibrate(get_tiny_model(name), data_file, alpha=0.01) for name in ("qwen2_vl", "llava")]
    assert all(plan.gates is not None for plan in plans)
    assert [plan.info.validation.gates_key for plan in plans] == [plans[0].gates_key, None]


def test_bake_of_plan_on_other_model_fits_new_gates(get_tiny_model, weight_output, data_file, tmp_path):
    plan = weight_output.plan.with_scale(0.02)
    output = bake(get_tiny_model("qwen2_vl"), tmp_path / "out", data_file, plan=plan, route="widen")
    assert not np.allclose(output.plan.gates, plan.gates, atol=0.1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scale", [0, 0.9, 2])
def test_verify_of_weight_route_with_scaled_edit_fails(dtype, scale, tmp_path):
    base = build_tiny_model("qwen3_vl", tmp_path / "base", dtype)
    plan = add_random_gates(make_plan(base))
    out = fold(base, plan, tmp_path / "out").folder
    assert verify(out).max_error < 1e-4
    source = fold(base, plan.with_scale(scale), tmp_path / "scaled").folder if scale else base
    for path in out.glob("*.safetensors"):
        shutil.copy(next(source.glob("*.safetensors")), path)
    with pytest.raises(CheckFailed, match="from gated hooks"):
        verify(out)


def test_verify_with_zero_gates_fails(constant_input_model, weight_output, tmp_path):
    plan = replace(weight_output.plan, gates=weight_output.plan.gates * 0)
    with pytest.raises(CheckFailed, match="an unsteered model would pass too"):
        verify(fold(constant_input_model, plan, tmp_path / "out").folder)


def test_verify_with_hub_id_downloads_repository(weight_output, monkeypatch, cli):
    calls = []
    monkeypatch.setattr(
        "cast_export.api.verification.resolve_output_directory",
        lambda *arguments: calls.append(arguments) or weight_output.folder,
    )
    assert "gated hooks" in cli("verify", "owner/steered", "--revision", "v2").stdout
    assert calls == [("owner/steered", "v2")]


@pytest.mark.parametrize("strength", [1, 2])
def test_lora_in_stock_peft_equals_gated_hooks(strength, constant_input_model, lora_output, tmp_path):
    adapter = shutil.copytree(lora_output.folder, tmp_path / "adapter")
    edit_json(adapter / "adapter_config.json", lambda config: config.update(lora_alpha=strength))
    network = load_with_transformers(constant_input_model)
    inputs = make_padded_batch(
        constant_input_model, identify_family(resolve_model_source(constant_input_model))
    )
    unsteered = decode_logits(network, inputs)
    with steer(network, lora_output.plan.with_scale(strength), gated=True):
        expected = decode_logits(network, inputs)
    model = PeftModel.from_pretrained(network, adapter)
    assert (decode_logits(model, inputs) - expected).abs().max() < 1e-4 < (unsteered - expected).abs().max()
    with model.disable_adapter():
        assert torch.equal(decode_logits(model, inputs), unsteered)


def test_lora_output_has_card_and_verification_and_no_local_path(constant_input_model, lora_output):
    assert (lora_output.record.kind, lora_output.record.verification["runtime"]) == ("lora", "peft")
    assert "library_name: peft" in (lora_output.folder / "README.md").read_text()
    for path in filter(lambda path: path.is_file(), lora_output.folder.rglob("*")):
        assert bytes(constant_input_model.parent) not in path.read_bytes(), path


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda out: edit_tensors(out / "adapter_model.safetensors", "lora_B.weight", torch.zeros_like),
        lambda out: edit_json(out / "adapter_config.json", lambda config: config.update(lora_alpha=2)),
        lambda out: edit_json(out / "adapter_config.json", lambda config: config["target_modules"].pop()),
        lambda out: (out / "adapter_model.safetensors").write_bytes(b""),
    ],
)
def test_verify_of_corrupted_lora_fails(corrupt, lora_output, tmp_path):
    adapter = shutil.copytree(lora_output.folder, tmp_path / "adapter")
    assert verify(adapter).passed
    corrupt(adapter)
    with pytest.raises(CheckFailed):
        verify(adapter)


@pytest.mark.parametrize(
    "target",
    ["calibration.gates.fit_gates", "calibration.pipeline.validate_plan", "folding.write_checkpoint"],
)
@pytest.mark.parametrize("error_type", [RuntimeError, KeyboardInterrupt])
def test_bake_that_fails_after_calibration_keeps_plan(
    target, error_type, get_tiny_model, data_file, tmp_path, monkeypatch
):
    def raise_error(*_arguments, **_keywords):
        raise error_type

    monkeypatch.setattr(f"cast_export.{target}", raise_error)
    with pytest.raises(error_type):
        bake(get_tiny_model("llava"), tmp_path / "out", data_file, alpha=0.01)
    (path,) = tmp_path.glob("out-plan-*.safetensors")
    assert Plan.load(path).offsets.any()


@pytest.mark.parametrize("name", ["gemma3", "paligemma", "qwen3_5", "internvl", "llava_next"])
def test_bake_by_weight_route_on_other_families_verifies(name, get_tiny_model, data_file, tmp_path):
    base = get_tiny_model(name)
    output = bake(base, tmp_path / "out", data_file, plan=make_plan(base), check=False, route="weight")
    assert output.verification.max_error < 1e-4
    assert 0 < output.verification.approximation.long_text < 1


def test_default_image_settings_ignore_processor_args(get_tiny_model, builtin_images):
    def count_image_tokens(model):
        return next(iter(model.image_encoder.encode_images(builtin_images[:1]))).features.shape[1]

    stock_model = load(get_tiny_model("idefics3"))
    model = load(
        get_tiny_model("idefics3"), processor_args={"do_image_splitting": True, "size": {"longest_edge": 96}}
    )
    assert stock_model.with_default_image_settings() is None
    default_count = count_image_tokens(model.with_default_image_settings())
    assert count_image_tokens(stock_model) == default_count != count_image_tokens(model)
