"""The baked directory stands alone, and stays steered wherever transformers takes it."""

import json

import pytest
import torch
from transformers import AutoProcessor, pipeline

from cast_export.architectures import identify_family
from cast_export.architectures.source import resolve_model_source
from cast_export.errors import InputError
from cast_export.hooks import steer
from tests.helpers.folding import (
    assert_equals_hooks,
    edit_json,
    fold_random_plan,
    load_with_transformers,
    make_messages,
    make_noise_image,
)
from tests.helpers.tiny_models import build_tiny_model, make_random_plan


@pytest.mark.parametrize("name", ["idefics3", "idefics2", "llava_onevision", "qwen2_5_vl", "qwen3_vl"])
def test_baked_model_saved_again_keeps_steering_and_marker(name, tmp_path):
    base, resaved_directory = build_tiny_model(name, tmp_path / "base"), tmp_path / "resaved_directory"
    family, plan, _ = fold_random_plan(base, tmp_path / "baked")
    load_with_transformers(tmp_path / "baked").save_pretrained(resaved_directory)
    AutoProcessor.from_pretrained(tmp_path / "baked").save_pretrained(resaved_directory)
    assert_equals_hooks(base, resaved_directory, family, plan)
    with pytest.raises(InputError, match="already steered"):
        fold_random_plan(resaved_directory, tmp_path / "twice")


def test_baked_model_in_pipeline_equals_hooks(tmp_path):
    base = build_tiny_model("llava", tmp_path / "base")
    _, plan, _ = fold_random_plan(base, tmp_path / "baked")
    base_pipeline, baked = (
        pipeline("image-text-to-text", str(tmp_path / name)) for name in ("base", "baked")
    )

    def generate_answer(pipe):
        messages = make_messages("What is this?")
        messages[0]["content"][0]["image"] = make_noise_image()
        return pipe(text=messages, max_new_tokens=8, return_full_text=False)[0]["generated_text"]

    with steer(base_pipeline.model, plan):
        hooked = generate_answer(base_pipeline)
    assert generate_answer(baked) == hooked != generate_answer(base_pipeline)


def test_fold_unrelated_files_are_not_copied(tmp_path):
    base, baked = build_tiny_model("llava", tmp_path / "base"), tmp_path / "baked"
    (tmp_path / "blob").write_text("Terms.")
    (base / "LICENSE.txt").symlink_to(tmp_path / "blob")
    (base / "README.md").write_text("---\r\nlicense: other\r\nlicense_name: custom\r\n---\r\n# Model")
    expected = {path.name for path in base.iterdir()} - {"README.md"}
    for file_name in (".env", "notes.txt", "trainer_state.json", "pytorch_model.bin", "modeling_llava.py"):
        (base / file_name).write_text("private")
    private = {"_name_or_path": "/home/someone/run", "auto_map": {"AutoModel": "modeling_llava.Model"}}
    edit_json(
        base / "config.json", lambda config: (config.update(private), config["text_config"].update(private))
    )

    _, _, summary = fold_random_plan(base, baked)

    assert {path.name for path in baked.iterdir()} == expected
    assert not any(path.is_symlink() or path.stat().st_nlink > 1 for path in baked.iterdir())
    config = (baked / "config.json").read_text()
    assert "someone" not in config and "auto_map" not in config
    assert summary["licence"] == {"license": "other", "license_name": "custom"}


def test_fold_config_without_dtype_loads_in_the_stored_dtype(tmp_path):
    base = build_tiny_model("llava", tmp_path / "base", torch.bfloat16)
    edit_json(base / "config.json", lambda config: config.pop("dtype"))
    fold_random_plan(base, tmp_path / "baked")
    assert load_with_transformers(tmp_path / "baked", "auto").dtype == torch.bfloat16


@pytest.mark.parametrize("separate_file", [False, True])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [("idefics3", {"do_image_splitting": False}), ("qwen2_vl", {"min_pixels": 256, "max_pixels": 1024})],
)
def test_fold_processor_args_are_saved(name, arguments, separate_file, tmp_path):
    base = build_tiny_model(name, tmp_path / "base")
    if separate_file:  # as releases before transformers 5 saved it
        image_file = base / "preprocessor_config.json"
        edit_json(
            base / "processor_config.json",
            lambda saved: image_file.write_text(json.dumps(saved.pop("image_processor"))),
        )
    fold_random_plan(
        base,
        tmp_path / "baked",
        make_random_plan(identify_family(resolve_model_source(base))).with_metadata(processor_args=arguments),
    )

    def preprocess_image(directory, **settings):
        return AutoProcessor.from_pretrained(directory, **settings).image_processor(
            make_noise_image(), return_tensors="pt"
        )

    baked = preprocess_image(tmp_path / "baked").pixel_values
    assert torch.equal(baked, preprocess_image(base, **arguments).pixel_values)
    assert baked.shape != preprocess_image(base).pixel_values.shape
