"""The shared forward pass against stock transformers, one prompt at a time."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from cast_export import load
from cast_export.dialogue import Decoding, Request
from cast_export.errors import InputError
from cast_export.inference import batching
from cast_export.inference.generation import compute_yes_margins, generate_completions
from cast_export.inference.kv_cache import CachedDecoder
from cast_export.inference.loading import choose_device
from cast_export.inference.model import Model
from cast_export.inference.packing import EncodedRequest
from tests.helpers.generation import PROMPTS, generate_with_transformers
from tests.helpers.tiny_models import TINY_FAMILIES


@pytest.fixture(scope="module")
def model(get_tiny_model):
    return load(get_tiny_model("idefics3"))


@pytest.mark.parametrize("name", TINY_FAMILIES)
def test_generation_with_packed_prompts_matches_transformers(name, get_tiny_model, builtin_images):
    model = load(get_tiny_model(name))
    requests = [
        Request(builtin_images[0], PROMPTS),
        Request(builtin_images[1], PROMPTS[1:2]),
        Request(None, PROMPTS[:2]),
    ]
    results = list(generate_completions(model, requests, Decoding(max_new_tokens=5)))
    for request, completions in zip(requests, results, strict=True):
        expected_outputs = [
            generate_with_transformers(model, request.image, prompt, 5) for prompt in request.prompts
        ]
        assert [list(completion.tokens) for completion in completions] == [
            tokens for tokens, _ in expected_outputs
        ]
        margins = [compute_yes_margins(model, logits[:1]).item() for _, logits in expected_outputs]
        assert [completion.yes_margin for completion in completions] == pytest.approx(margins, abs=1e-3)

        (image,) = model.image_encoder.encode_images([request.image])
        sequences = [
            model.encode_prompt(image, prompt, completion.tokens[:-1])
            for prompt, completion in zip(request.prompts, completions, strict=True)
        ]
        packed = model.pack_requests([EncodedRequest(image, sequences)])
        logits = model.compute_logits(
            packed, packed.get_last_indices([len(completion.tokens) for completion in completions])
        )
        torch.testing.assert_close(
            logits, torch.cat([logits for _, logits in expected_outputs]), atol=1e-3, rtol=0
        )


def test_cached_decoder_in_bfloat16_matches_teacher_forcing(get_tiny_model, builtin_images):
    model = load(get_tiny_model("idefics3"), dtype="bfloat16")
    request = Request(builtin_images[0], PROMPTS)
    completion = list(range(10, 50))  # long enough for the cache to grow twice
    decoder = CachedDecoder(model, model.pack_requests(list(model.encode_requests([request]))))
    step_logits = [decoder.logits]
    for token in completion[:-1]:
        decoder.decode_step(torch.full([len(PROMPTS)], token))
        step_logits.append(decoder.logits)
    full_logits = model.compute_completion_logits(request.image, PROMPTS, [completion] * len(PROMPTS))
    assert (torch.stack(step_logits, 1).flatten(0, 1) - full_logits).norm() < 0.03 * full_logits.norm()


def test_packing_with_text_before_image_shares_no_prefix(get_tiny_model, builtin_images):
    loaded = load(get_tiny_model("qwen2_vl"))
    loaded.processor.chat_template = (
        "User: {{ messages[0].content[-1].text }}\n"
        "{% if messages[0].content | length > 1 %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}"
        "Answer:"
    )
    model = Model(loaded.source, loaded.family, loaded.network, loaded.processor, {})
    request = Request(builtin_images[0], PROMPTS)
    assert not model.pack_requests(list(model.encode_requests([request]))).has_shared_prefix
    (completions,) = generate_completions(model, [request], Decoding(max_new_tokens=4))
    assert [list(completion.tokens) for completion in completions] == [
        generate_with_transformers(model, builtin_images[0], prompt, 4)[0] for prompt in PROMPTS
    ]


def test_generation_with_early_stop_leaves_other_sequences_unchanged(model, builtin_images):
    requests = [Request(image, PROMPTS) for image in builtin_images[:3]]
    full_tokens = [
        completion.tokens
        for completions in generate_completions(model, requests, Decoding(40))
        for completion in completions
    ]
    decode = model.prompt_encoder.tokenizer.decode
    stop = next(decode([token]) for token in full_tokens[0][2:] if decode([token]).isalnum())
    expected = [
        next((tokens[: i + 1] for i in range(len(tokens)) if stop in decode([tokens[i]])), tokens)
        for tokens in full_tokens
    ]
    assert len(set(map(len, expected))) > 1
    stopped = generate_completions(model, requests, Decoding(40, stop=stop))
    assert [completion.tokens for completions in stopped for completion in completions] == expected


def test_sampling_with_same_seed_is_independent_of_batch(model, builtin_images):
    def sample_tokens(images, **options):
        completions = generate_completions(
            model, [Request(image, PROMPTS) for image in images], Decoding(8, **options)
        )
        return [completion.tokens for completion in list(completions)[-1]]

    unbatched = sample_tokens(builtin_images[2:3], temperature=2.0)
    assert unbatched == sample_tokens(builtin_images[:3], temperature=2.0)
    assert unbatched != sample_tokens(builtin_images[2:3], temperature=2.0, seed=1)
    assert sample_tokens(builtin_images[2:3], temperature=2.0, top_p=1e-6) == sample_tokens(
        builtin_images[2:3]
    )


def test_prompt_encoder_with_image_token_in_prompt_encodes_it_as_text(model, builtin_images):
    (image,) = model.image_encoder.encode_images(builtin_images[:1])
    ids = model.encode_prompt(image, "What does <image> mean?")["input_ids"]
    assert np.count_nonzero(ids == model.network.config.image_token_id) == image.features.shape[1]
    assert "What does <image> mean?" in model.prompt_encoder.tokenizer.decode(ids)


def test_image_encoder_across_loads_encodes_each_image_once(
    get_tiny_model, builtin_images, monkeypatch, tmp_path
):
    monkeypatch.setenv("CAST_EXPORT_CACHE", str(tmp_path))
    calls = []

    def encode_features(**options):
        model = load(get_tiny_model("idefics3"), processor_args=options)
        model.network.model.vision_model.register_forward_hook(lambda *_: calls.append(1))
        return [encoded.features for encoded in model.image_encoder.encode_images(builtin_images[:2])]

    first, second = encode_features(), encode_features()
    assert len(calls) == 2
    assert all(map(torch.equal, first, second, strict=True))
    encode_features(do_normalize=False)
    assert len(calls) == 4


def test_batching_on_out_of_memory_splits_batches(model, builtin_images):
    requests = list(model.encode_requests([Request(image, PROMPTS[:1]) for image in builtin_images]))

    def make_batch_processor(max_batch_size):
        def process_batch(batch):
            if len(batch) > max_batch_size:
                raise torch.OutOfMemoryError
            return [id(request) for request in batch]

        return process_batch

    assert list(batching.map_generation_batches(model, requests, 4, make_batch_processor(2))) == [
        id(request) for request in requests
    ]
    with pytest.raises(InputError, match="Out of memory on a single image"):
        list(batching.map_generation_batches(model, requests, 4, make_batch_processor(0)))


def test_device_memory_with_process_fraction_is_scaled(monkeypatch):
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: SimpleNamespace(total_memory=80))
    monkeypatch.setattr("torch.cuda.get_per_process_memory_fraction", lambda _: 0.25)
    assert batching.get_device_memory(torch.device("cuda")) == 20


@pytest.mark.parametrize(("gpu_count", "expected_device"), [(4, "cuda:3"), (2, "cuda:1"), (1, "cuda:0")])
def test_choose_device_with_too_few_gpus_shares_them(monkeypatch, gpu_count, expected_device):
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpu_count)
    assert choose_device("auto") == expected_device


def test_generation_with_prompt_over_context_limit_raises(model, builtin_images):
    prompt = "x" * 2 * model.decoder.config.max_position_embeddings
    with pytest.raises(InputError, match="model's limit"):
        list(generate_completions(model, [Request(builtin_images[0], (prompt,))], Decoding(1)))


def test_load_with_misspelled_processor_arg_raises(get_tiny_model):
    with pytest.raises(InputError, match="no setting do_image_spliting"):
        load(get_tiny_model("idefics3"), processor_args={"do_image_spliting": False})
