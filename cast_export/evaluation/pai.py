"""PAI (Liu et al., 2024): amplify the last token's image attention, and contrast with a text-only prompt."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from cast_export.dialogue import Request
from cast_export.errors import InputError
from cast_export.evaluation.contrast import LogitContrast
from cast_export.evaluation.intervention import Intervention
from cast_export.inference.attention import AttentionCall, override_attention
from cast_export.inference.generation import start_decoding
from cast_export.inference.kv_cache import CachedDecoder, IncrementalDecoder
from cast_export.inference.model import Model
from cast_export.inference.packing import EncodedRequest
from cast_export.utils.cache import compute_digest

DEFAULT_ALPHA = 0.2
GUIDANCE_SCALE = 1.1  # the paper's gamma
SKIPPED_LAYER_FRACTION = 2 / 32


def create_pai_intervention(alpha: float = DEFAULT_ALPHA) -> Intervention:
    """Return PAI, which adds `alpha` times its magnitude to each image attention score."""
    return Intervention(
        decoder_factory=partial(start_pai_decoding, alpha),
        decoder_key=compute_digest(["pai", alpha, GUIDANCE_SCALE, SKIPPED_LAYER_FRACTION]),
        note=f"PAI: alpha {alpha:g}, gamma {GUIDANCE_SCALE:g}.",
    )


def start_pai_decoding(
    alpha: float, model: Model, requests: Sequence[Request], encoded_requests: Sequence[EncodedRequest]
) -> IncrementalDecoder:
    """With `alpha` bound, a `DecoderFactory`. A batch without images is decoded as usual."""
    if requests[0].image is None:
        return start_decoding(model, requests, encoded_requests)
    text_requests = [Request(None, request.prompts) for request in requests]
    return LogitContrast(
        _AmplifiedDecoder(model, encoded_requests, alpha),
        start_decoding(model, text_requests, list(model.encode_requests(text_requests))),
        GUIDANCE_SCALE - 1,
    )


class _AmplifiedDecoder:
    """Amplifies the image attention of the last prompt token and of every generated token."""

    def __init__(self, model: Model, encoded_requests: Sequence[EncodedRequest], alpha: float) -> None:
        self._model, self._alpha = model, alpha
        device, packed = model.network.device, model.pack_requests(encoded_requests)
        rows, columns = packed.get_last_indices()
        self._is_image = packed.is_image[rows].to(device)  # [sequence_count, column_count]
        with self._amplify_attention((rows, columns)):
            self._decoder = CachedDecoder(model, packed)
        # After the prefill, the KV cache has one left-padded row per sequence.
        unpacked = model.prompt_encoder.pad_sequences(
            [
                {"input_ids": row_columns, "is_image": packed.is_image[row].numpy()[row_columns]}
                for row, row_columns in zip(packed.rows, packed.columns, strict=True)
            ]
        )
        self._is_image = torch.from_numpy(unpacked["is_image"]).to(device)

    @property
    def logits(self) -> Tensor:
        return self._decoder.logits

    def decode_step(self, tokens: Tensor) -> None:
        with self._amplify_attention(None):
            self._decoder.decode_step(tokens)

    def filter_rows(self, rows: Tensor) -> None:
        self._is_image = self._is_image[rows]
        self._decoder.filter_rows(rows)

    @contextmanager
    def _amplify_attention(self, last_indices: tuple[Tensor, Tensor] | None) -> Iterator[None]:
        """Amplify one forward pass: a prefill at the rows and columns `last_indices`, or a decode step."""
        layer_count, call_count = len(self._model.projections), 0
        skipped_count = math.ceil(SKIPPED_LAYER_FRACTION * layer_count)

        def compute_output(call: AttentionCall, compute_default: Callable[[], Tensor]) -> Tensor:
            nonlocal call_count
            call_count += 1
            if call_count <= skipped_count:
                return compute_default()
            if last_indices is None:
                return self._compute_attention(call, slice(None), 0)[:, None]
            output = compute_default()
            output[last_indices] = self._compute_attention(call, *last_indices)
            return output

        with override_attention(self._model.decoder, compute_output):
            yield
        if call_count != layer_count:
            raise InputError(
                f"compare=pai needs plain softmax attention, which {self._model.family.name} has in "
                f"{call_count} of {layer_count} attention layers. Omit it."
            )

    def _compute_attention(self, call: AttentionCall, rows: Tensor | slice, columns: Tensor | int) -> Tensor:
        """Return the amplified output of one query per sequence: [sequence_count, head_count, head_dim]."""
        query, key, value = call.query[rows, :, columns], call.key[rows], call.value[rows]
        scores = (query.unflatten(1, (key.shape[1], -1)) @ key.mT).float() * call.scaling
        if call.softcap is not None:
            scores = call.softcap * (scores / call.softcap).tanh()
        is_image = self._is_image.to(scores.device)
        is_image = torch.nn.functional.pad(is_image, (0, key.shape[2] - is_image.shape[1]))
        mask = call.mask.expand(len(call.key), -1, -1, -1)[rows, 0, columns]
        scores = scores + self._alpha * scores.abs() * is_image[:, None, None] + mask[:, None, None]
        return (scores.softmax(-1).to(value.dtype) @ value).flatten(1, 2)
