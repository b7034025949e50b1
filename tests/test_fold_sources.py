"""Checkpoints as people have them fold alike; broken ones are refused with a remedy."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from cast_export.architectures import identify_family
from cast_export.architectures.source import resolve_model_source
from cast_export.errors import InputError
from cast_export.folding import require_foldable, select_route
from cast_export.hooks import compute_projection_signature
from cast_export.plan import Plan
from tests.helpers.folding import assert_equals_hooks, edit_json, fold_random_plan, load_with_transformers
from tests.helpers.tiny_models import build_tiny_model, make_random_plan

O_PROJ = "language_model.model.layers.0.self_attn.o_proj"


@pytest.fixture(scope="module")
def intact_model(tmp_path_factory):
    return build_tiny_model("llava", tmp_path_factory.mktemp("llava"))


@pytest.fixture
def base(intact_model, tmp_path):
    return shutil.copytree(intact_model, tmp_path / "modèle de base")


def pop_tensors(directory):
    tensors = {key: tensor.clone() for key, tensor in load_file(directory / "model.safetensors").items()}
    (directory / "model.safetensors").unlink()
    return tensors


def edit_tensors(directory, **changes):
    tensors = pop_tensors(directory) | changes
    save_file(
        {key: value for key, value in tensors.items() if value is not None}, directory / "model.safetensors"
    )


def split_into_shards(directory, stem="model", suffix="safetensors", save=save_file):
    tensors = list(pop_tensors(directory).items())
    parts = {f"{stem}-{part}.{suffix}": dict(tensors[part::3]) for part in range(3)}
    for name, part in parts.items():
        save(part, directory / name)
    weight_map = {key: name for name, part in parts.items() for key in part}
    (directory / f"{stem}.{suffix}.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": weight_map})
    )


def save_as_pickle(directory):
    torch.save(pop_tensors(directory), directory / "pytorch_model.bin")


def save_as_pickled_shards(directory):
    split_into_shards(directory, "pytorch_model", "bin", torch.save)


def use_module_names(directory):
    state = load_with_transformers(directory).state_dict()
    save_file({key: tensor.clone() for key, tensor in state.items()}, directory / "new")
    (directory / "new").replace(directory / "model.safetensors")


def add_stale_index(directory):
    (directory / "model.safetensors.index.json").write_text('{"weight_map": {"a": "gone.safetensors"}}')


def duplicate_key(directory):
    split_into_shards(directory)
    last = {key: tensor.clone() for key, tensor in load_file(directory / "model-2.safetensors").items()}
    key = next(key for key in load_file(directory / "model-0.safetensors") if "language_model" in key)
    save_file(
        last | {key: load_file(directory / "model-0.safetensors")[key] * 2}, directory / "model-2.safetensors"
    )


def add_attention_biases(directory):
    edit_json(directory / "config.json", lambda config: config["text_config"].update(attention_bias=True))
    weights = load_file(directory / "model.safetensors")
    attention = {key: len(w) for key, w in weights.items() if "language_model" in key and "self_attn" in key}
    edit_tensors(directory, **{key.replace("weight", "bias"): torch.rand(n) for key, n in attention.items()})


@pytest.mark.parametrize(
    "prepare",
    [
        split_into_shards,
        save_as_pickle,
        save_as_pickled_shards,
        use_module_names,
        add_stale_index,
        duplicate_key,
        add_attention_biases,
    ],
)
def test_fold_any_file_layout_equals_hooks(prepare, base, tmp_path):
    prepare(base)
    family, plan, _ = fold_random_plan(base, tmp_path / "baked")
    assert_equals_hooks(base, tmp_path / "baked", family, plan)


def test_fold_original_tensors_are_unchanged(base, tmp_path):
    fold_random_plan(base, tmp_path / "baked")
    before, after = (load_file(directory / "model.safetensors") for directory in (base, tmp_path / "baked"))
    assert all(torch.equal(tensor, after[key]) for key, tensor in before.items())
    added = {key.replace(".bias", ".weight") for key in after.keys() - before.keys()}
    assert len(added) == 12 and added <= before.keys()


def test_fold_unloaded_bias_on_disk_is_ignored(base, intact_model, tmp_path):
    edit_tensors(base, **{f"{O_PROJ}.bias": torch.ones(64)})
    family, plan, _ = fold_random_plan(base, tmp_path / "baked")
    assert_equals_hooks(intact_model, tmp_path / "baked", family, plan)


def truncate_safetensors(directory):
    path = directory / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


def truncate_pickle(directory):
    save_as_pickle(directory)
    (directory / "pytorch_model.bin").write_bytes((directory / "pytorch_model.bin").read_bytes()[:5000])


def delete_shard(directory):
    split_into_shards(directory)
    (directory / "model-1.safetensors").unlink()


def point_index_at(path):
    def prepare(directory):
        split_into_shards(directory)
        outside = (directory / "model-1.safetensors").rename(directory.parent / "outside.safetensors")
        index = directory / "model.safetensors.index.json"
        index.write_text(index.read_text().replace("model-1.safetensors", path or str(outside)))

    return prepare


def replace_projection(tensor):
    return lambda directory: edit_tensors(directory, **{f"{O_PROJ}.weight": tensor})


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (truncate_safetensors, "model.safetensors is missing, truncated.*Download"),
        (truncate_pickle, "pytorch_model.bin is missing, truncated"),
        (delete_shard, "model-1.safetensors is missing"),
        (pop_tensors, "has no weights"),
        (point_index_at("../outside.safetensors"), "points outside its directory"),
        (point_index_at(None), "points outside its directory"),
        (replace_projection(None), "no tensor for .*o_proj.weight"),
        (replace_projection(torch.zeros(64, 32)), "do not match its config.json"),
        (replace_projection(torch.zeros(64, 64, dtype=torch.int8)), "then quantize"),
        (lambda directory: (directory / "config.json").write_text("{"), "Cannot read .*config.json"),
        (
            lambda directory: (directory / "adapter_config.json").write_text("{}"),
            "both a model's weights and",
        ),
    ],
)
def test_fold_corrupted_checkpoint_is_rejected(corrupt, message, base, tmp_path):
    corrupt(base)
    with pytest.raises(InputError, match=message):
        fold_random_plan(base, tmp_path / "baked")
    assert not list(tmp_path.glob("baked/*"))
    with pytest.raises(InputError, match=message):
        require_foldable(source := resolve_model_source(base), select_route(identify_family(source)))


@pytest.mark.parametrize("name", ["llava", "qwen2_vl"])
def test_fold_float16_overflow_is_rejected(name, tmp_path):
    base = build_tiny_model(name, tmp_path / "base", torch.float16)
    plan = make_random_plan(identify_family(resolve_model_source(base)))
    with pytest.raises(InputError, match=r"overflows float16.*Lower"):
        fold_random_plan(base, tmp_path / "baked", Plan(plan.shifts, plan.strengths * 1e6))


def test_fold_plan_of_another_model_is_rejected(base, tmp_path):
    family, model = identify_family(resolve_model_source(base)), load_with_transformers(base)
    plan = make_random_plan(family)
    with pytest.raises(InputError, match="another model: its"):
        fold_random_plan(base, tmp_path / "shape", Plan(plan.shifts[:2], plan.strengths[:2]))
    signed = plan.with_metadata(
        weight_signature=compute_projection_signature(map(model.get_submodule, family.projections))
    )
    fold_random_plan(base, tmp_path / "same", signed)
    replace_projection(torch.rand(64, 64))(base)
    with pytest.raises(InputError, match="whose weights differ"):
        fold_random_plan(base, tmp_path / "other", signed)
