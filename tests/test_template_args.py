"""A chat template variable from calibration to the baked checkpoint, its export and `verify`."""

import shutil

from transformers import AutoProcessor

from cast_export import bake, generate, verify


def test_bake_stores_template_args_in_every_output(get_tiny_model, data_file, tmp_path):
    base = shutil.copytree(get_tiny_model("llava"), tmp_path / "base")
    template = base / "chat_template.jinja"
    template.write_text(template.read_text().replace("assistant:", "assistant:{{ style }}"))
    arguments = {"style": " tersely"}
    result = bake(
        base, tmp_path / "baked", data_file, top_k=4, check=False, onnx=True, processor_args=arguments
    )
    assert result.plan.processor_args == arguments
    texts = set()
    for directory in (result.folder, result.onnx.folder):
        assert verify(directory).passed
        prompt = AutoProcessor.from_pretrained(directory).apply_chat_template(
            [{"role": "user", "content": "Hi"}], add_generation_prompt=True
        )
        assert prompt.endswith("assistant: tersely")
        texts.add(generate(directory, "Hi", max_new_tokens=12))
    assert len(texts) == 1
    assert generate(result.folder, "Hi", max_new_tokens=12, processor_args={"style": "?"}) not in texts
