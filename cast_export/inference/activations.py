"""Record each head's output, image-only output and image attention fraction at the last prompt token."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor

from cast_export.dialogue import Request
from cast_export.errors import InputError
from cast_export.inference import batching
from cast_export.inference.attention import AttentionCall
from cast_export.inference.generation import require_finite
from cast_export.inference.model import Model
from cast_export.inference.packing import EncodedRequest, PackedBatch
from cast_export.inference.tensor_cache import TensorCache
from cast_export.utils import distributed
from cast_export.utils.progress import track_progress


@dataclass(frozen=True)
class HeadActivations:
    """The activations for one prompt on one image."""

    head_output: Tensor  # [layer_count, head_count, head_dim]
    image_only_output: Tensor  # the same with attention restricted to image tokens
    image_attention_fraction: Tensor  # [layer_count, head_count]
    image_attention: Tensor  # [image_token_count], the mean over layers and heads


def record_activations(
    model: Model, requests: Sequence[Request], label: str = "Recording"
) -> Iterator[list[HeadActivations]]:
    """Yield, for each request, the activations of each prompt. Results are cached on disk.

    Args:
        model: The model to run.
        requests: Sharded across processes. Every process receives all results.
        label: The progress bar's label.
    """
    cache = TensorCache("activations", model.key)

    def make_key(request: Request, prompt: str) -> tuple[str | None, str]:
        return request.image.key if request.image else None, prompt

    uncached_requests = [
        Request(
            request.image,
            tuple(
                prompt
                for prompt in dict.fromkeys(request.prompts)
                if not cache.has(make_key(request, prompt))
            ),
        )
        for request in distributed.shard_items(requests)
    ]
    pending_requests = [request for request in uncached_requests if request.prompts]
    results = batching.map_prefill_batches(
        model,
        model.encode_requests(pending_requests),
        lambda encoded_requests: compute_activations(model, encoded_requests),
    )
    for request, prompt_activations in zip(track_progress(pending_requests, label), results, strict=True):
        for prompt, activations in zip(request.prompts, prompt_activations, strict=True):
            cache.put(make_key(request, prompt), vars(activations))
    distributed.all_gather(None)  # barrier: every process has cached its shard
    for request in requests:
        entries = [cache.get(make_key(request, prompt)) for prompt in request.prompts]
        if all(entries):
            yield [HeadActivations(**tensors) for tensors in entries if tensors]
        else:  # cached on another machine, or evicted by another run
            yield compute_activations(model, list(model.encode_requests([request])))[0]


@torch.no_grad()
def compute_activations(
    model: Model, encoded_requests: Sequence[EncodedRequest]
) -> list[list[HeadActivations]]:
    """Return the activations of each sequence of `encoded_requests`, from one uncached forward pass."""
    packed = model.pack_requests(encoded_requests)
    last_indices = packed.get_last_indices()
    head_outputs: list[Tensor] = []
    recorder = _ImageAttentionRecorder(packed)
    with ExitStack() as hooks:
        for projection in model.projections:
            hooks.enter_context(
                projection.register_forward_pre_hook(
                    lambda _, inputs: head_outputs.append(inputs[0][last_indices])
                )
            )
        model.compute_logits(packed, (last_indices[0][:0], last_indices[1][:0]), attention_callback=recorder)
    if len(recorder.fractions) != len(head_outputs):
        raise InputError(
            f"{model.family.model_type} does not use transformers' attention interface, so it cannot be "
            "calibrated. `cast-export fold` still takes a plan for it."
        )
    outputs = _stack_on_cpu(head_outputs).unflatten(-1, (model.family.head_count, -1))
    image_only_outputs, fractions, weights = (
        _stack_on_cpu(recorder.outputs),
        _stack_on_cpu(recorder.fractions),
        _stack_on_cpu(recorder.weights).mean(1),
    )
    require_finite(outputs)
    prompt_activations = (
        HeadActivations(outputs[i], image_only_outputs[i], fractions[i], weights[i, packed.is_image[row]])
        for i, row in enumerate(packed.rows)
    )
    return [[next(prompt_activations) for _ in request.sequences] for request in encoded_requests]


class _ImageAttentionRecorder:
    """An attention callback that recomputes attention for the last prompt tokens. It alters no output."""

    def __init__(self, packed: PackedBatch) -> None:
        self._is_image = packed.is_image
        rows, columns = packed.get_last_indices()
        # Each row's queries are padded to a common slot count, so that its keys need no copy.
        slots = torch.arange(len(rows)) - torch.searchsorted(rows, rows)
        self._last_token_indices = rows, slots
        self._columns = torch.zeros(len(packed.is_image), int(slots.max()) + 1, dtype=torch.long)
        self._columns[rows, slots] = columns
        self.outputs: list[Tensor] = []
        self.fractions: list[Tensor] = []
        self.weights: list[Tensor] = []

    def __call__(self, call: AttentionCall) -> None:
        device = call.query.device
        self._columns, self._is_image = self._columns.to(device), self._is_image.to(device)
        rows, slots = self._last_token_indices = (
            self._last_token_indices[0].to(device),
            self._last_token_indices[1].to(device),
        )
        slot_count, head_count = self._columns.shape[1], call.query.shape[1]
        row_indices = torch.arange(len(self._columns), device=device)[:, None]
        query = call.query.transpose(1, 2)[row_indices, self._columns].transpose(1, 2).float()
        grouped_query = query.reshape(len(row_indices), call.key.shape[1], -1, query.shape[-1])
        scores = (grouped_query @ call.key.float().mT * call.scaling).view(
            len(row_indices), head_count, slot_count, -1
        )
        if call.softcap:
            scores = call.softcap * torch.tanh(scores / call.softcap)
        is_masked = call.mask.expand(len(row_indices), -1, -1, -1)[row_indices, 0, self._columns][:, None] < 0
        is_text = ~self._is_image[:, None, None]
        scores = scores.masked_fill(is_masked, -torch.inf)
        weights = scores.softmax(-1).masked_fill(is_text, 0)
        # A sliding window can mask every image token; the image-only output is then zero.
        image_weights = scores.masked_fill(is_text, -torch.inf).softmax(-1).nan_to_num(0)
        output = image_weights.view(*grouped_query.shape[:3], -1) @ call.value.float()
        self.outputs.append(output.view(len(row_indices), head_count, slot_count, -1)[rows, :, slots])
        self.fractions.append(weights.sum(-1)[rows, :, slots])
        self.weights.append(weights.mean(1)[rows, slots])


def _stack_on_cpu(layer_tensors: list[Tensor]) -> Tensor:
    """Stack tensors of shape [prompt_count, ...] into [prompt_count, layer_count, ...], with one CPU copy."""
    return torch.stack([tensor.to(layer_tensors[0].device) for tensor in layer_tensors], dim=1).float().cpu()
