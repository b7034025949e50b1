"""SmolVLM-256M on its real weights. The first run downloads them."""

import json
import shutil
import subprocess
import sys

import pytest

from cast_export import CheckFailed, Plan, bake, export_onnx, generate, load, steer
from cast_export.datasets.builtin_images import IMAGE_GROUPS
from cast_export.verification.directory import open_verifier
from tests.helpers.exports import scale_initializers
from tests.helpers.generation import SMOLVLM, generate_with_transformers

NO_SPLITTING_ARGS = {"do_image_splitting": False}
PROMPT = "Describe this image."
TRANSFORMERS_SCRIPT = f"""
import sys
from transformers import AutoModelForImageTextToText, AutoProcessor
directory, image = sys.argv[1:]
processor = AutoProcessor.from_pretrained(directory)
model = AutoModelForImageTextToText.from_pretrained(directory, dtype="float32")
content = [{{"type": "image", "path": image}}, {{"type": "text", "text": {PROMPT!r}}}]
inputs = processor.apply_chat_template(
    [{{"role": "user", "content": content}}],
    add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt",
)
print(model.generate(**inputs, max_new_tokens=32)[0, inputs["input_ids"].shape[1]:].tolist())
assert "cast_export" not in sys.modules
"""


@pytest.mark.download
def test_bake_with_real_weights_matches_hooks_and_rejects_inverted_plan(tmp_path, monkeypatch):
    monkeypatch.setattr("cast_export.calibration.held_out.MIN_HELD_OUT_IMAGES", 1)
    options = {"samples": 6, "processor_args": NO_SPLITTING_ARGS, "dtype": "float32"}
    result = bake(SMOLVLM, tmp_path / "out", recipe="paper", check=False, onnx=True, **options)
    assert result.verification.max_error < 1e-3 < result.verification.unsteered_error
    assert result.onnx.verification.max_error < 5e-3
    assert result.verification.top_token_agreement == result.onnx.verification.top_token_agreement == 1

    image = IMAGE_GROUPS["built-in A"][2].get_image_file()
    model = load(SMOLVLM, dtype="float32", processor_args=NO_SPLITTING_ARGS)
    with steer(model, result.plan):
        hooked_tokens, _ = generate_with_transformers(model, image, PROMPT, 32)
    assert hooked_tokens != generate_with_transformers(model, image, PROMPT, 32)[0]
    command = [sys.executable, "-c", TRANSFORMERS_SCRIPT, result.folder, image.path]
    assert json.loads(subprocess.run(command, capture_output=True, check=True).stdout) == hooked_tokens
    expected = model.processor.decode(hooked_tokens, skip_special_tokens=True).strip()
    assert generate(result.onnx.folder, PROMPT, image.path, max_new_tokens=32) == expected

    export = export_onnx(result.folder, tmp_path / "int8", precision="int8")
    with open_verifier(export.folder, export.record, None, for_onnx=True) as verifier:
        for graph, pattern, factor in [
            ("vision", "", 0),
            *(("decoder", "o_proj.bias", scale) for scale in (0.5, 2, 10)),
        ]:
            corrupted = shutil.copytree(export.folder, tmp_path / "corrupted", dirs_exist_ok=True)
            scale_initializers(corrupted, graph, pattern, factor)
            reason = verifier.verify_onnx(corrupted, ["int8"]).failure_reason
            assert ("vision encoder" if graph == "vision" else "steering biases") in reason

    inverted_plan = Plan(result.plan.shifts, -result.plan.with_top_heads(top_k=100).strengths)
    with pytest.raises(CheckFailed, match="makes the model worse"):
        bake(SMOLVLM, tmp_path / "flipped", plan=inverted_plan, **options)
    assert not (tmp_path / "flipped").exists()
