"""Estimate the duration of a calibration and its check, from the timing of one image."""

import math
from dataclasses import dataclass
from time import perf_counter

import torch

from cast_export.benchmarks import Chair
from cast_export.benchmarks.tasks.controls import SYNTHETIC_IMAGE_COUNT
from cast_export.calibration import examples
from cast_export.calibration.options import CalibrationOptions
from cast_export.dialogue import ImageSource, Request
from cast_export.inference.batching import MAX_SEQUENCE_COUNT
from cast_export.inference.generator import TorchGenerator
from cast_export.inference.model import Model

_TIMED_TOKEN_COUNT = 256
_BACKWARD_FACTOR = 2.3  # a forward and a backward pass with frozen weights, relative to the forward pass
_DECODING_FACTOR = 2.0  # a token in batched decoding, relative to a teacher-forced token
_GATE_PASS_COUNT = 100


@dataclass(frozen=True)
class Timings:
    """Seconds on this machine."""

    encoding: float  # one image, with the prefill of its prompt
    forward_pass: float  # one image's tokens and `_TIMED_TOKEN_COUNT` more, teacher-forced
    decode_step: float  # with a batch of one


@torch.no_grad()
def measure_timings(model: Model, image: ImageSource) -> Timings:
    """Time `model` on `image`."""
    prompt = model.family.caption_query
    model.compute_completion_logits(image, [prompt], [(0,)])  # initializes the kernels, and caches the image
    encoding, decode_step = TorchGenerator("", model).measure_latency(Request(image, (prompt,)))
    start_time = perf_counter()
    model.compute_completion_logits(image, [prompt], [(0,) * _TIMED_TOKEN_COUNT])[-1].cpu()
    return Timings(encoding, perf_counter() - start_time, decode_step)


def estimate_calibration_seconds(timings: Timings, options: CalibrationOptions, image_count: int) -> float:
    """Return the duration with an empty cache, if every caption reaches its token limit.

    Args:
        timings: The result of `measure_timings`.
        options: The recipe and the caption length.
        image_count: The size of the train set; 0 if an existing plan is only checked.
    """
    seconds = _GATE_PASS_COUNT * timings.forward_pass
    if options.is_fitted and image_count:
        image_count = min(image_count, examples.MAX_IMAGE_COUNT)
        caption_count = examples.count_captions(image_count)
        token_count = options.captions.get_decoding(examples.CAPTION_DECODING).max_new_tokens
        caption_pass_count = caption_count * token_count / _TIMED_TOKEN_COUNT
        training_pass_count = examples.count_epochs(image_count) * (image_count / 2 + caption_pass_count)
        seconds += (_BACKWARD_FACTOR * training_pass_count + caption_pass_count) * timings.forward_pass
        seconds += _estimate_decoding_seconds(timings, caption_count, token_count)
    return seconds + image_count * timings.encoding


def estimate_check_seconds(timings: Timings, options: CalibrationOptions, image_count: int) -> float:
    """Return the duration of a check on all of `image_count` held-out images, under the same assumptions."""
    token_count = options.captions.get_decoding(Chair.decoding).max_new_tokens
    encoded_count = image_count + min(image_count, SYNTHETIC_IMAGE_COUNT)
    decoding_seconds = _estimate_decoding_seconds(timings, image_count, token_count)
    return encoded_count * (timings.encoding + timings.forward_pass) + 2 * decoding_seconds


def _estimate_decoding_seconds(timings: Timings, caption_count: int, token_count: int) -> float:
    compute_bound = _DECODING_FACTOR * caption_count * timings.forward_pass / _TIMED_TOKEN_COUNT
    latency_bound = math.ceil(caption_count / MAX_SEQUENCE_COUNT) * timings.decode_step
    return token_count * max(compute_bound, latency_bound)
