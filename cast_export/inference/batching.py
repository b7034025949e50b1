"""Size batches to the device's memory, and split them after an out-of-memory error."""

from collections.abc import Callable, Iterable, Iterator

import psutil
import torch

from cast_export.errors import InputError, is_out_of_memory
from cast_export.inference.model import Model
from cast_export.inference.packing import EncodedRequest

MAX_SEQUENCE_COUNT = 128
# Larger batches do not increase throughput per token.
_CPU_PREFILL_TOKEN_COUNT, _GPU_PREFILL_TOKEN_COUNT = 1024, 16384


def get_device_memory(device: torch.device) -> int:
    """Return the bytes of `device` that this process may use.

    This is total rather than free memory, so that batches, and hence rounding, are the same on every run.
    """
    if device.type == "cuda":
        memory_fraction = torch.cuda.get_per_process_memory_fraction(device.index)
        return int(memory_fraction * torch.cuda.get_device_properties(device).total_memory)
    return psutil.virtual_memory().total


def map_prefill_batches[Result](
    model: Model,
    requests: Iterable[EncodedRequest],
    process_batch: Callable[[list[EncodedRequest]], list[Result]],
) -> Iterator[Result]:
    """Apply `process_batch` to batches sized for one forward pass. It returns one result per request."""
    max_token_count = (
        _CPU_PREFILL_TOKEN_COUNT if model.network.device.type == "cpu" else _GPU_PREFILL_TOKEN_COUNT
    )
    return _map_batches(requests, process_batch, lambda request: _count_tokens(request, 0) / max_token_count)


def map_generation_batches[Result](
    model: Model,
    requests: Iterable[EncodedRequest],
    new_token_count: int,
    process_batch: Callable[[list[EncodedRequest]], list[Result]],
) -> Iterator[Result]:
    """Apply `process_batch` to batches whose KV cache takes at most a sixth of the device's memory.

    Args:
        model: Determines the cache size per token.
        requests: Batched in order.
        new_token_count: The maximum number of tokens generated per sequence.
        process_batch: Returns one result per request.
    """
    family, network = model.family, model.network
    kv_head_count = getattr(model.decoder.config, "num_key_value_heads", None) or family.head_count
    token_bytes = 2 * len(family.projections) * kv_head_count * family.head_dim * network.dtype.itemsize
    max_token_count = get_device_memory(network.device) / 6 / token_bytes
    return _map_batches(
        requests,
        process_batch,
        lambda request: max(
            _count_tokens(request, new_token_count) / max_token_count,
            len(request.sequences) / MAX_SEQUENCE_COUNT,
        ),
    )


def _count_tokens(request: EncodedRequest, new_token_count: int) -> int:
    return sum(len(tokens["input_ids"]) + new_token_count for tokens in request.sequences)


def _map_batches[Result](
    requests: Iterable[EncodedRequest],
    process_batch: Callable[[list[EncodedRequest]], list[Result]],
    compute_load: Callable[[EncodedRequest], float],
) -> Iterator[Result]:
    """Batch `requests` by `compute_load`, the fraction of a full batch that a request takes."""
    capacity = 1.0

    def process_with_retry(batch: list[EncodedRequest]) -> list[Result]:
        nonlocal capacity
        try:
            return process_batch(batch)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        if len(batch) == 1:
            raise make_out_of_memory_error()
        capacity = sum(map(compute_load, batch)) / 2
        return process_with_retry(batch[: len(batch) // 2]) + process_with_retry(batch[len(batch) // 2 :])

    batch: list[EncodedRequest] = []
    batch_load = 0.0
    for request in requests:
        # Prompts with and without an image have different input tensors.
        if batch and (
            batch_load + compute_load(request) > capacity
            or request.image.template_encoding.has_image != batch[0].image.template_encoding.has_image
        ):
            yield from process_with_retry(batch)
            batch, batch_load = [], 0.0
        batch.append(request)
        batch_load += compute_load(request)
    if batch:
        yield from process_with_retry(batch)


def make_out_of_memory_error() -> InputError:
    return InputError(
        "Out of memory on a single image. Use dtype=bfloat16, lower the resolution with "
        "processor_args=OPTIONS, or distribute the model over more GPUs with device=auto."
    )
