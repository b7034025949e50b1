"""CAST on the fly: a per-request shift, computed in a second forward pass. It cannot be folded."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from cast_export.dialogue import Request
from cast_export.hooks import add_offsets
from cast_export.inference.activations import compute_activations
from cast_export.inference.kv_cache import CachedDecoder
from cast_export.inference.model import Model
from cast_export.inference.packing import EncodedRequest
from cast_export.plan import Plan


class OnTheFlyDecoder:
    """Decodes with `plan`, but each request's own shift replaces the component along the measured shift."""

    def __init__(
        self,
        plan: Plan,
        model: Model,
        _requests: Sequence[Request],
        encoded_requests: Sequence[EncodedRequest],
    ) -> None:
        plan.require_shape(len(model.projections), model.family.head_count, model.family.head_dim)
        query = next(iter(plan.info.caption_queries), model.family.caption_query)
        paired_requests = [
            EncodedRequest(request.image, [model.encode_prompt(request.image, query), *request.sequences])
            for request in encoded_requests
        ]
        shifts = torch.stack(
            [
                (caption.head_output - question.head_output) * request.image.template_encoding.has_image
                for request, (caption, *questions) in zip(
                    encoded_requests, compute_activations(model, paired_requests), strict=True
                )
                for question in questions
            ],
            dim=1,
        )
        measured, directions, strengths = (
            torch.from_numpy(array)[:, None] for array in (plan.measured_shifts, plan.shifts, plan.strengths)
        )
        # 1 under the paper's recipe, where each direction is the measured shift.
        projections = ((directions * measured).sum(-1) / measured.square().sum(-1)).nan_to_num(1)[..., None]
        vectors = strengths[..., None] * (directions - projections * measured + projections * shifts)
        self._model = model
        self._offsets = vectors.flatten(2)[:, :, None]  # [layer_count, sequence_count, 1, width]
        with self._apply_offsets():
            self._decoder = CachedDecoder(model, model.pack_requests(encoded_requests, share=False))

    @property
    def logits(self) -> Tensor:
        """Next-token logits, shape [sequence_count, vocab_size]."""
        return self._decoder.logits

    def decode_step(self, tokens: Tensor) -> None:
        """Append `tokens`, shape [sequence_count]."""
        with self._apply_offsets():
            self._decoder.decode_step(tokens)

    def filter_rows(self, rows: Tensor) -> None:
        """Keep only the sequences that the 1-D tensor `rows` indexes."""
        self._offsets = self._offsets[:, rows]
        self._decoder.filter_rows(rows)

    def _apply_offsets(self) -> AbstractContextManager[None]:
        return add_offsets(self._model.projections, self._offsets)
