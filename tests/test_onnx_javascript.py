"""The model card's JavaScript example, in transformers.js under Node and in headless Chromium."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from transformers import AutoConfig, AutoProcessor

from cast_export.onnx import layout
from cast_export.onnx.layout import JAVASCRIPT_PROCESSOR_ARGUMENTS
from cast_export.onnx.runtime import OnnxModel
from cast_export.plan import Plan
from cast_export.record import PLAN_FILE, Record
from cast_export.report import write_card
from tests.helpers.exports import export_checkpoint, fold_checkpoint

JAVASCRIPT_DIRECTORY = Path(__file__).parent / "javascript"
MODEL_PATH = "owner/model"
# Appended to the card's example. It logs the prompt, the tokens, and the logits of each decode step.
LOG_OUTPUTS = """
const logits = [];
const recordLogits = (_, scores) => (logits.push(Array.from(scores.data)), scores);
const ids = await model.generate({ ...inputs, max_new_tokens: 4, logits_processor: [recordLogits] });
const toNumbers = (tensor) => tensor.tolist()[0].map(Number);
console.log({ prompt: toNumbers(inputs.input_ids), tokens: toNumbers(ids), logits });
"""


@pytest.fixture(params=["node", "chromium"])
def run_modules(request, tmp_path):
    """Run JavaScript sources with `tmp_path` as their root, and return the values that they log."""
    if not (JAVASCRIPT_DIRECTORY / "node_modules").is_dir():
        pytest.skip("transformers.js is not installed: run `make test`")
    environment = dict(os.environ)
    if request.param == "chromium":
        environment.setdefault("CHROMIUM", shutil.which("chromium") or "")
        if not environment["CHROMIUM"]:
            pytest.skip("Chromium is not installed: put it on PATH, or set CHROMIUM")
    # One color, so that the two libraries' resampling and JPEG decoding give the same pixels.
    Image.new("RGB", (64, 64), (128, 128, 128)).save(tmp_path / "photo.jpg")

    def run_sources(*sources):
        paths = [tmp_path / f"{index}.js" for index in range(len(sources))]
        for path, source in zip(paths, sources, strict=True):
            path.write_text(source)
        command = ["node", JAVASCRIPT_DIRECTORY / "run.js", request.param, *paths]
        process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        if process.returncode:
            raise RuntimeError("\n".join(line[:300] for line in process.stderr.splitlines()))
        return json.loads(process.stdout)

    return run_sources


def export_with_card(base, root, **options):
    directory = root / MODEL_PATH
    directory.parent.mkdir()
    export_checkpoint(fold_checkpoint(base, root / "baked"), directory, **options)
    write_card(directory, Record.load(directory), Plan.load(directory / PLAN_FILE))
    return directory


def read_example(directory, dtype=None):
    example = re.search(r"```js\n(.*?)```", (directory / "README.md").read_text(), re.DOTALL)[1]
    example = example.replace("path/to/this/model", MODEL_PATH).replace(
        "max_new_tokens: 64", "max_new_tokens: 4"
    )
    if dtype:
        example = example.replace(
            "Text.from_pretrained(directory", f"Text.from_pretrained(directory, {{ dtype: {dtype!r} }}"
        )
    return example + LOG_OUTPUTS


def compute_logit_error(outputs, directory, precision=None):
    """Return the largest difference from `OnnxModel`'s logits, as a fraction of their standard deviation."""
    processor = AutoProcessor.from_pretrained(directory)
    content = [{"type": "image"}, {"type": "text", "text": "Describe this image."}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(
        text=text, images=[Image.open(directory.parents[1] / "photo.jpg")], return_tensors="np"
    )
    assert outputs["prompt"] == inputs["input_ids"][0].tolist()
    continuation = np.array([outputs["tokens"][len(outputs["prompt"]) : -1]])
    assert continuation.size
    expected = OnnxModel(directory, precision=precision, provider="cpu").compute_logits(inputs, continuation)[
        0
    ]
    return np.abs(np.array(outputs["logits"], float) - expected).max() / expected.std()


@pytest.mark.parametrize("name", JAVASCRIPT_PROCESSOR_ARGUMENTS)
def test_card_example_with_no_options_equals_python_runtime(name, get_tiny_model, run_modules, tmp_path):
    directory = export_with_card(get_tiny_model(name), tmp_path)
    text, outputs = run_modules(read_example(directory))
    assert compute_logit_error(outputs, directory) < 1e-3
    tokenizer = AutoProcessor.from_pretrained(directory).tokenizer
    assert text == tokenizer.decode(outputs["tokens"][len(outputs["prompt"]) :], skip_special_tokens=True)


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen2_5_vl"])
def test_card_example_with_flat_hub_config_equals_python_runtime(name, get_tiny_model, run_modules, tmp_path):
    base = shutil.copytree(get_tiny_model(name), tmp_path / "base")
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config.pop("text_config") | config))
    directory = export_with_card(base, tmp_path)
    assert compute_logit_error(run_modules(read_example(directory))[1], directory) < 1e-3
    original, exported = (
        AutoConfig.from_pretrained(path).text_config.to_dict() for path in (base, directory)
    )
    assert exported == original


def test_card_example_with_each_dtype_runs_that_precision(get_tiny_model, run_modules, tmp_path):
    directory = export_with_card(get_tiny_model("idefics3"), tmp_path, precision=layout.PRECISIONS)
    graph_sets = layout.make_graph_sets(layout.PRECISIONS)
    logged = run_modules(*(read_example(directory, graph_set.javascript_dtype) for graph_set in graph_sets))
    for graph_set, outputs in zip(graph_sets, logged[1::2], strict=True):
        assert compute_logit_error(outputs, directory, graph_set.precision) < 0.15, graph_set.precision
        if graph_set.precision.startswith("int4"):
            assert compute_logit_error(outputs, directory, "fp32") > 0.15


@pytest.mark.parametrize("precision", ["int8", ("int4-fp16", "int8")], ids=["single", "several"])
def test_card_example_without_fp32_needs_no_options(precision, get_tiny_model, run_modules, tmp_path):
    directory = export_with_card(get_tiny_model("idefics3"), tmp_path, precision=precision)
    assert compute_logit_error(run_modules(read_example(directory))[1], directory, "int8") < 0.15


def test_card_example_without_javascript_config_fails(get_tiny_model, run_modules, tmp_path):
    directory = export_with_card(get_tiny_model("idefics3"), tmp_path, precision=("int4", "fp16"))
    config = json.loads((directory / "config.json").read_text())
    del config["transformers.js_config"]
    (directory / "config.json").write_text(json.dumps(config))
    with pytest.raises(RuntimeError, match=r"\.onnx"):
        run_modules(read_example(directory))


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_card_for_family_that_transformers_js_cannot_run_has_no_example(name, get_tiny_model, tmp_path):
    assert "```js" not in (export_with_card(get_tiny_model(name), tmp_path) / "README.md").read_text()
