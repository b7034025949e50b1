"""An export with several precisions in one directory."""

import json
import shutil

import numpy as np
import onnx
import pytest

import cast_export
from cast_export.errors import CheckFailed, InputError
from cast_export.evaluation.variants import create_variants
from cast_export.onnx import layout
from cast_export.onnx.runtime import OnnxModel
from cast_export.options import RuntimeOptions, SourceOptions
from cast_export.record import PLAN_FILE, RECORD_FILE
from tests.helpers.exports import export_checkpoint, fold_checkpoint, scale_initializers

PRECISIONS = ("int8", "fp32", "fp16", "int8-fp16")


@pytest.fixture(scope="module")
def checkpoint(get_tiny_model, tmp_path_factory):
    return fold_checkpoint(get_tiny_model("llava"), tmp_path_factory.mktemp("precisions") / "baked")


@pytest.fixture(scope="module")
def export(checkpoint):
    return cast_export.export_onnx(checkpoint, checkpoint.with_name("onnx"), precision=PRECISIONS)


def read_biases(path):
    tensors = onnx.load(path, load_external_data=False).graph.initializer
    return np.array(
        [onnx.numpy_helper.to_array(item) for item in tensors if item.name.endswith("o_proj.bias")]
    )


def test_export_onnx_with_several_precisions_writes_and_verifies_each(export):
    assert {path.name for path in (export.folder / "onnx").iterdir()} == {
        f"{graph.stem}{suffix}.{extension}"
        for graph in layout.GRAPHS
        for suffix in ("", "_fp16", "_quantized", "_uint8")
        for extension in ("onnx", "onnx_data")
    }
    stored = json.loads((export.folder / RECORD_FILE).read_text())["verification"]
    results = [stored, *stored["other_precisions"]]
    assert [result["dtype"] for result in results] == ["int8", "float32", "fp16", "int8-fp16"]
    assert len({result["max_error"] for result in results}) == len(PRECISIONS)
    card = (export.folder / "README.md").read_text()
    assert "| `int8` | `_quantized` | `q8` |" in card
    assert card.count("Largest logit error") == len(PRECISIONS)


def test_onnx_command_with_one_distinct_precision_writes_no_suffix(cli, checkpoint, export, tmp_path):
    directory = shutil.copytree(export.folder, tmp_path / "out")
    cli("onnx", checkpoint, "--out", directory, "--overwrite", "--precision", "int8", "--precision", "int8")
    assert set(directory.glob("onnx/*.onnx")) == {directory / graph for graph in layout.GRAPHS}
    assert OnnxModel(directory, precision="int8").precision == "int8"


@pytest.mark.parametrize("precision", [[], "", ["fp32", "int2"], None])
def test_export_onnx_with_invalid_precision_raises(precision, checkpoint, tmp_path):
    with pytest.raises(InputError, match="Unknown precision"):
        cast_export.export_onnx(checkpoint, tmp_path / "out", precision=precision)


@pytest.mark.parametrize(("suffix", "precision"), [("_uint8", "int8-fp16"), ("_fp16", "fp16")])
def test_verify_with_one_unsteered_precision_names_it(suffix, precision, export, tmp_path):
    directory = shutil.copytree(export.folder, tmp_path / "out")
    scale_initializers(directory, f"decoder_model_merged{suffix}", "o_proj.bias", 0)
    with pytest.raises(CheckFailed, match=f"at precision={precision}, the steering biases"):
        cast_export.verify(directory)


def test_verify_and_fold_with_missing_graph_raise(export, tmp_path):
    directory = shutil.copytree(export.folder, tmp_path / "out")
    (directory / "onnx/vision_encoder_fp16.onnx").unlink()
    with pytest.raises(InputError, match="vision_encoder_fp16"):
        cast_export.verify(directory)
    with pytest.raises(InputError, match="vision_encoder_fp16"):
        cast_export.fold(directory, directory / PLAN_FILE, tmp_path / "folded")


def test_fold_rewrites_every_precision(export, tmp_path):
    folded = cast_export.fold(export.folder, export.folder / PLAN_FILE, tmp_path / "out", scale=2).folder
    for graph_set in layout.make_graph_sets(PRECISIONS):
        old, new = (
            read_biases(root / graph_set.get_path(layout.DECODER)) for root in (export.folder, folded)
        )
        np.testing.assert_allclose(new, 2 * old, atol=1e-5)
    assert len(cast_export.verify(folded).other_precisions) == len(PRECISIONS) - 1


def test_generate_with_precision_runs_it(cli, export, get_tiny_model):
    arguments = ("--device", "cpu", "--max-new-tokens", 2)
    assert "--precision int8." in cli("generate", export.folder, *arguments).stderr
    assert "--precision fp16." in cli("generate", export.folder, *arguments, "--precision", "fp16").stderr
    with pytest.raises(InputError, match=r"no precision='int4'\. It has int8, fp32, fp16, int8-fp16"):
        cast_export.generate(export.folder, "Hi", precision="int4")
    with pytest.raises(InputError, match="is for an ONNX export"):
        cast_export.generate(get_tiny_model("llava"), "Hi", precision="int8")


def test_eval_variant_at_each_precision_has_its_own_cache_key(export):
    keys = {
        create_variants([export.folder], [], [], SourceOptions(), RuntimeOptions("cpu", precision=name))[
            0
        ].key
        for name in PRECISIONS
    }
    assert len(keys) == len(PRECISIONS)


def test_onnx_model_with_record_without_precisions_key_loads(checkpoint, tmp_path):
    directory = export_checkpoint(checkpoint, tmp_path / "out", precision="int8")
    record = json.loads((directory / RECORD_FILE).read_text())
    del record["details"]["precisions"]
    (directory / RECORD_FILE).write_text(json.dumps(record))
    assert OnnxModel(directory).precision == "int8"
