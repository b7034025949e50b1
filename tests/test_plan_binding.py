"""A plan, its measured effect and the cache are bound to a model's weights."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoProcessor

from cast_export import CheckFailed, InputError, Plan, bake, calibrate, export_onnx, fold, load, steer
from cast_export.checkpoints import fingerprint
from cast_export.record import PLAN_FILE
from tests.helpers import folding
from tests.helpers.tiny_models import build_tiny_model

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def copy_with_edit(source, directory, pattern, edit):
    """Copy a checkpoint, and apply `edit` in place to the last tensor whose key contains `pattern`."""
    shutil.copytree(source, directory)
    tensors = load_file(source / "model.safetensors")
    key = max(key for key in tensors if pattern in key)
    tensors[key] = tensors[key].clone()
    edit(tensors[key])
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})
    return directory


def perturb_tensor(tensor):
    tensor.add_(
        0.01 * tensor.abs().mean() * torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0))
    )


def swap_rows(tensor):
    tensor[[5, 6]] = tensor[[6, 5]]


def calibrate_unchecked(model, data_file):
    return calibrate(model, data_file, top_k=6, check=False)


@pytest.fixture
def measured_plan(get_tiny_model, data_file, short_completions):
    return calibrate(get_tiny_model("llava"), data_file, alpha=0.02)


@pytest.mark.parametrize(
    ("pattern", "edit"),
    [
        ("language_model.model.layers.1.mlp.up_proj", perturb_tensor),
        ("vision_tower", perturb_tensor),
        ("multi_modal_projector", perturb_tensor),
        ("language_model.model.norm", perturb_tensor),
        ("lm_head", swap_rows),
    ],
)
def test_plan_on_fine_tuned_model_is_refused(pattern, edit, baked, get_tiny_model, data_file, tmp_path):
    tuned_directory = copy_with_edit(get_tiny_model("llava"), tmp_path / "tuned", pattern, edit)
    with pytest.raises(InputError, match="whose weights differ"):
        fold(tuned_directory, baked.plan, tmp_path / "out")
    with pytest.raises(InputError, match="whose weights differ"):
        bake(tuned_directory, tmp_path / "out", data_file, plan=baked.plan, check=False)
    with (
        pytest.raises(InputError, match="whose weights differ"),
        steer(folding.load_with_transformers(tuned_directory), baked.plan),
    ):
        pass
    with pytest.raises(InputError, match="whose weights differ"):
        fold(baked.onnx.folder, calibrate_unchecked(tuned_directory, data_file), tmp_path / "out")


def test_plan_on_fine_tuned_experts_is_refused(get_tiny_model, data_file, tmp_path):
    base = get_tiny_model("qwen3_5_moe")
    plan = calibrate_unchecked(base, data_file)
    with steer(folding.load_with_transformers(base), plan):
        pass
    with pytest.raises(InputError, match="whose weights differ"):
        fold(copy_with_edit(base, tmp_path / "tuned", ".experts.", perturb_tensor), plan, tmp_path / "out")


@pytest.mark.parametrize("calibrated_dtype", DTYPES)
def test_plan_on_copy_in_any_dtype_and_sharding_folds(calibrated_dtype, data_file, tmp_path):
    plan = calibrate_unchecked(build_tiny_model("llava", tmp_path / "base", calibrated_dtype), data_file)
    for index, dtype in enumerate(DTYPES):
        copy = build_tiny_model("llava", tmp_path / f"copy{index}", dtype, max_shard_size="100KB")
        assert fold(copy, plan, tmp_path / f"out{index}").folder.is_dir()
        with steer(folding.load_with_transformers(copy, dtype), plan):
            pass


def test_bake_with_plan_of_another_model_measures_again(measured_plan, get_tiny_model, data_file, tmp_path):
    tuned_directory = copy_with_edit(
        get_tiny_model("llava"),
        tmp_path / "tuned",
        "language_model.model.norm",
        lambda tensor: tensor.mul_(2),
    )
    result = bake(tuned_directory, tmp_path / "out", data_file, plan=measured_plan)
    old, new = (plan.metadata["effect"]["drift"]["divergence"] for plan in (measured_plan, result.plan))
    assert new > 2 * old
    with pytest.raises(InputError, match="whose weights differ"):
        fold(get_tiny_model("llava"), result.plan, tmp_path / "back")


def test_fold_of_plan_without_fingerprint_reports_no_effect(measured_plan, get_tiny_model, tmp_path):
    bound = fold(get_tiny_model("llava"), measured_plan, tmp_path / "bound")
    assert "| POPE" in (bound.folder / "README.md").read_text()
    unbound = fold(
        get_tiny_model("llava"), measured_plan.without_metadata("weight_fingerprint"), tmp_path / "unbound"
    )
    assert "effect" not in Plan.load(unbound.folder / PLAN_FILE).metadata
    assert "was not measured" in (unbound.folder / "README.md").read_text()


def test_fold_into_export_without_fingerprint_compares_the_base(baked, get_tiny_model, data_file, tmp_path):
    unbound = fold(
        get_tiny_model("llava"), baked.plan.without_metadata("weight_fingerprint"), tmp_path / "unbound"
    )
    export = export_onnx(unbound.folder, tmp_path / "onnx").folder
    fold(export, baked.plan, tmp_path / "same")
    tuned_directory = copy_with_edit(get_tiny_model("llava"), tmp_path / "tuned", "lm_head", swap_rows)
    with pytest.raises(InputError, match="whose weights differ"):
        fold(export, calibrate_unchecked(tuned_directory, data_file), tmp_path / "other")


def test_cache_key_follows_content_of_weights_and_tokenizer(get_tiny_model, tmp_path):
    base = get_tiny_model("llava")
    extended = shutil.copytree(base, tmp_path / "extended")
    processor = AutoProcessor.from_pretrained(base)
    processor.tokenizer.add_tokens(["image"])
    processor.save_pretrained(extended)
    variants = [
        base,
        extended,
        copy_with_edit(base, tmp_path / "head", "lm_head", swap_rows),
        copy_with_edit(base, tmp_path / "decoder", "layers.2.mlp.up_proj", swap_rows),
    ]
    assert len({load(directory).key for directory in variants}) == len(variants)
    assert load(shutil.copytree(base, tmp_path / "same")).key == load(base).key


def test_cache_key_follows_weights_modified_in_memory(get_tiny_model):
    model = load(get_tiny_model("llava"))
    key = model.key
    swap_rows(model.network.lm_head.weight)
    assert model.key != key


def test_unchanged_weights_file_is_hashed_once(get_tiny_model, monkeypatch):
    key = load(get_tiny_model("llava")).key
    monkeypatch.setattr(fingerprint, "_hash_tensor", None)
    assert load(get_tiny_model("llava")).key == key


@pytest.mark.parametrize("override", [{"alpha": 0.5}, {"top_k": 3}, {"layers": (0, 1)}])
def test_paper_override_on_fitted_plan_needs_the_recipe_name(
    override, baked, get_tiny_model, data_file, tmp_path
):
    fitted = baked.plan.with_strengths(np.full((3, 4), 0.3, np.float32), recipe="fitted")
    with pytest.raises(InputError, match=r"scale=FACTOR.*recipe='paper'"):
        fold(get_tiny_model("llava"), fitted, tmp_path / "out", **override)
    with pytest.raises(InputError, match=r"scale=FACTOR.*recipe='paper'"):
        bake(get_tiny_model("llava"), tmp_path / "out", data_file, plan=fitted, **override)
    result = fold(get_tiny_model("llava"), fitted, tmp_path / "out", recipe="paper", **override)
    assert np.array_equal(result.plan.strengths, fitted.with_top_heads(**override).strengths)


def test_scale_in_fold_and_bake_multiplies_the_offsets(cli, baked, get_tiny_model, data_file, tmp_path):
    plan_path = baked.folder / PLAN_FILE
    cli("fold", get_tiny_model("llava"), plan_path, "--scale", 0.5, "--out", tmp_path / "folded")
    options = ["--data", data_file, "--top-k", 6, "--no-check", "--scale", 0.5]
    cli("bake", get_tiny_model("llava"), *options, "--out", tmp_path / "baked")
    for name in ("folded", "baked"):
        np.testing.assert_array_equal(Plan.load(tmp_path / name / PLAN_FILE).offsets, baked.plan.offsets / 2)
    for scale in (0, "nan"):
        assert (
            "scale"
            in cli(
                "fold", get_tiny_model("llava"), plan_path, "--scale", scale, "--out", tmp_path / "x", code=2
            ).stderr
        )


@pytest.mark.parametrize(
    ("override", "is_rejected"),
    [
        ({"alpha": 1.5}, True),
        ({"top_k": 6}, True),
        ({"recipe": "paper"}, True),
        ({"alpha": 2}, True),
        ({"top_k": 9}, True),
        ({"scale": 2}, True),
        ({"alpha": 3, "scale": 0.5}, True),
        ({"alpha": 30, "top_k": 5}, True),
        ({"scale": 0.5}, False),
        ({"top_k": 2}, False),
    ],
)
def test_rejected_plan_stays_rejected_unless_weakened(override, is_rejected, baked, get_tiny_model, tmp_path):
    rejected_plan = baked.plan.with_metadata(
        effect={"plan": baked.plan.key, "problems": ["Recall is worse."]}
    )
    if is_rejected:
        with pytest.raises(CheckFailed, match="Recall is worse"):
            fold(get_tiny_model("llava"), rejected_plan, tmp_path / "out", **override)
        return
    weaker_directory = fold(get_tiny_model("llava"), rejected_plan, tmp_path / "out", **override).folder
    assert "A stronger form of it failed its check" in (weaker_directory / "README.md").read_text()
    with pytest.raises(CheckFailed, match="Recall is worse"):
        fold(get_tiny_model("llava"), weaker_directory / PLAN_FILE, tmp_path / "restored", alpha=1.5, top_k=6)
