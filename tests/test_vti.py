"""VTI, against stock transformers and scikit-learn's PCA."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from transformers import AutoModelForImageTextToText

from cast_export import load
from cast_export.datasets import Dataset, ImageFile, Sample
from cast_export.dialogue import Completion, Request
from cast_export.errors import InputError
from cast_export.evaluation import vti_directions
from cast_export.evaluation.demonstrations import Demonstration, create_demonstrations
from cast_export.evaluation.layers import find_vision_layers
from cast_export.evaluation.vti import Steering, VtiDecoder
from cast_export.evaluation.vti_directions import (
    compute_textual_directions,
    compute_visual_directions,
    mask_patches,
)
from cast_export.inference.generation import start_decoding
from cast_export.inference.generator import TorchGenerator
from tests.helpers.baselines import STEP_TOKENS, collect_decoder_logits, make_reference_inputs
from tests.helpers.generation import PROMPTS
from tests.helpers.tiny_models import TINY_FAMILIES


def compute_reference_direction(differences):
    samples = np.stack([difference.flatten().numpy() for difference in differences])
    pca = PCA(1, svd_solver="full").fit(samples)
    component = pca.components_[0] * np.sign(pca.components_[0] @ pca.mean_)
    return torch.from_numpy(pca.mean_ + component).view(differences[0].shape)


def make_demonstrations(images):
    return [
        Demonstration(image, PROMPTS[1], f"A cat {index}.", f"A cat {index}. A dog{'!' * index}")
        for index, image in enumerate(images)
    ]


class SteeredMlp(torch.nn.Module):
    def __init__(self, mlp, direction, strength):
        super().__init__()
        self.mlp, self.offset = mlp, 0.1 * strength * direction / direction.norm(dim=-1, keepdim=True)

    def forward(self, states):
        output = self.mlp(states)
        rotated = output / output.norm(dim=-1, keepdim=True) + self.offset
        return rotated / rotated.norm(dim=-1, keepdim=True) * output.norm(dim=-1, keepdim=True)


@torch.no_grad()
def test_visual_directions_match_reference_pca(get_tiny_model, builtin_images):
    model, differences = load(get_tiny_model("llava")), []
    for image in builtin_images[:4]:
        pixels = make_reference_inputs(model, image, "")["pixel_values"]
        batch = torch.cat([pixels, *(mask_patches(f"{image.key} {index}", 8, pixels) for index in (0, 1))])
        states = torch.stack(model.network.model.vision_tower(batch, output_hidden_states=True).hidden_states)
        differences.append(states[1:, 1:].mean(1) - states[1:, 0])
    expected = [compute_reference_direction([d[:, position] for d in differences]) for position in range(17)]
    actual = compute_visual_directions(model, builtin_images[:4])
    torch.testing.assert_close(actual, torch.stack(expected, dim=1), atol=0.03, rtol=0)


@torch.no_grad()
def test_textual_directions_match_reference_pca(get_tiny_model, builtin_images):
    model, demonstrations = load(get_tiny_model("llava")), make_demonstrations(builtin_images[:4])
    network = AutoModelForImageTextToText.from_pretrained(model.source.directory)
    network.model.language_model.norm = torch.nn.Identity()
    differences = []
    for image, prompt, *captions in demonstrations:
        states = []
        for caption in captions:
            tokens = model.processor.tokenizer.encode(caption, add_special_tokens=False)
            output = network(**make_reference_inputs(model, image, prompt, tokens), output_hidden_states=True)
            states.append(torch.stack(output.hidden_states[1:])[:, 0, -1:])
        differences.append(states[0] - states[1])
    actual = compute_textual_directions(model, demonstrations)
    torch.testing.assert_close(actual, compute_reference_direction(differences), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "vision_path", "position_count"),
    [("smolvlm", "model.vision_model.encoder.layers", 16), ("qwen3_vl", "model.visual.blocks", 1)],
)
@torch.no_grad()
def test_vti_decoder_batched_logits_match_reference(
    name, vision_path, position_count, get_tiny_model, builtin_images
):
    model = load(get_tiny_model(name))
    torch.manual_seed(0)
    visual, textual = torch.randn(2, position_count, 32), torch.randn(3, 1, model.decoder.config.hidden_size)
    network = AutoModelForImageTextToText.from_pretrained(model.source.directory)
    for path, directions, strength in (
        (vision_path, visual, 2),
        (f"{model.family.decoder}.layers", textual, 3),
    ):
        for layer, direction in zip(network.get_submodule(path), directions, strict=True):
            layer.mlp = SteeredMlp(layer.mlp, direction, strength)
    requests = [Request(image, PROMPTS) for image in builtin_images[:2]]
    base_logits = collect_decoder_logits(model, requests, start_decoding, [1, 5])
    factory = partial(VtiDecoder, Steering(visual, 2), Steering(textual, 3))
    expected = [
        network(**make_reference_inputs(model, image, prompt, STEP_TOKENS)).logits[0, -4:]
        for image, prompt in zip(builtin_images, PROMPTS[1:], strict=False)
    ]
    actual = collect_decoder_logits(model, requests, factory, [1, 5])
    torch.testing.assert_close(actual, torch.stack(expected), atol=1e-3, rtol=0)
    # Neither hooks nor steered features remain.
    assert torch.equal(collect_decoder_logits(model, requests, start_decoding, [1, 5]), base_logits)


@pytest.mark.parametrize("name", TINY_FAMILIES)
def test_vti_on_each_family_changes_logits_with_either_direction(name, get_tiny_model, builtin_images):
    model = load(get_tiny_model(name))
    visual = Steering(compute_visual_directions(model, builtin_images[:2]), 2)
    textual = Steering(compute_textual_directions(model, make_demonstrations(builtin_images[:2])), 2)
    requests = [Request(builtin_images[2], PROMPTS[:1])]
    base_logits, *steered_logits = (
        collect_decoder_logits(model, requests, partial(VtiDecoder, *steering), [0])
        for steering in ((None, None), (visual, None), (None, textual))
    )
    for logits in steered_logits:
        assert logits.isfinite().all()
        assert not torch.allclose(logits, base_logits, atol=1e-3)


def test_mask_patches_sets_whole_patches_to_mean_color():
    pixels = torch.rand(1, 2, 3, 80, 160)
    masked = mask_patches("seed", 8, pixels)
    is_kept = (masked == pixels).all(2)
    assert is_kept.view(2, 10, 8, 20, 8).all((2, 4)).sum((1, 2)).tolist() == [2, 2]
    assert is_kept.sum() == 4 * 64
    torch.testing.assert_close(masked.flatten(-2).median(-1).values, pixels.mean((-2, -1)))
    assert not torch.equal(masked, mask_patches("other seed", 8, pixels))
    patches = torch.rand(200, 3 * 64)
    assert (mask_patches("seed", 8, patches) == patches).all(1).sum() == 2
    with pytest.raises(InputError, match=r"shape \[1, 200, 192\]"):
        mask_patches("seed", 8, patches[None])


def test_directions_are_cached_by_demonstration(get_tiny_model, builtin_images, monkeypatch):
    model, images = load(get_tiny_model("llava")), builtin_images[4:7]
    cases = ((compute_visual_directions, images), (compute_textual_directions, make_demonstrations(images)))
    results = [compute(model, inputs) for compute, inputs in cases]
    monkeypatch.setattr(vti_directions, "record_outputs", None)
    for (compute, inputs), expected in zip(cases, results, strict=True):
        assert torch.equal(compute(model, inputs), expected)
        with pytest.raises(TypeError):
            compute(model, inputs[1:])


def test_vti_latency_includes_one_encoder_pass(get_tiny_model, builtin_images):
    model, request, calls = load(get_tiny_model("llava")), Request(builtin_images[0], PROMPTS[:1]), []
    list(model.encode_requests([request]))
    model.network.model.vision_tower.register_forward_hook(lambda *_: calls.append(1))
    factory = partial(VtiDecoder, Steering(torch.ones(2, 1, 32), 1), None)
    TorchGenerator("VTI", model, None, factory, decoder_encodes_images=True).measure_latency(request)
    assert len(calls) == 1


def test_vision_encoder_without_mlp_raises(get_tiny_model):
    model = load(get_tiny_model("llava"))
    del find_vision_layers(model.network, model.family)[1].mlp
    with pytest.raises(InputError, match="vision encoder has 0"):
        find_vision_layers(model.network, model.family)


def test_demonstrations_omit_hallucinated_sentences_and_add_absent_class(data_file):
    images = [ImageFile(data_file.with_name(f"{index}.png")) for index in (0, 1)]
    texts = ["A cat sleeps. A zebra watches. It is 3.5 feet long. The room", "A giraffe."]
    generator = SimpleNamespace(
        name="mock", key="mock", respond=lambda *_: ([Completion(text, (1,), 0)] for text in texts)
    )
    samples = [
        Sample(image, objects=frozenset({name})) for image, name in zip(images, ("cat", "dog"), strict=True)
    ]
    demonstrations = create_demonstrations(generator, Dataset("pets", tuple(samples), "test"))
    assert [demonstration[2:] for demonstration in demonstrations] == [
        (
            "A cat sleeps. It is 3.5 feet long.",
            "A cat sleeps. It is 3.5 feet long. There is also a dog in the scene.",
        ),
        ("The image shows a dog.", "The image shows a dog. In the background, a cat can be seen."),
    ]
    with pytest.raises(InputError, match="both a present and an absent class"):
        create_demonstrations(generator, Dataset("cats", tuple(samples[:1]), "test"))
