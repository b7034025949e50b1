"""Generation with ONNX Runtime against transformers' `generate` on the baked checkpoint."""

import os
import re
import shutil
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoProcessor

from cast_export import bake, export_onnx, fold, generate, verify
from cast_export.datasets.images import ImageFile
from cast_export.dialogue import Decoding, Request
from cast_export.errors import InputError
from cast_export.onnx import batch, layout, runtime, sessions
from cast_export.onnx.runtime import OnnxModel
from cast_export.record import RECORD_FILE, Record
from tests.helpers.exports import export_checkpoint, fold_checkpoint, make_random_image
from tests.helpers.folding import edit_json, load_with_transformers

ROOT = Path(__file__).parents[1]
PROMPTS = ("Is there a cat?", "Is there a very long giraffe?", "Is", "Describe it.")
PROMPT_TEMPLATE = "<image> Question: {prompt} Answer:"
# Simulates the documented minimal installation: importing these fails, and transformers finds none.
WITHOUT_TORCH = "import sys; sys.modules.update(torch=None, torchvision=None, pydantic=None)\n"
WITHOUT_TORCH += "sys.modules.update(pillow_heif=None, ijson=None, python_calamine=None, peft=None)\n"


@pytest.fixture(scope="module")
def get_directories(get_tiny_model, tmp_path_factory):
    @cache
    def write_directories(name, fused=True):
        root = tmp_path_factory.mktemp("onnx")
        baked = fold_checkpoint(get_tiny_model(name), root / "baked")
        return baked, export_checkpoint(baked, root / "onnx", fused=fused)

    return write_directories


