"""Classify a caption's top-k candidate tokens: present object, absent object or repetition."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from cast_export.benchmarks import Chair
from cast_export.datasets import Sample
from cast_export.datasets.samples import LabelSpace
from cast_export.inference.generation import get_eos_token_ids
from cast_export.inference.model import Model

_NGRAM_SIZE = 3
_OPENING_TOKEN_COUNT = 3


@dataclass(frozen=True)
class ReferenceCompletion:
    """A completion of the base model, with its top-k candidate tokens at each step."""

    prompt: str
    tokens: tuple[int, ...]
    top_k_ids: Tensor  # [token_count, k]
    top_k_log_probs: Tensor  # [token_count, k]


class CandidateMasks(NamedTuple):
    """Classes of a caption's candidate tokens. Each mask is boolean, shape [token_count, k]."""

    recalled: Tensor  # names a present object where the caption first does, or one that the caption omits
    hallucinated: Tensor  # names an absent object for the first time
    repeated: Tensor  # completes an n-gram that the caption already contains


@dataclass(frozen=True)
class CaptionTarget:
    reference: ReferenceCompletion
    masks: CandidateMasks
    format_mask: Tensor  # [token_count, k]: the opening and EOS candidates, which determine style and length


class CandidateClassifier:
    """Classifies candidate tokens against the object labels of `samples`."""

    def __init__(
        self, model: Model, samples: Sequence[Sample], label_space: LabelSpace | None = None
    ) -> None:
        self._chair = Chair(samples, label_space=label_space)
        self._eos_token_ids = torch.tensor(sorted(get_eos_token_ids(model)))
        self._tokenizer = model.prompt_encoder.tokenizer
        self._get_token_text = cache(self._detokenize_token)
        self._is_object_token = cache(
            lambda token: (
                self._get_token_text(token).startswith(" ")
                and bool(self._chair.vocabulary.find_mentions(self._get_token_text(token)))
            )
        )

    def _detokenize_token(self, token: int) -> str:
        # Decoded after another token, since some tokenizers drop a leading space.
        prefix_ids = self._tokenizer.encode("a", add_special_tokens=False)
        return self._tokenizer.decode([*prefix_ids, token])[len(self._tokenizer.decode(prefix_ids)) :]

    def classify_candidates(self, sample_index: int, reference: ReferenceCompletion) -> CaptionTarget:
        """Return the loss target for `reference`, a caption of `samples[sample_index]`."""
        token_texts = [self._get_token_text(token) for token in reference.tokens]
        end_offsets = list(accumulate(map(len, token_texts)))
        caption_mentions = self._chair.find_mentions(sample_index, "".join(token_texts))
        mentioned_objects = {mention.name for mention in caption_mentions[0]}
        masks = torch.zeros(2, *reference.top_k_ids.shape, dtype=torch.bool)
        previous_objects: set[str] = set()
        for step, (token, end, candidates) in enumerate(
            zip(reference.tokens, end_offsets, reference.top_k_ids.tolist(), strict=True)
        ):
            start = end - len(token_texts[step])
            if any(
                mention.start < start < mention.end for mentions in caption_mentions for mention in mentions
            ):
                continue  # the "bear" in "teddy bear" starts no new mention
            token_mentions = [
                [mention for mention in mentions if start <= mention.start < end]
                for mentions in caption_mentions
            ]
            for rank, candidate in enumerate(candidates):
                if candidate == token:
                    candidate_mentions = token_mentions
                elif self._is_object_token(candidate):
                    candidate_mentions = list(
                        self._chair.find_mentions(sample_index, self._get_token_text(candidate))
                    )
                else:
                    continue
                present, absent = (
                    {mention.name for mention in mentions} - previous_objects
                    for mentions in candidate_mentions
                )
                retained = present & {mention.name for mention in token_mentions[0]}
                masks[:, step, rank] = torch.tensor(
                    [bool(retained or present - mentioned_objects), bool(absent)]
                )
            previous_objects.update(mention.name for mentions in token_mentions for mention in mentions)
        format_mask = torch.isin(reference.top_k_ids, self._eos_token_ids)
        format_mask[:_OPENING_TOKEN_COUNT] = True
        return CaptionTarget(
            reference,
            CandidateMasks(masks[0], masks[1], _make_repetition_mask(reference)),
            format_mask,
        )


def _make_repetition_mask(reference: ReferenceCompletion) -> Tensor:
    mask = torch.zeros(reference.top_k_ids.shape, dtype=torch.bool)
    continuations: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
    for step in range(_NGRAM_SIZE - 1, len(reference.tokens)):
        previous_tokens = continuations[reference.tokens[step + 1 - _NGRAM_SIZE : step]]
        mask[step] = torch.isin(reference.top_k_ids[step], torch.tensor(previous_tokens, dtype=torch.long))
        previous_tokens.append(reference.tokens[step])
    return mask
