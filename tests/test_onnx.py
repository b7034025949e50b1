"""The exported graphs against hook steering, on tiny models of every family."""

import json
import shutil
from functools import cache

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from PIL import Image
from transformers import AutoProcessor

from cast_export.architectures import identify_family
from cast_export.architectures.source import resolve_model_source
from cast_export.errors import InputError
from cast_export.hooks import compute_projection_signature, steer
from cast_export.onnx import layout
from cast_export.onnx.export import require_exportable, write_onnx
from cast_export.onnx.runtime import OnnxModel
from cast_export.onnx.swap import swap_plan
from cast_export.plan import Plan
from cast_export.record import PLAN_FILE, Record
from tests.helpers.exports import (
    FAMILIES,
    TOLERANCE,
    export_checkpoint,
    fold_checkpoint,
    make_random_image,
    write_plan_and_record,
)
from tests.helpers.folding import load_with_transformers
from tests.helpers.tiny_models import make_random_plan

# Rows of (image sizes, prompt): a wide, a tall and two small images, and prompts of three lengths.
ROWS = (([(90, 40)], "Hi"), ([(33, 77)], "What is in this picture?"), ([(50, 50), (20, 31)], "And here?"))


@pytest.fixture(scope="module")
def get_checkpoint(get_tiny_model, tmp_path_factory):
    return cache(lambda name: fold_checkpoint(get_tiny_model(name), tmp_path_factory.mktemp("baked") / name))


def make_padded_inputs(directory, rows=ROWS, **processor_args):
    processor = AutoProcessor.from_pretrained(directory, **processor_args)
    conversations = [
        [{"role": "user", "content": [{"type": "image"}] * len(sizes) + [{"type": "text", "text": text}]}]
        for sizes, text in rows
    ]
    images = [[make_random_image(*size) for size in sizes] for sizes, _ in rows]
    texts = processor.apply_chat_template(conversations, add_generation_prompt=True)
    return processor(text=texts, images=images, padding=True, padding_side="left", return_tensors="pt")


class Reference:
    """The base model's logits under hooks and without them, for the steered model's greedy completion."""

    def __init__(self, base, plan, inputs=None):
        model, inputs = load_with_transformers(base), inputs or make_padded_inputs(base)
        options = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}
        with steer(model, plan):
            output = model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
        self.inputs = {name: value.numpy() for name, value in inputs.items()}
        self.continuation = output.sequences[:, -5:-1].numpy()
        self.steered = torch.stack(output.logits, dim=1).numpy()
        with torch.no_grad():
            self.unsteered = model(**inputs).logits[:, -1].numpy()

    def measure_error(self, directory, precision=None):
        return np.abs(
            OnnxModel(directory, precision=precision, provider="cpu").compute_logits(
                self.inputs, self.continuation
            )
            - self.steered
        ).max()

    @property
    def effect(self):
        return np.abs(self.unsteered - self.steered[:, 0]).max()


@pytest.fixture(scope="module")
def get_reference(get_tiny_model, get_checkpoint):
    return cache(lambda name: Reference(get_tiny_model(name), get_checkpoint(name) / PLAN_FILE))


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "standard"])
@pytest.mark.parametrize("name", FAMILIES)
def test_export_in_fp32_equals_hooks(name, fused, get_checkpoint, get_reference, tmp_path):
    assert (
        get_reference(name).measure_error(
            export_checkpoint(get_checkpoint(name), tmp_path / "out", fused=fused)
        )
        < TOLERANCE
    )
    assert get_reference(name).effect > 1000 * TOLERANCE


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "standard"])
@pytest.mark.parametrize(
    ("precision", "max_error_fraction"),
    [("fp16", 0.01), ("int8", 0.1), ("int4", 0.6), ("int8-fp16", 0.1), ("int4-fp16", 0.6)],
)
@pytest.mark.parametrize("name", ["idefics3", "qwen2_5_vl", "gemma3"])
def test_export_in_reduced_precision_has_error_below_steering_effect(
    name, precision, max_error_fraction, fused, get_checkpoint, get_reference, tmp_path
):
    output_directory = export_checkpoint(
        get_checkpoint(name), tmp_path / "out", precision=precision, fused=fused
    )
    assert (
        TOLERANCE
        < get_reference(name).measure_error(output_directory)
        < max_error_fraction * get_reference(name).effect
    )
    biases = [
        t
        for t in onnx.load(output_directory / layout.DECODER).graph.initializer
        if t.name.endswith("o_proj.bias")
    ]
    assert [tensor.data_type for tensor in biases] == [onnx.TensorProto.FLOAT] * 3


