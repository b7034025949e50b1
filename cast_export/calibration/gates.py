"""Fit the gates of the weight route: for each output projection, a vector with `gate · x ≈ 1`."""

import itertools
import random
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from cast_export.calibration.prompts import CAPTION_QUERIES, OPEN_QUESTIONS, TEXT_QUESTIONS, select_question
from cast_export.datasets import Sample
from cast_export.datasets.builtin import make_builtin_dataset
from cast_export.datasets.long_text import iter_training_texts
from cast_export.dialogue import Decoding, Request
from cast_export.evaluation.runner import generate_cached
from cast_export.hooks import steer
from cast_export.inference.generator import TorchGenerator
from cast_export.inference.model import Model
from cast_export.inference.packing import EncodedRequest, PackedBatch
from cast_export.plan import Plan
from cast_export.utils import distributed
from cast_export.utils.progress import track_progress

IMAGE_DECODING, TEXT_DECODING = Decoding(max_new_tokens=48), Decoding(max_new_tokens=16)
MAX_MOMENT_BYTES = 2 * 2**30
_RIDGE = 1e-4
# Each token type's share of the moments. By count, image tokens would outweigh the rest.
_IMAGE_TEXT_WEIGHT, _IMAGE_WEIGHT, _QUESTION_WEIGHT, _LONG_TEXT_WEIGHT = 0.2, 0.1, 0.05, 0.35
_BARE_TEXT_WEIGHT, _DEFAULT_IMAGE_TEXT_WEIGHT = 0.1, 0.1
# A least-squares fit needs several times as many tokens as inputs, so the data grows with the width.
_LONG_TEXT_TOKENS_PER_INPUT, _INPUTS_PER_IMAGE, _MIN_IMAGE_COUNT = 16, 24, 24
_DEFAULT_IMAGE_COUNT = 2
_MAX_TEXT_LENGTH, _BARE_TEXT_LENGTH, _BARE_TEXT_COUNT = 1536, 96, 24

type WeightedBatch = tuple[PackedBatch, Tensor]  # and the weight of each token, [row_count, column_count]


