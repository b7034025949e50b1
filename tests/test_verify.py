"""`verify` must fail for every way in which an output directory can lose its steering."""

import json
import shutil

import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import load_file, save_file

from cast_export import CheckFailed, InputError, Plan, bake, export_onnx, fold, load, steer, verify
from cast_export.architectures.source import find_base_model
from cast_export.record import PLAN_FILE
from cast_export.verification.result import compare_logits
from tests.helpers.exports import scale_initializers
from tests.helpers.folding import edit_json
from tests.helpers.tiny_models import build_tiny_model


@pytest.fixture
def directory_copy(baked, tmp_path):
    return shutil.copytree(baked.folder, tmp_path / "copy")


def test_verify_intact_checkpoint_and_export_pass(baked, cli):
    for output, tolerance in ((baked, 1e-3), (baked.onnx, 5e-3)):
        verification = json.loads(cli("verify", output.folder, "--json").stdout)
        assert verification["passed"]
        assert (
            verification["max_error"]
            < verification["tolerance"]
            == tolerance
            < verification["unsteered_error"]
        )


def test_verify_zeroed_bias_fails(directory_copy, cli):
    tensors = load_file(directory_copy / "model.safetensors")
    zeroed = {key: value * 0 if key.endswith("o_proj.bias") else value for key, value in tensors.items()}
    save_file(zeroed, directory_copy / "model.safetensors", {"format": "pt"})
    verification = json.loads(cli("verify", directory_copy, "--json", code=1).stdout)["verification"]
    assert not verification["passed"]
    assert verification["max_error"] == pytest.approx(verification["unsteered_error"], abs=1e-4)


@pytest.mark.parametrize("output_type", ["checkpoint", "onnx"])
def test_verify_mismatched_alpha_fails(baked, output_type, tmp_path):
    directory_copy = shutil.copytree(
        (baked.onnx if output_type == "onnx" else baked).folder, tmp_path / "copy"
    )
    baked.plan.with_top_heads(1.4, 6).write(directory_copy / PLAN_FILE)
    with pytest.raises(CheckFailed, match="from hook steering"):
        verify(directory_copy)


def test_verify_disabled_attention_bias_fails(directory_copy):
    edit_json(
        directory_copy / "config.json", lambda config: config["text_config"].update(attention_bias=False)
    )
    with pytest.raises(CheckFailed, match="unexpected tensors"):
        verify(directory_copy)


def test_verify_changed_processor_fails(directory_copy):
    edit_json(
        directory_copy / "processor_config.json",
        lambda config: config["image_processor"].update(do_normalize=False),
    )
    with pytest.raises(CheckFailed, match="from hook steering"):
        verify(directory_copy)


def test_bake_with_negligible_plan_fails_as_inconclusive(baked, get_tiny_model, data_file, tmp_path):
    with pytest.raises(CheckFailed, match="inconclusive"):
        bake(get_tiny_model("llava"), tmp_path / "out", data_file, plan=baked.plan, alpha=1e-6, check=False)
    assert [path.name for path in tmp_path.iterdir()] == ["out-review"]  # it holds the detected labels


def test_verify_moved_base_requires_base_argument(baked, get_tiny_model, tmp_path, cli):
    original_directory = shutil.copytree(get_tiny_model("llava"), tmp_path / "first")
    fold(original_directory, baked.plan, tmp_path / "out")
    original_directory.rename(tmp_path / "moved")
    with pytest.raises(InputError, match="base model"):
        verify(tmp_path / "out")
    assert "--base" in cli("verify", tmp_path / "out", code=2).output
    assert verify(tmp_path / "out", base=tmp_path / "moved").passed


@pytest.mark.parametrize("precision", ["fp16", "int8", "int4"])
def test_export_in_reduced_precision_is_closer_to_steered_model_than_base(baked, precision, tmp_path):
    strong = fold(baked.folder.with_name("steered-onnx"), baked.plan, tmp_path / "swapped", alpha=6)
    assert verify(strong.folder).passed
    checkpoint = fold(find_base_model(baked.record.base).directory, strong.plan, tmp_path / "strong")
    verification = export_onnx(checkpoint.folder, tmp_path / "out", precision=precision).verification
    assert verification.tolerance is None
    assert 0 < verification.divergence < verification.unsteered_divergence