@pytest.mark.parametrize("precision", layout.PRECISIONS)
def test_export_with_standard_operators_passes_onnx_checker(precision, get_checkpoint, tmp_path):
    output_directory = export_checkpoint(
        get_checkpoint("qwen3_vl"), tmp_path / "out", precision=precision, fused=False
    )
    for path in layout.GRAPHS:
        onnx.checker.check_model(output_directory / path, full_check=True)
        assert [entry.domain for entry in onnx.load(output_directory / path).opset_import] == [""]


def test_export_files_and_inputs_use_hub_names(get_checkpoint, tmp_path):
    output_directory = export_checkpoint(get_checkpoint("idefics3"), tmp_path / "out")
    stems = ("decoder_model_merged", "embed_tokens", "vision_encoder")
    assert sorted(file.name for file in (output_directory / "onnx").iterdir()) == [
        f"{stem}.{suffix}" for stem in stems for suffix in ("onnx", "onnx_data")
    ]
    vision, embedding, decoder = (
        [
            item.name
            for item in ort.InferenceSession(
                output_directory / path, providers=["CPUExecutionProvider"]
            ).get_inputs()
        ]
        for path in layout.GRAPHS
    )
    assert (vision, embedding) == (["pixel_values", "pixel_attention_mask"], ["input_ids"])
    cache = [f"past_key_values.{layer}.{component}" for layer in range(3) for component in ("key", "value")]
    assert decoder == ["inputs_embeds", "attention_mask", "position_ids", *cache]


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_export_of_widened_checkpoint_has_original_sizes(name, get_tiny_model, get_checkpoint, tmp_path):
    output_directory = export_checkpoint(get_checkpoint(name), tmp_path / "out")
    original, widened, exported = (
        json.loads((directory / "config.json").read_text())["text_config"]
        for directory in (get_tiny_model(name), get_checkpoint(name), output_directory)
    )
    assert exported == original != widened
    shapes = {
        tensor.name: tensor.dims for tensor in onnx.load(output_directory / layout.DECODER).graph.initializer
    }
    assert shapes[layout.get_projection_name(0)] == [64, original["hidden_size"]]


def test_idefics3_encoder_with_padded_or_resized_tiles_equals_hooks(get_tiny_model, get_checkpoint, tmp_path):
    inputs = make_padded_inputs(get_tiny_model("idefics3"), ROWS[:2], do_image_splitting=False)
    inputs["pixel_attention_mask"][0, :, 17:] = 0
    inputs["pixel_attention_mask"][1, :, :, 9:] = 0
    output_directory, plan = (
        export_checkpoint(get_checkpoint("idefics3"), tmp_path / "out"),
        get_checkpoint("idefics3") / PLAN_FILE,
    )
    assert Reference(get_tiny_model("idefics3"), plan, inputs).measure_error(output_directory) < TOLERANCE
    larger_inputs = make_padded_inputs(
        get_tiny_model("idefics3"), ROWS[:2], max_image_size={"longest_edge": 48}, image_seq_len=9
    )
    assert (
        Reference(get_tiny_model("idefics3"), plan, larger_inputs).measure_error(output_directory) < TOLERANCE
    )


def test_llava_next_encoder_with_any_image_size_equals_transformers(get_tiny_model, tmp_path):
    base = shutil.copytree(get_tiny_model("llava_next"), tmp_path / "base")
    config = json.loads((base / "config.json").read_text())
    grids = config["image_grid_pinpoints"] = [[16, 32], [32, 16], [32, 32], [48, 16], [16, 48]]
    (base / "config.json").write_text(json.dumps(config))
    sizes = np.random.default_rng(0).integers(8, 70, (60, 2)).tolist()
    images = AutoProcessor.from_pretrained(base, image_grid_pinpoints=grids).image_processor
    inputs = images([Image.new("RGB", size, "red") for size in sizes], return_tensors="pt")
    inputs["pixel_values"] += torch.randn(inputs["pixel_values"].shape)
    with torch.no_grad():
        expected = torch.cat(list(load_with_transformers(base).get_image_features(**inputs).pooler_output))
    output_directory = export_checkpoint(fold_checkpoint(base, tmp_path / "baked"), tmp_path / "out")
    vision = ort.InferenceSession(output_directory / layout.VISION, providers=["CPUExecutionProvider"])
    (features,) = vision.run(None, {name: value.numpy() for name, value in inputs.items()})
    np.testing.assert_allclose(features, expected, atol=TOLERANCE)


