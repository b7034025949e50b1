"""Contrastive decoding with a plausibility constraint, which VCD and PAI share."""

import math

from torch import Tensor

from cast_export.inference.kv_cache import IncrementalDecoder

MIN_PROBABILITY_RATIO = 0.1  # VCD's β, relative to the top token's probability
_IMPLAUSIBLE_PENALTY = 1e3  # finite, so that yes and no can still be ranked


class LogitContrast:
    """Runs two decoders in lockstep, and adds `weight * (primary - reference)` to the primary logits."""

    def __init__(self, primary: IncrementalDecoder, reference: IncrementalDecoder, weight: float) -> None:
        self._decoders, self._weight = (primary, reference), weight

    @property
    def logits(self) -> Tensor:
        """Contrasted next-token logits, shape [sequence_count, vocab_size]."""
        primary, reference = (decoder.logits for decoder in self._decoders)
        is_implausible = primary < primary.amax(-1, keepdim=True) + math.log(MIN_PROBABILITY_RATIO)
        return primary + self._weight * (primary - reference) - _IMPLAUSIBLE_PENALTY * is_implausible

    def decode_step(self, tokens: Tensor) -> None:
        """Append `tokens`, shape [sequence_count]."""
        for decoder in self._decoders:
            decoder.decode_step(tokens)

    def filter_rows(self, rows: Tensor) -> None:
        """Keep only the sequences that the 1-D tensor `rows` indexes."""
        for decoder in self._decoders:
            decoder.filter_rows(rows)
