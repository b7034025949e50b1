"""Attention from the last prompt token to the image: in total for each head, and for each patch."""

import random
from collections.abc import Sequence
from math import isqrt
from typing import Any

import numpy as np
import torch

from cast_export.calibration.prompts import OPEN_QUESTIONS, select_question
from cast_export.datasets import Sample
from cast_export.dialogue import Request
from cast_export.hooks import steer
from cast_export.inference.activations import compute_activations, record_activations
from cast_export.inference.features import POSITION_OFFSET, EncodedImageFeatures
from cast_export.inference.model import Model
from cast_export.plan import Float32Array, Plan

# These model types put the thumbnail of the whole image before its tiles. The others put it after them.
_THUMBNAIL_FIRST_TYPES = ("llava_next", "llava_onevision")


def compute_change_rates(model: Model, samples: Sequence[Sample], query: str, seed: int) -> dict[str, Any]:
    """Return the relative change in mean image attention fraction, against each sample's question.

    Args:
        model: The base model.
        samples: The images to average over.
        query: The caption query, reported as "caption". A second, open question is reported as "control".
        seed: Seeds the choice of both questions.
    """
    requests = []
    for sample in samples:
        question = select_question(sample, seed)
        candidates = [candidate for candidate in OPEN_QUESTIONS if candidate != question]
        control_question = random.Random(f"control {seed} {sample.image.key}").choice(candidates)
        requests.append(Request(sample.image, (question, query, control_question)))
    sample_fractions = [  # each of shape [3, layer_count, head_count]
        torch.stack([activations.image_attention_fraction for activations in request_activations])
        for request_activations in record_activations(model, requests)
    ]
    baseline, *mean_fractions = torch.stack(sample_fractions).double().mean(0).clamp(min=1e-12)
    rates = {}
    for name, fractions in zip(("caption", "control"), mean_fractions, strict=True):
        by_head, by_layer = fractions / baseline - 1, fractions.sum(1) / baseline.sum(1) - 1
        rates[name] = {
            "by_head": by_head.tolist(),
            "by_layer": by_layer.tolist(),
            "share_of_heads_rising": float((by_head > 0).double().mean()),
            "layers_rising": int((by_layer > 0).sum()),
        }
    return rates


def compute_attention_maps(model: Model, plan: Plan, sample: Sample, query: str, seed: int) -> dict[str, Any]:
    """Return the attention on each patch, averaged over layers and heads, under three conditions.

    Args:
        model: The base model.
        plan: The steering for the "question, steered" map.
        sample: The image, and the source of the question.
        query: The prompt for the "caption" map.
        seed: Seeds the choice of the question.
    """
    question = select_question(sample, seed)
    (request,) = model.encode_requests([Request(sample.image, (query, question))])
    ((caption, unsteered),) = compute_activations(model, [request])
    with steer(model, plan):
        ((_, steered),) = compute_activations(model, [request])
    conditions = {"caption": caption, "question": unsteered, "question, steered": steered}
    return {
        "image": sample.image.name,
        "question": question,
        "image_share": {
            name: float(activations.image_attention_fraction.mean())
            for name, activations in conditions.items()
        },
        "maps": {
            name: _reshape_to_patch_grid(model, request.image, activations.image_attention.numpy()).tolist()
            for name, activations in conditions.items()
        },
    }


def _reshape_to_patch_grid(model: Model, image: EncodedImageFeatures, weights: Float32Array) -> Float32Array:
    """Return `weights` with shape [row_count, column_count]. Of a tiled image, only the thumbnail is kept.

    Args:
        model: The model, whose type determines the token order.
        image: The encoded image that `weights` refers to.
        weights: Attention weights, shape [image_token_count].
    """
    tokens, config = image.template_encoding.tokens, model.network.config
    indices = np.flatnonzero(tokens["input_ids"] == config.image_token_id)
    if tokens[POSITION_OFFSET].shape[1] > 1:  # the last M-RoPE axis is the column index
        column_count = len(set(tokens[POSITION_OFFSET][indices, -1] + indices))
        return weights.reshape(-1, column_count)
    if model.family.model_type in _THUMBNAIL_FIRST_TYPES:
        grid_size = config.vision_config.image_size // config.vision_config.patch_size
        return weights[: grid_size * grid_size].reshape(grid_size, grid_size)
    segments = np.split(weights, np.flatnonzero(np.diff(indices) > 1) + 1)
    if model.family.model_type == "mistral3":  # a break token ends each row
        return np.stack(segments)
    tile = segments[-1][-(getattr(model.processor, "image_seq_length", None) or len(segments[-1])) :]
    grid_size = isqrt(len(tile))
    return tile.reshape(grid_size, grid_size) if grid_size * grid_size == len(tile) else tile[None]
