"""VCD and on-the-fly CAST, against their definitions with stock forward passes."""

from functools import partial

import pytest
import torch

from cast_export import Plan, load, steer
from cast_export.dialogue import Decoding, Request
from cast_export.evaluation.on_the_fly import OnTheFlyDecoder
from cast_export.evaluation.vcd import ContrastiveDecoder, add_noise
from cast_export.inference.features import move_to_device
from cast_export.inference.generation import generate_completions
from tests.helpers.generation import PROMPTS, compute_reference_activations, generate_with_transformers
from tests.helpers.tiny_models import make_random_plan


def test_on_the_fly_decoder_per_request_shift_matches_hooks(get_tiny_model, builtin_images):
    model = load(get_tiny_model("llava"))
    plan = make_random_plan(model.family)
    requests = [Request(image, PROMPTS) for image in builtin_images[:2]]
    completions = list(generate_completions(model, requests, Decoding(6), partial(OnTheFlyDecoder, plan)))
    caption = compute_reference_activations(model, builtin_images[1], model.family.caption_query)[0]
    for prompt, completion in zip(PROMPTS, completions[1], strict=True):
        with steer(
            model,
            Plan(
                caption - compute_reference_activations(model, builtin_images[1], prompt)[0], plan.strengths
            ),
        ):
            assert (
                list(completion.tokens) == generate_with_transformers(model, builtin_images[1], prompt, 6)[0]
            )


def test_on_the_fly_decoder_with_vector_plan_keeps_other_components(get_tiny_model, builtin_images):
    model, image = load(get_tiny_model("llava")), builtin_images[0]
    caption, question = (
        compute_reference_activations(model, image, prompt)[0]
        for prompt in (model.family.caption_query, PROMPTS[0])
    )
    vectors = make_random_plan(model.family)
    # The measured shift is this request's own, so replacing it changes nothing.
    plan = Plan(caption - question, vectors.strengths).with_vectors(vectors.offsets.reshape(caption.shape))
    requests = [Request(image, PROMPTS[:1])]
    ((actual,),) = generate_completions(model, requests, Decoding(1), partial(OnTheFlyDecoder, plan))
    with steer(model, plan):
        ((expected,),) = generate_completions(model, requests, Decoding(1))
    assert actual.yes_margin == pytest.approx(expected.yes_margin, abs=1e-4)


def test_contrastive_decoder_plausible_tokens_match_reference_contrast(get_tiny_model, builtin_images):
    model, image = load(get_tiny_model("llava")), builtin_images[0]
    ((completion,),) = generate_completions(
        model, [Request(image, PROMPTS[:1])], Decoding(8), ContrastiveDecoder
    )
    inputs = move_to_device(model.prompt_encoder.process_prompt(image.open(), PROMPTS[0]), model.network)
    input_ids = torch.cat([inputs["input_ids"], torch.tensor([completion.tokens[:-1]])], dim=1)
    clean, noisy = (
        model.network(input_ids=input_ids, pixel_values=pixels).logits[0, -len(completion.tokens) :]
        for pixels in (inputs["pixel_values"], add_noise(image.key, inputs["pixel_values"]))
    )
    probabilities = clean.softmax(-1)
    contrasted = (2 * clean - noisy).masked_fill(
        probabilities < 0.1 * probabilities.amax(-1, keepdim=True), -torch.inf
    )
    assert list(completion.tokens) == contrasted.argmax(-1).tolist() != clean.argmax(-1).tolist()