@pytest.mark.parametrize(
    ("torch_dtype", "onnx_precision", "fraction", "stored_dtype", "passed"),
    [
        ("float32", "int4", 0.7, "int4", True),
        ("float32", "int4", 0.3, "int4", False),
        ("float32", "fp16", 0.7, "fp16", False),
        ("bfloat16", "int4", 0.7, "int4", True),
        ("bfloat16", "fp32", 0.7, "bfloat16", False),
        ("bfloat16", None, 0.9, "bfloat16", True),
        ("float32", "fp32", 0.9, "float32", False),
    ],
)
def test_compare_logits_with_partial_steering_applies_precision_threshold(
    torch_dtype, onnx_precision, fraction, stored_dtype, passed
):
    base, steering_effect = torch.randn(2, 2, 32, 50, generator=torch.Generator().manual_seed(0))
    verification = compare_logits(
        base + fraction * steering_effect,
        base + steering_effect,
        base,
        runtime="",
        torch_dtype=torch_dtype,
        onnx_precision=onnx_precision,
    )
    assert verification.passed == passed
    assert verification.as_dict()["dtype"] == stored_dtype


@pytest.fixture(scope="module")
def exports(baked, tmp_path_factory):
    root = tmp_path_factory.mktemp("exports")
    return {
        name: export_onnx(baked.folder, root / name, precision=name).folder
        for name in ("fp16", "int8", "int4")
    }


@pytest.mark.parametrize("precision", ["fp16", "int8", "int4"])
@pytest.mark.parametrize(
    ("graph", "pattern", "factor", "message"),
    [
        ("decoder", "o_proj.bias", 0.5, "steering biases"),
        ("decoder", "o_proj.bias", 2, "steering biases"),
        ("decoder", "o_proj.bias", 10, "steering biases"),
        ("decoder", "o_proj.bias", 1.05, "steering biases"),
        ("decoder", "weight", 1.5, "decoder's"),
        ("vision", "", 0, "vision encoder's"),
        ("vision", "", 0.8, "vision encoder's"),
        ("vision", "", np.nan, "NaN"),
        ("embed", "", 1.2, "token embedding's"),
    ],
)
def test_verify_corrupted_reduced_precision_export_fails(
    exports, precision, graph, pattern, factor, message, tmp_path
):
    directory_copy = shutil.copytree(exports[precision], tmp_path / "copy")
    scale_initializers(directory_copy, graph, pattern, factor)
    with pytest.raises(CheckFailed, match=message):
        verify(directory_copy)


def test_verify_export_with_disconnected_bias_fails(exports, tmp_path):
    path = next(shutil.copytree(exports["int4"], tmp_path / "copy").glob("onnx/decoder*.onnx"))
    model = onnx.load(path, load_external_data=False)
    for node in model.graph.node:
        if any(name.endswith("o_proj.bias") for name in node.input):
            node.op_type = "Identity"
            del node.input[1]
    onnx.save(model, path)
    with pytest.raises(CheckFailed, match="steering biases"):
        verify(tmp_path / "copy")


def test_verify_checkpoint_overflowing_in_default_dtype_fails(tmp_path):
    base = build_tiny_model("llava", tmp_path / "base", torch.float16)
    plan = Plan(np.ones((3, 4, 16)), np.ones((3, 4)))
    assert verify(fold(base, plan, tmp_path / "intact").folder).bounds["default_dtype"].error < 1.5
    strong = fold(
        build_tiny_model("llava", tmp_path / "float32"), plan, tmp_path / "strong", scale=1e5
    ).folder
    assert verify(strong).passed
    edit_json(strong / "config.json", lambda config: config.update(dtype="float16"))
    with pytest.raises(CheckFailed, match="In float16, which from_pretrained selects"):
        verify(strong)


def test_verify_checkpoint_exact_only_in_float32_fails(tmp_path):
    base = build_tiny_model("llava", tmp_path / "base", torch.bfloat16)
    directory = fold(base, Plan(np.ones((3, 4, 16)), np.full((3, 4), 0.2)), tmp_path / "out").folder
    assert verify(directory).passed
    # A value bias that the output bias cancels: exact in float32, and a loss of 5 bits in bfloat16.
    tensors = {key: value.clone() for key, value in load_file(directory / "model.safetensors").items()}
    attention = "language_model.model.layers.0.self_attn"
    tensors[f"{attention}.v_proj.bias"] += 32
    tensors[f"{attention}.o_proj.bias"] -= 32 * tensors[f"{attention}.o_proj.weight"].float().sum(1)
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})
    with pytest.raises(CheckFailed, match="its error in bfloat16"):
        verify(directory)


def test_steer_on_baked_model_raises(baked):
    with (
        pytest.raises(InputError, match="already steered"),
        steer(load(baked.folder), Plan.load(baked.folder / PLAN_FILE)),
    ):
        pass
