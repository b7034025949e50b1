"""PAI, against uncached forward passes of stock transformers with a full attention matrix."""

from functools import partial

import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForImageTextToText
from transformers.masking_utils import eager_mask

from cast_export import load
from cast_export.dialogue import Request
from cast_export.errors import InputError
from cast_export.evaluation.pai import start_pai_decoding
from cast_export.inference.generation import start_decoding
from tests.helpers.baselines import STEP_TOKENS, collect_decoder_logits, make_reference_inputs
from tests.helpers.generation import PROMPTS

ALPHA = 0.7


def compute_reference_attention(settings, module, query, key, value, mask, scaling, softcap=None, **_):
    key, value = (states.repeat_interleave(module.num_key_value_groups, 1) for states in (key, value))
    scores = query @ key.mT * scaling
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if module.layer_idx >= settings["first_layer"]:
        for column in settings["image_columns"]:
            selected = scores[:, :, -1 - len(STEP_TOKENS) :, column]
            selected += ALPHA * selected.abs()
    return ((scores + mask).softmax(-1) @ value).transpose(1, 2), None


@torch.no_grad()
def compute_reference_logits(model, image, prompt, first_layer):
    """Return the logits of the last prompt token and of `STEP_TOKENS`, with -inf for implausible tokens."""
    settings = {"first_layer": first_layer}
    AttentionInterface.register("pai_reference", partial(compute_reference_attention, settings))
    AttentionMaskInterface.register("pai_reference", eager_mask)
    network = AutoModelForImageTextToText.from_pretrained(
        model.source.directory, attn_implementation={"text_config": "pai_reference"}
    )
    branches = []
    for branch_image in (image, None):
        inputs = make_reference_inputs(model, branch_image, prompt, STEP_TOKENS)
        settings["image_columns"] = (inputs["input_ids"][0] == network.config.image_token_id).nonzero()[:, 0]
        branches.append(network(**inputs).logits[0, -1 - len(STEP_TOKENS) :])
    probabilities = branches[0].softmax(-1)
    is_implausible = probabilities < 0.1 * probabilities.amax(-1, keepdim=True)
    return (1.1 * branches[0] - 0.1 * branches[1]).masked_fill(is_implausible, -torch.inf)


@pytest.mark.parametrize("name", ["llava", "smolvlm", "qwen3_vl", "qwen3_5", "gemma3", "paligemma2"])
def test_pai_decoder_batched_logits_match_reference(name, get_tiny_model, builtin_images):
    model = load(get_tiny_model(name))
    requests = [Request(builtin_images[0], PROMPTS[:1]), Request(builtin_images[1], PROMPTS)]
    actual = collect_decoder_logits(model, requests, partial(start_pai_decoding, ALPHA), [0, 1, 3])
    cases = [(builtin_images[0], PROMPTS[0]), *((builtin_images[1], prompt) for prompt in PROMPTS[::2])]
    first_layer = 3 if name == "qwen3_5" else 1  # its layers 0 and 2 have linear attention
    expected = torch.stack([compute_reference_logits(model, *case, first_layer) for case in cases])
    torch.testing.assert_close(actual.masked_fill(actual < -500, -torch.inf), expected, atol=1e-3, rtol=0)
    unamplified = collect_decoder_logits(model, requests, partial(start_pai_decoding, 0), [0, 1, 3])
    assert not torch.allclose(actual, unamplified, atol=1e-2)


def test_pai_decoder_without_image_matches_default_decoder(get_tiny_model):
    model, requests = load(get_tiny_model("llava")), [Request(None, PROMPTS)]
    actual, expected = (
        collect_decoder_logits(model, requests, factory, [0, 2])
        for factory in (partial(start_pai_decoding, ALPHA), start_decoding)
    )
    assert torch.equal(actual, expected)


def test_pai_decoder_with_layer_that_ignores_override_raises(get_tiny_model, builtin_images):
    model = load(get_tiny_model("llava"))
    model.decoder.layers[2].self_attn.register_forward_pre_hook(
        lambda _module, args, kwargs: (args, kwargs | {"cast_override": None}), with_kwargs=True
    )
    with pytest.raises(InputError, match="2 of 3 attention layers"):
        collect_decoder_logits(
            model, [Request(builtin_images[0], PROMPTS)], partial(start_pai_decoding, 1), [0]
        )