@pytest.mark.parametrize(("name", "component"), [("paligemma", "model type"), ("qwen3_vl_moe", "model type")])
def test_require_exportable_with_unsupported_family_raises(name, component, get_tiny_model):
    with pytest.raises(InputError, match=f"{component} {name} has no ONNX export"):
        require_exportable(identify_family(resolve_model_source(get_tiny_model(name))).layout.model.config)


def test_write_onnx_with_invalid_input_raises(get_tiny_model, get_checkpoint, tmp_path):
    with pytest.raises(InputError, match="not written by cast-export"):
        write_onnx(get_tiny_model("llava"), tmp_path)
    with pytest.raises(InputError, match="not a baked checkpoint"):
        write_onnx(export_checkpoint(get_checkpoint("llava"), tmp_path / "out"), tmp_path)
    with pytest.raises(InputError, match="Unknown precision"):
        write_onnx(get_checkpoint("llava"), tmp_path, precision="int2")


def write_swapped_export(directory, plan, output_directory):
    output_directory.mkdir()
    return write_plan_and_record(
        output_directory,
        plan,
        Record("onnx", Record.load(directory).base, swap_plan(directory, plan, output_directory)),
    )


def read_biases(directory):
    tensors = onnx.load(directory / layout.DECODER).graph.initializer
    return [onnx.numpy_helper.to_array(tensor) for tensor in tensors if tensor.name.endswith("o_proj.bias")]


@pytest.mark.parametrize(("name", "precision"), [("llava", "fp32"), ("qwen2_vl", "int8"), ("gemma3", "int4")])
def test_swap_plan_with_new_plan_equals_fresh_export(
    name, precision, get_tiny_model, get_checkpoint, tmp_path
):
    plan = make_random_plan(identify_family(resolve_model_source(get_tiny_model(name))), seed=1)
    old_export = export_checkpoint(get_checkpoint(name), tmp_path / "old", precision=precision)
    fresh_export = export_checkpoint(
        fold_checkpoint(get_tiny_model(name), tmp_path / "baked", plan),
        tmp_path / "fresh",
        precision=precision,
    )
    swapped_export = write_swapped_export(old_export, plan, tmp_path / "new")
    np.testing.assert_allclose(read_biases(swapped_export), read_biases(fresh_export), atol=1e-6)
    assert not np.allclose(read_biases(swapped_export), read_biases(old_export), atol=0.1)
    files = [
        path.relative_to(fresh_export) for path in fresh_export.rglob("*.*") if path.name != PLAN_FILE.name
    ]
    assert {
        path for path in files if (swapped_export / path).read_bytes() != (fresh_export / path).read_bytes()
    } <= {layout.DECODER}
    if precision == "fp32":
        assert Reference(get_tiny_model(name), plan).measure_error(swapped_export) < TOLERANCE


def test_swap_plan_with_plan_for_another_model_raises(get_tiny_model, get_checkpoint, tmp_path):
    output_directory = export_checkpoint(get_checkpoint("llava"), tmp_path / "out", precision="int8")
    family, model = (
        identify_family(resolve_model_source(get_tiny_model("llava"))),
        load_with_transformers(get_tiny_model("llava")),
    )
    signature = np.array(
        compute_projection_signature([model.get_submodule(path) for path in family.projections])
    )
    write_swapped_export(
        output_directory,
        make_random_plan(family).with_metadata(weight_signature=signature.tolist()),
        tmp_path / "same",
    )
    mismatched_plan = make_random_plan(family).with_metadata(weight_signature=(signature * 1.1).tolist())
    for index, plan in enumerate([mismatched_plan, Plan(np.ones((2, 4, 16)), np.ones((2, 4)))]):
        with pytest.raises(InputError, match="for another model"):
            write_swapped_export(output_directory, plan, tmp_path / str(index))


def test_swap_plan_with_other_processor_args_applies_them(get_checkpoint, tmp_path):
    plan = Plan.load(get_checkpoint("idefics3") / PLAN_FILE)
    unsplit_plan = plan.with_metadata(processor_args={"do_image_splitting": False})
    unsplit_export = write_swapped_export(
        export_checkpoint(get_checkpoint("idefics3"), tmp_path / "out"), unsplit_plan, tmp_path / "there"
    )
    restored_export = write_swapped_export(unsplit_export, plan, tmp_path / "back")
    splitting = [
        AutoProcessor.from_pretrained(output_directory).image_processor.do_image_splitting
        for output_directory in (unsplit_export, restored_export)
    ]
    assert splitting == [False, True]