@pytest.fixture(scope="module")
def requests(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    make_random_image(90, 40).save(directory / "wide.png")
    make_random_image(33, 77).save(directory / "tall.png")
    wide, tall = ImageFile(directory / "wide.png"), ImageFile(directory / "tall.png")
    return [Request(wide, PROMPTS), Request(None, PROMPTS[:2]), Request(wide, ()), Request(tall, PROMPTS[:1])]


@pytest.fixture(scope="module")
def model(get_directories):
    return OnnxModel(get_directories("idefics3")[1], provider="cpu", threads=1)


def generate_completions(model, requests, **decoding):
    return [
        completion
        for completions in model.respond(requests, Decoding(**decoding))
        for completion in completions
    ]


def generate_reference(network, prompt_encoder, image, prompt, max_new_tokens):
    inputs = prompt_encoder.process_prompt(image and image.open(), prompt)
    output = network.generate(
        **{name: torch.from_numpy(value) for name, value in inputs.items()},
        max_new_tokens=max_new_tokens,
        output_logits=True,
        return_dict_in_generate=True,
    )
    yes_logit, no_logit = (output.logits[0][0, ids].logsumexp(0).item() for ids in prompt_encoder.yes_no_ids)
    return tuple(output.sequences[0, inputs["input_ids"].shape[1] :].tolist()), yes_logit - no_logit


@pytest.mark.parametrize(
    ("name", "fused"),
    [("idefics3", True), ("llava_phi3", True), ("qwen3_vl", True), ("gemma3", True), ("gemma3", False)],
)
def test_respond_in_batches_equals_transformers_generate(name, fused, get_directories, requests, monkeypatch):
    monkeypatch.setattr(batch, "_CAPACITY_INCREMENT", 5)  # the cache grows twice
    monkeypatch.setattr(runtime, "_MAX_BATCH_SIZE", 5)  # a request spans two batches
    baked, exported = get_directories(name, fused)
    model, network = OnnxModel(exported), load_with_transformers(baked)
    grouped = list(model.respond(requests, Decoding(max_new_tokens=14)))
    assert [len(completions) for completions in grouped] == [4, 2, 0, 1]
    for request, completions in zip(requests, grouped, strict=True):
        for prompt, completion in zip(request.prompts, completions, strict=True):
            tokens, margin = generate_reference(network, model.prompt_encoder, request.image, prompt, 14)
            assert (completion.tokens, completion.yes_margin) == (tokens, pytest.approx(margin, abs=1e-4))


@pytest.mark.parametrize("fused", [True, False])
def test_respond_with_early_stop_leaves_other_rows_unchanged(fused, get_directories, requests):
    model = OnnxModel(get_directories("idefics3", fused)[1])
    sampling = {"max_new_tokens": 40, "temperature": 1.0}
    unstopped = generate_completions(model, requests, **sampling)
    decode = model.prompt_encoder.tokenizer.decode
    stop = next(text for token in unstopped[0].tokens[3:] if (text := decode([token])).isalnum())
    stopped = generate_completions(model, requests, stop=stop, **sampling)
    for full, truncated in zip(unstopped, stopped, strict=True):
        end = next((index + 1 for index, token in enumerate(full.tokens) if stop in decode([token])), None)
        assert truncated.tokens == full.tokens[:end]
    assert len({len(completion.tokens) for completion in stopped}) > 1


def test_respond_with_sampling_depends_on_seed_not_batch(model, requests):
    def sample_tokens(requests, **decoding_options):
        return [
            completion.tokens
            for completion in generate_completions(model, requests, max_new_tokens=8, **decoding_options)
        ]

    batched = sample_tokens(requests, temperature=1.0)
    assert sample_tokens(requests[-1:], temperature=1.0) == batched[-1:]
    assert sample_tokens(requests, temperature=1.0, seed=1) != batched != sample_tokens(requests)
    assert sample_tokens(requests, temperature=1.0, top_p=1e-6) == sample_tokens(requests)


def test_sample_token_with_top_p_follows_nucleus_distribution():
    logits, decoding = 2 * np.log([0.1, 0.5, 0.15, 0.25]), Decoding(temperature=2.0, top_p=0.7)
    tokens = [
        batch._sample_token(logits, decoding, uniform_sample)
        for uniform_sample in (np.arange(300) + 0.5) / 300
    ]
    assert np.bincount(tokens).tolist() == [0, 200, 0, 100]


def test_stream_chunks_concatenate_to_completion(model, requests):
    request = requests[-1]
    (completion,) = generate_completions(model, [request], max_new_tokens=30)
    chunks = list(model.stream(request.image, request.prompts[0], Decoding(max_new_tokens=30)))
    assert len(chunks) > 1
    assert "".join(chunks).rstrip("\ufffd \n") == completion.text.rstrip("\ufffd \n")


def test_respond_with_several_prompts_encodes_image_once(model, requests, monkeypatch):
    calls, encode_images = [], model._engine.encode_images
    monkeypatch.setattr(
        model._engine, "encode_images", lambda inputs: calls.append(1) or encode_images(inputs)
    )
    assert len(generate_completions(model, requests[:1], max_new_tokens=2)) == 4
    assert calls == [1]


def test_decode_step_with_fused_attention_updates_cache_in_place(model, requests):
    decode_batch = batch.DecodeBatch(
        model._engine, [prompt.state for prompt in model._prefill_request(requests[0])]
    )
    decode_batch.decode_step([5] * 4)
    addresses = [value.data_ptr() for value in decode_batch._cache]
    decode_batch.decode_step([6] * 4)
    assert [value.data_ptr() for value in decode_batch._binding.get_outputs()[1:]] == addresses


@pytest.mark.parametrize("provider", ["cuda:99", "NoSuchExecutionProvider", "mps", "cuda:x"])
def test_onnx_model_with_unusable_provider_raises(provider, get_directories):
    with pytest.raises(InputError, match=provider):
        OnnxModel(get_directories("idefics3")[1], provider=provider)


def test_choose_provider_without_working_cuda_logs_reason(model, monkeypatch, caplog):
    assert model.provider == "CPUExecutionProvider"
    monkeypatch.setattr(sessions, "_has_nvidia_driver", lambda: True)
    monkeypatch.setattr(sessions.ort, "get_available_providers", lambda: [sessions.CPU])
    assert sessions.choose_provider(None).name == sessions.CPU
    assert "CUDA does not start" in caplog.text


def test_onnx_model_with_invalid_input_raises(model, get_directories, requests, tmp_path):
    with pytest.raises(InputError, match="the model's limit is 4096"):
        generate_completions(model, [Request(None, ("x" * 5000,))])
    with pytest.raises(InputError, match="Give the output directory"):
        OnnxModel(tmp_path)
    exported = get_directories("idefics3")[1]
    with pytest.raises(InputError, match="image tokens"):
        generate_completions(OnnxModel(exported, processor_args={"image_seq_len": 5}), requests)
    corrupted = shutil.copytree(exported, tmp_path / "damaged")
    (corrupted / layout.get_data_path(layout.DECODER)).write_bytes(b"truncated")
    with pytest.raises(InputError, match="Export the model again"):
        OnnxModel(corrupted)


def run_without_torch(code, *arguments, cwd):
    command = [sys.executable, "-X", "utf8", "-c", WITHOUT_TORCH + code, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    result = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, encoding="utf-8", check=False
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_doc_examples_without_torch_match_transformers(get_directories, tmp_path):
    baked, exported = get_directories("idefics3")
    shutil.copytree(exported, tmp_path / "exported" / "smolvlm-onnx")
    make_random_image(32, 32).save(tmp_path / "photo.jpg")
    page = (ROOT / "docs" / "onnx.md").read_text(encoding="utf-8")
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    outputs = run_without_torch("print('=====')\n".join(examples), cwd=tmp_path).split("=====\n")

    processor = AutoProcessor.from_pretrained(baked, backend="pil")
    prompt_encoder = runtime.PromptEncoder(processor)
    tokens, _ = generate_reference(
        load_with_transformers(baked),
        prompt_encoder,
        ImageFile(tmp_path / "photo.jpg"),
        "Describe this image.",
        32,
    )
    expected = processor.decode(tokens, skip_special_tokens=True).strip("\ufffd \n")
    assert len(outputs) == 2 and len(expected) > 5
    assert all(expected.replace("\r", "\n") in text for text in outputs)


def test_onnx_model_with_video_processor_runs_without_torch(get_directories, requests, tmp_path):
    code = (
        "from pathlib import Path\n"
        "from cast_export.datasets.images import ImageFile\n"
        "from cast_export.dialogue import Decoding, Request\n"
        "from cast_export.onnx.runtime import OnnxModel\n"
        "request = Request(ImageFile(Path(sys.argv[1])), ('Is there a cat?',))\n"
        "for directory in sys.argv[2:]:\n"
        "    print(next(OnnxModel(directory).respond([request], Decoding(2)))[0].yes_margin)\n"
    )
    exports = [get_directories(name)[1] for name in ("smolvlm", "qwen3_vl", "internvl")]
    margins = run_without_torch(code, requests[-1].image.path, *exports, cwd=tmp_path).split()
    expected = [
        generate_completions(OnnxModel(directory), requests[-1:], max_new_tokens=1)[0].yes_margin
        for directory in exports
    ]
    # Pillow and torchvision resize to within one gray level of each other.
    assert list(map(float, margins)) == pytest.approx(expected, abs=0.02)


def write_adapter(path, template=PROMPT_TEMPLATE, model_type="llava"):
    fields = {"model_type": model_type, "name": "Custom", "prompt_template": template}
    path.write_text(
        'routes = ["attention_bias"]\n' + "".join(f'{key} = "{value}"\n' for key, value in fields.items())
    )
    return path


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    return write_adapter(tmp_path_factory.mktemp("adapter") / "custom.toml")


@pytest.fixture(scope="module")
def adapter_output(get_tiny_model, data_file, adapter):
    """A baked and exported model that has no chat template."""
    base = shutil.copytree(get_tiny_model("llava"), adapter.with_name("base"))
    (base / "chat_template.jinja").unlink()
    return bake(base, adapter.with_name("baked"), data_file, top_k=6, check=False, onnx=True, adapter=adapter)


def test_bake_with_adapter_stores_prompt_template_in_export(adapter_output, adapter, requests, tmp_path):
    directory, image = adapter_output.onnx.folder, requests[-1].image.path
    assert Record.load(directory).details["prompt_template"] == PROMPT_TEMPLATE
    assert verify(directory).passed
    complete = partial(generate, prompt="Hi", image=image, max_new_tokens=16, temperature=1.0)
    assert complete(directory) == complete(adapter_output.folder, adapter=adapter) != ""
    swapped = fold(directory, adapter_output.plan, tmp_path / "swapped", scale=0.5)
    assert verify(swapped.folder).passed


def test_export_onnx_without_chat_template_requires_adapter(adapter_output, adapter, cli, tmp_path):
    with pytest.raises(InputError, match="no chat template"):
        export_onnx(adapter_output.folder, tmp_path / "api")
    assert not (tmp_path / "api").exists()
    assert export_onnx(adapter_output.folder, tmp_path / "api", adapter=adapter).verification.passed
    cli("onnx", adapter_output.folder, "--out", tmp_path / "cli", "--adapter", adapter, "--trust-remote-code")
    for name in ("api", "cli"):
        assert Record.load(tmp_path / name).details["prompt_template"] == PROMPT_TEMPLATE


def test_export_onnx_with_local_path_in_template_raises(adapter_output, tmp_path):
    adapter = write_adapter(tmp_path / "path.toml", "<image> /home/user/notes {prompt}")
    with pytest.raises(InputError, match="contains a local path"):
        export_onnx(adapter_output.folder, tmp_path / "onnx", adapter=adapter)


def test_generate_with_adapter_overrides_stored_template(adapter_output, requests, tmp_path):
    adapter = write_adapter(tmp_path / "other.toml", "Look: <image> {prompt} Reply:")
    complete = partial(
        generate, prompt="Hi", image=requests[-1].image.path, max_new_tokens=16, temperature=1.0
    )
    expected = complete(adapter_output.folder, adapter=adapter)
    assert complete(adapter_output.onnx.folder, adapter=adapter) == expected
    assert complete(adapter_output.onnx.folder) != expected


def test_onnx_model_with_adapter_runs_without_torch(adapter_output, adapter, tmp_path):
    code = (
        "from cast_export.dialogue import Decoding\n"
        "from cast_export.onnx.runtime import OnnxModel\n"
        "print(list(OnnxModel(sys.argv[1], adapter=sys.argv[2]).stream_tokens(None, 'Hi', Decoding(4))))\n"
    )
    directory = adapter_output.onnx.folder
    expected = list(OnnxModel(directory).stream_tokens(None, "Hi", Decoding(4)))
    assert run_without_torch(code, directory, adapter, cwd=tmp_path).strip() == str(expected)


def test_onnx_model_with_invalid_template_source_raises(adapter_output, tmp_path):
    directory = shutil.copytree(adapter_output.onnx.folder, tmp_path / "copy")
    with pytest.raises(InputError, match="gemma3"):
        OnnxModel(directory, adapter=write_adapter(tmp_path / "other.toml", model_type="gemma3"))
    edit_json(directory / RECORD_FILE, lambda record: record["details"].update(prompt_template="Q:"))
    with pytest.raises(InputError, match="Export the model again"):
        OnnxModel(directory)
