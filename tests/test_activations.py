"""Recorded activations against the paper's equations, computed with stock eager attention."""

import numpy as np
import pytest
import torch

from cast_export import load
from cast_export.calibration.probing import probe_heads
from cast_export.calibration.shifts import measure_shifts
from cast_export.datasets import Sample
from cast_export.dialogue import Request
from cast_export.inference.activations import compute_activations, record_activations
from tests.helpers.generation import compute_reference_activations

PROMPTS = ("Is there a dog?", "Please describe this image in detail.", "Why?")


@pytest.mark.parametrize("name", ["idefics3", "llava", "qwen2_vl", "qwen3_vl", "gemma3", "paligemma"])
def test_activations_under_any_batching_match_eager_attention(name, get_tiny_model, builtin_images):
    model = load(get_tiny_model(name))
    requests = [Request(builtin_images[0], PROMPTS), Request(builtin_images[1], PROMPTS[2:])]
    expected = [
        compute_reference_activations(model, request.image, prompt)
        for request in requests
        for prompt in request.prompts
    ]
    single_prompt_requests = [
        Request(request.image, (prompt,)) for request in requests for prompt in request.prompts
    ]
    for batches in (
        [requests],
        [[request] for request in requests],
        [single_prompt_requests],
        [[request] for request in single_prompt_requests],
    ):
        recorded = [
            activations
            for batch in batches
            for prompt_activations in compute_activations(model, list(model.encode_requests(batch)))
            for activations in prompt_activations
        ]
        actual = [
            (activations.head_output, activations.image_only_output, activations.image_attention_fraction)
            for activations in recorded
        ]
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_measure_shifts_with_two_queries_returns_mean_head_output_difference(get_tiny_model, builtin_images):
    model = load(get_tiny_model("llava"))
    samples = [Sample(image, PROMPTS[0]) for image in builtin_images[:3]]
    differences = [
        compute_reference_activations(model, image, query)[0]
        - compute_reference_activations(model, image, PROMPTS[0])[0]
        for image in builtin_images[:3]
        for query in PROMPTS[1:]
    ]
    plan = measure_shifts(model, samples, PROMPTS[1:])
    np.testing.assert_allclose(plan.shifts, torch.stack(differences).mean(0), atol=1e-4)


def test_record_activations_on_repeated_prompts_runs_one_forward_pass(
    get_tiny_model, builtin_images, monkeypatch, tmp_path
):
    monkeypatch.setenv("CAST_EXPORT_CACHE", str(tmp_path))
    model, row_counts = load(get_tiny_model("llava")), []
    next(model.image_encoder.encode_images(builtin_images[:1]))
    model.projections[0].register_forward_hook(lambda _module, _input, output: row_counts.append(len(output)))
    list(record_activations(model, [Request(builtin_images[0], PROMPTS)]))
    list(record_activations(model, [Request(builtin_images[0], PROMPTS[:2])]))
    assert row_counts == [1]


@pytest.mark.parametrize("probe", ["svm", "logistic"])
def test_probe_heads_with_separable_heads_ranks_them_by_margin(probe):
    features = np.random.default_rng(0).normal(size=(2, 2, 60, 2, 4)).astype(np.float32)
    features[1, 0, :, 1, 0] += 12
    features[0, 1, :, 1] += 12
    features[0, 1] *= 1e-3
    accuracy, margin = probe_heads(features, [str(index) for index in range(60)], probe)
    assert accuracy[1, 0] == accuracy[0, 1] == 1
    assert margin[0, 1] > margin[1, 0]
    assert max(accuracy[0, 0], accuracy[1, 1]) < 0.65


def test_probe_heads_with_duplicate_images_does_not_leak_between_folds():
    noise = np.random.default_rng(0).normal(size=(1, 1, 20, 2, 64)).astype(np.float32)
    accuracy, _ = probe_heads(np.tile(noise, (1, 1, 4, 1, 1)), [str(index) for index in range(20)] * 4)
    assert accuracy.item() < 0.75
