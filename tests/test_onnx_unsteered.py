"""The ONNX export of a base model, verified against transformers."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import cast_export
from cast_export.errors import CheckFailed, InputError
from cast_export.evaluation.variants import create_variants
from cast_export.options import RuntimeOptions, SourceOptions
from cast_export.plan import Plan
from cast_export.record import PLAN_FILE
from tests.helpers.exports import fold_checkpoint, scale_initializers


@pytest.fixture(scope="module")
def export(get_tiny_model, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("unsteered") / "onnx"
    return cast_export.export_onnx(get_tiny_model("llava"), output_directory, precision=["fp32", "int8"])


@pytest.fixture(scope="module")
def checkpoint(get_tiny_model, tmp_path_factory):
    return fold_checkpoint(get_tiny_model("llava"), tmp_path_factory.mktemp("unsteered") / "baked")


def test_export_of_base_model_claims_no_steering(export):
    assert export.verification.max_error < 1e-4
    assert (export.verdict, export.as_dict()["verdict"]) == ("unsteered", "unsteered")
    assert "with no steering" in export.summary()
    assert "of transformers" in cast_export.verify(export.folder).summary()
    card = (export.folder / "README.md").read_text().replace("cast-export", "").lower()
    assert not [word for word in ("steer", "cast ", "hook", "shift") if word in card]
    assert "```js" in card
    assert not list(export.folder.rglob("*.html"))


@pytest.mark.parametrize("name", ["idefics3", "qwen2_5_vl", "gemma3"])
def test_onnx_command_with_base_model_verifies_it(name, cli, get_tiny_model, tmp_path):
    result = json.loads(cli("onnx", get_tiny_model(name), "--out", tmp_path / "out", "--json").stdout)
    assert result["details"]["steered"] is False
    assert result["verification"]["max_error"] < 1e-4


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("vision_encoder", "precision=fp32, its logits are .* from transformers"),
        ("vision_encoder_quantized", "precision=int8, the vision encoder"),
        ("embed_tokens_quantized", "precision=int8, the token embedding"),
        ("decoder_model_merged_quantized", "precision=int8, the decoder"),
    ],
)
def test_verify_with_corrupt_graph_fails(graph, message, export, tmp_path):
    directory = shutil.copytree(export.folder, tmp_path / "out")
    scale_initializers(directory, graph, "weight", 1.5)
    with pytest.raises(CheckFailed, match=message):
        cast_export.verify(directory)


def test_fold_into_unsteered_export_steers_it(export, checkpoint, tmp_path):
    folded = cast_export.fold(export.folder, checkpoint / PLAN_FILE, tmp_path / "folded").folder
    assert "of hook steering" in cast_export.verify(folded).summary()
    assert "with CAST steering" in (folded / "README.md").read_text()

    mixed = shutil.copytree(export.folder, tmp_path / "mixed")
    shutil.copy(folded / "onnx/decoder_model_merged_quantized.onnx", mixed / "onnx")
    with pytest.raises(CheckFailed, match="precision=int8, the attention biases"):
        cast_export.verify(mixed)


def test_fold_with_zero_plan_of_unsteered_export_raises(export, tmp_path):
    with pytest.raises(InputError, match="steers no head"):
        cast_export.fold(export.folder, export.folder / PLAN_FILE, tmp_path / "folded")


def test_fold_with_plan_of_other_weights_raises(export, checkpoint, tmp_path):
    signature = Plan.load(export.folder / PLAN_FILE).metadata["weight_signature"]
    plan = Plan.load(checkpoint / PLAN_FILE).with_metadata(weight_signature=[row[::-1] for row in signature])
    with pytest.raises(InputError, match="for another model"):
        cast_export.fold(export.folder, plan, tmp_path / "folded")


def test_export_of_steered_checkpoint_without_record_raises(checkpoint, tmp_path):
    directory = shutil.copytree(checkpoint, tmp_path / "baked", ignore=shutil.ignore_patterns("cast"))
    with pytest.raises(InputError, match=r"record\.json"):
        cast_export.export_onnx(directory, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_unsteered_export_where_steering_is_required_raises(export, checkpoint):
    with pytest.raises(InputError, match="is an ONNX export"):
        cast_export.bake(export.folder, export.folder.with_name("rebaked"))
    with pytest.raises(InputError, match="is unsteered"):
        cast_export.generate(export.folder, "Hi", compare=True)
    with pytest.raises(InputError, match="is an ONNX export"):
        create_variants([export.folder], [checkpoint / PLAN_FILE], [], SourceOptions(), RuntimeOptions())


def test_eval_with_unsteered_export_as_baseline_compares_it(cli, export, checkpoint, data_file, tmp_path):
    steered = cast_export.fold(export.folder, checkpoint / PLAN_FILE, tmp_path / "steered").folder
    options = ("--data", data_file, "--samples", 2, "--max-new-tokens", 2, "--out", tmp_path / "results")
    result = cli("eval", "pope", export.folder, steered, "--precision", "int8", *options)
    assert result.stderr.count("at --precision int8") >= 2
    assert (tmp_path / "results/results.json").is_file()


@pytest.mark.parametrize(("name", "is_baked"), [("llava", False), ("llava", True), ("qwen2_vl", False)])
def test_export_with_tied_config_and_distinct_lm_head_keeps_it(name, is_baked, get_tiny_model, tmp_path):
    base = shutil.copytree(get_tiny_model(name), tmp_path / "base")
    config = json.loads((base / "config.json").read_text())
    config["tie_word_embeddings"] = config["text_config"]["tie_word_embeddings"] = True
    (base / "config.json").write_text(json.dumps(config))
    tensors = load_file(base / "model.safetensors")
    (embedding,) = (tensor for key, tensor in tensors.items() if key.endswith("embed_tokens.weight"))
    head_key = next((key for key in tensors if key.endswith("lm_head.weight")), "lm_head.weight")
    tensors[head_key] = torch.roll(embedding, 1, 0)
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    model = fold_checkpoint(base, tmp_path / "baked") if is_baked else base
    assert cast_export.export_onnx(model, tmp_path / "out").verification.max_error < 1e-4
