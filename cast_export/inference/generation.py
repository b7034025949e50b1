"""Batched generation: each image is encoded once, and its prompts share their prefix."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from cast_export.dialogue import Completion, Conversation, Decoding, Request
from cast_export.errors import InputError
from cast_export.generation.decoding import collect_completions, decode_tokens
from cast_export.inference import batching
from cast_export.inference.kv_cache import CachedDecoder, IncrementalDecoder
from cast_export.inference.model import Model
from cast_export.inference.packing import EncodedRequest
from cast_export.utils.progress import track_subtask

type DecoderFactory = Callable[[Model, Sequence[Request], Sequence[EncodedRequest]], IncrementalDecoder]


def start_decoding(
    model: Model, _requests: Sequence[Request], encoded_requests: Sequence[EncodedRequest]
) -> IncrementalDecoder:
    """Prefill `encoded_requests`. This is the default `DecoderFactory`."""
    return CachedDecoder(model, model.pack_requests(encoded_requests))


def generate_completions(
    model: Model,
    requests: Sequence[Request],
    decoding: Decoding,
    decoder_factory: DecoderFactory = start_decoding,
) -> Iterator[list[Completion]]:
    """Yield, for each request, one completion per prompt.

    Args:
        model: The model to run.
        requests: Batched to fit the device's memory.
        decoding: The token limit, stop string and sampling options.
        decoder_factory: Prefills each batch.
    """
    completed_count = 0

    @torch.no_grad()
    def generate_batch(encoded_requests: list[EncodedRequest]) -> list[list[Completion]]:
        nonlocal completed_count
        batch = requests[completed_count : completed_count + len(encoded_requests)]
        decoder = decoder_factory(model, batch, encoded_requests)
        margins = compute_yes_margins(model, decoder.logits).tolist()
        max_token_count = len(margins) * decoding.max_new_tokens
        seed_keys = [key for request in batch for key in request.seed_keys]
        indexed_tokens = track_subtask(
            _decode_batch(model, decoder, encoded_requests, seed_keys, decoding), max_token_count, "token"
        )
        completions = iter(collect_completions(indexed_tokens, margins, model.prompt_encoder.tokenizer))
        completed_count += len(encoded_requests)
        return [list(islice(completions, len(request.sequences))) for request in encoded_requests]

    return batching.map_generation_batches(
        model, model.encode_requests(requests), decoding.max_new_tokens, generate_batch
    )


@torch.no_grad()
def stream_tokens(model: Model, conversation: Conversation, decoding: Decoding) -> Iterator[int]:
    """Yield the tokens of the next assistant message as they are generated."""
    encoded_requests = [model.encode_conversation(conversation)]
    decoder = CachedDecoder(model, model.pack_requests(encoded_requests))
    for _, token in _decode_batch(model, decoder, encoded_requests, [conversation.seed_key], decoding):
        yield token


def _decode_batch(
    model: Model,
    decoder: IncrementalDecoder,
    encoded_requests: Sequence[EncodedRequest],
    seed_keys: Sequence[str],
    decoding: Decoding,
) -> Iterator[tuple[int, int]]:
    return decode_tokens(
        _TorchDecodeState(decoder),
        [tokens["input_ids"] for request in encoded_requests for tokens in request.sequences],
        seed_keys,
        decoding,
        model.prompt_encoder.tokenizer,
        model.generation_settings,
    )


def compute_yes_margins(model: Model, logits: Tensor) -> Tensor:
    """Return log P(yes) - log P(no), shape [row_count].

    Args:
        model: Supplies the token ids of "yes" and "no".
        logits: Logits or log-probabilities, shape [row_count, vocab_size].
    """
    yes_ids, no_ids = model.prompt_encoder.yes_no_ids
    return logits[:, yes_ids].logsumexp(-1) - logits[:, no_ids].logsumexp(-1)


def get_eos_token_ids(model: Model) -> frozenset[int]:
    """Return the tokens that end a completion of `model`."""
    return model.generation_settings.eos_token_ids


def require_finite(values: Tensor) -> None:
    """Raise `InputError` if `values`, of any shape, contains NaN or +inf. Masked logits may be -inf."""
    if values.isnan().any() or values.isposinf().any():
        raise InputError("The model's activations overflowed. Run with dtype=bfloat16 or dtype=float32.")


class _TorchDecodeState:
    """Adapts an `IncrementalDecoder` to the `DecodeState` protocol, which documents the shapes."""

    def __init__(self, decoder: IncrementalDecoder) -> None:
        self._decoder = decoder

    @property
    def logits(self) -> Tensor:
        return self._decoder.logits

    def sample_tokens(
        self, logits: Tensor, decoding: Decoding, uniform_samples: np.ndarray | None
    ) -> list[int]:
        require_finite(logits.amax(-1))
        if uniform_samples is None:
            return logits.argmax(-1).tolist()
        probabilities, tokens = (logits / decoding.temperature).softmax(-1).sort(descending=True)
        in_nucleus = probabilities.cumsum(-1) - probabilities < decoding.top_p
        cumulative = (probabilities * in_nucleus).cumsum(-1)
        thresholds = torch.from_numpy(uniform_samples)[:, None].to(logits.device) * cumulative[:, -1:]
        return tokens.gather(-1, torch.searchsorted(cumulative, thresholds))[:, 0].tolist()

    def filter_rows(self, rows: list[int]) -> None:
        self._decoder.filter_rows(torch.tensor(rows))

    def decode_step(self, tokens: list[int]) -> None:
        self._decoder.decode_step(torch.tensor(tokens))