def fit_gates(model: Model, plan: Plan, samples: Sequence[Sample], seed: int) -> Plan:
    """Return `plan` with gates, fitted to the inputs of the steered model's output projections.

    Args:
        model: The base model.
        plan: The steering under which the inputs are recorded.
        samples: Some of their images are used. Their labels are not needed.
        seed: Selects the images and the prompts.
    """
    width = plan.offsets.shape[1]
    batches = _make_batches(model, samples, width, seed)
    group_size = max(1, MAX_MOMENT_BYTES // (4 * width**2))
    with steer(model, plan):
        gates = [
            solve_gate(*moments)
            for projections in itertools.batched(model.projections, group_size, strict=False)
            for moments in _accumulate_moments(model, projections, batches, width)
        ]
    # Every process takes the first one's result, since GPUs may round differently.
    return replace(plan, gates=distributed.all_gather(torch.stack(gates).numpy())[0])


def solve_gate(second_moment: Tensor, mean: Tensor) -> Tensor:
    """Return the ridge solution of `gate · x = 1`, shape [width], from E[x xᵀ] and E[x]."""
    matrix = second_moment.cpu().double()
    diagonal = matrix.diagonal()
    diagonal += _RIDGE * diagonal + (diagonal == 0)  # an input that is always 0 gets the gate 0
    return torch.linalg.solve(matrix, mean.cpu().double()).float()


def _make_batches(model: Model, samples: Sequence[Sample], width: int, seed: int) -> list[WeightedBatch]:
    rng = random.Random(f"gates {seed}")
    distinct_samples = list({sample.image.key: sample for sample in samples}.values())
    image_count = min(len(distinct_samples), max(_MIN_IMAGE_COUNT, width // _INPUTS_PER_IMAGE))
    image_requests = [
        Request(sample.image, (select_question(sample, seed), rng.choice(CAPTION_QUERIES + OPEN_QUESTIONS)))
        for sample in rng.sample(distinct_samples, image_count)
    ]
    question_requests = [
        Request(None, group) for group in itertools.batched(TEXT_QUESTIONS[:48], 8, strict=False)
    ]
    texts = _tokenize_long_texts(model, _LONG_TEXT_TOKENS_PER_INPUT * width)
    return [
        *_weigh_tokens(_pack_dialogues(model, image_requests, IMAGE_DECODING), _IMAGE_TEXT_WEIGHT),
        *_weigh_tokens(_pack_dialogues(model, question_requests, TEXT_DECODING), _QUESTION_WEIGHT),
        *_weigh_tokens(_pack_long_texts(model, texts), _LONG_TEXT_WEIGHT),
        *_weigh_tokens(_pack_bare_texts(model, texts, rng), _BARE_TEXT_WEIGHT),
        *_weigh_tokens(_pack_default_images(model, seed), _DEFAULT_IMAGE_TEXT_WEIGHT),
    ]


def _pack_dialogues(model: Model, requests: Sequence[Request], decoding: Decoding) -> list[PackedBatch]:
    """Return one batch per request, with the base model's completions."""
    completions = generate_cached(TorchGenerator("Gates, base answers", model), requests, decoding)
    images = model.image_encoder.encode_images([request.image for request in requests])
    batches = []
    for request, image, request_completions in zip(requests, images, completions, strict=True):
        sequences = [
            model.encode_prompt(image, prompt, completion.tokens)
            for prompt, completion in zip(request.prompts, request_completions, strict=True)
        ]
        batches.append(model.pack_requests([EncodedRequest(image, sequences)]))
    return batches


def _pack_default_images(model: Model, seed: int) -> list[PackedBatch]:
    """Return images under the model's own settings, such as splitting, if `processor_args` override those.

    The images are built-in ones, since the user's may be too large for those settings.
    """
    if (default_model := model.with_default_image_settings()) is None:
        return []
    requests = [
        Request(sample.image, (CAPTION_QUERIES[index], OPEN_QUESTIONS[index]))
        for index, sample in enumerate(make_builtin_dataset(_DEFAULT_IMAGE_COUNT, seed).samples)
    ]
    return _pack_dialogues(default_model, requests, IMAGE_DECODING)


def _tokenize_long_texts(model: Model, token_count: int) -> list[list[int]]:
    """Return the token ids of training texts, about `token_count` in all."""
    position_count = getattr(model.decoder.config, "max_position_embeddings", None) or 2 * _MAX_TEXT_LENGTH
    texts = []
    for text in iter_training_texts():
        token_ids = model.prompt_encoder.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        texts.append(token_ids[: min(_MAX_TEXT_LENGTH, position_count // 2)])
        if sum(map(len, texts)) >= token_count:
            break
    return texts


def _pack_long_texts(model: Model, texts: Sequence[list[int]]) -> list[PackedBatch]:
    """Return one batch per text. Its first half is the prompt, and its second the completion."""
    (no_image,) = model.image_encoder.encode_images([None])
    batches = []
    for token_ids in texts:
        middle = len(token_ids) // 2
        prompt = model.prompt_encoder.tokenizer.decode(token_ids[:middle], skip_special_tokens=True)
        sequence = model.encode_prompt(no_image, prompt, token_ids[middle:])
        batches.append(model.pack_requests([EncodedRequest(no_image, [sequence])]))
    return batches


def _pack_bare_texts(model: Model, texts: Sequence[list[int]], rng: random.Random) -> list[PackedBatch]:
    """Return excerpts with no chat template.

    Many heads attend mostly to the first token. Gates that saw only the template's would depend on it.
    """
    (no_image,) = model.image_encoder.encode_images([None])
    requests = []
    for token_ids in itertools.islice(itertools.cycle(texts), _BARE_TEXT_COUNT):
        start = rng.randrange(max(1, len(token_ids) - _BARE_TEXT_LENGTH))
        tokens = model.encode_prompt(no_image, "", token_ids[start : start + _BARE_TEXT_LENGTH])
        sequence = {name: values[-_BARE_TEXT_LENGTH:] for name, values in tokens.items()}
        requests.append(EncodedRequest(no_image, [sequence]))
    return [model.pack_requests(group) for group in itertools.batched(requests, 8, strict=False)]


def _weigh_tokens(batches: Sequence[PackedBatch], text_weight: float) -> list[WeightedBatch]:
    """Divide `text_weight` among the text tokens of `batches`, and `_IMAGE_WEIGHT` among the image tokens."""
    text_masks = [
        torch.from_numpy(batch.inputs["attention_mask"]).bool() & ~batch.is_image for batch in batches
    ]
    text_count = sum(int(mask.sum()) for mask in text_masks)
    image_count = max(1, sum(int(batch.is_image.sum()) for batch in batches))
    return [
        (batch, mask * text_weight / text_count + batch.is_image * _IMAGE_WEIGHT / image_count)
        for batch, mask in zip(batches, text_masks, strict=True)
    ]


@torch.no_grad()
def _accumulate_moments(
    model: Model, projections: Sequence[nn.Module], batches: Sequence[WeightedBatch], width: int
) -> list[tuple[Tensor, Tensor]]:
    """Return E[x xᵀ], [width, width], and E[x], [width], of the unsteered input of each of `projections`."""
    devices = [projection.get_parameter("weight").device for projection in projections]
    devices = [torch.device("cpu") if device.type == "meta" else device for device in devices]
    moments = [(torch.zeros(width, width, device=d), torch.zeros(width, device=d)) for d in devices]
    for batch, weights in track_progress(batches, "Fitting gates", unit="batch"):
        with ExitStack() as hooks:
            for projection, projection_moments in zip(projections, moments, strict=True):
                hook = partial(_add_moments, *projection_moments, weights)
                hooks.enter_context(projection.register_forward_pre_hook(hook, prepend=True))
            model.compute_logits(batch, batch.get_last_indices())
    return moments


def _add_moments(
    second_moment: Tensor, mean: Tensor, weights: Tensor, _projection: nn.Module, inputs: tuple[Tensor, ...]
) -> None:
    weights = weights.to(mean.device)
    rows = inputs[0].to(mean.device)[weights > 0].float()
    weighted_rows = rows * weights[weights > 0, None]
    second_moment.addmm_(weighted_rows.T, rows)
    mean += weighted_rows.sum(0)
