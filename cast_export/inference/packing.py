"""Pack several sequences into one row, so that their common prefix is computed once.

A row is a shared prefix followed by one segment per sequence. Every token keeps its unpacked position id,
and attends only to the prefix and its own segment.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cast_export.generation.prompts import PromptEncoder, Tokens, compute_common_prefix_length
from cast_export.inference.features import POSITION_OFFSET, EncodedImageFeatures

_SEGMENT_IDS, _TOKEN_INDICES = "segment_ids", "token_indices"
_SHARED_SEGMENT = 0


@dataclass(frozen=True)
class EncodedRequest:
    """One image's features, with the token sequences to run on it."""

    image: EncodedImageFeatures
    sequences: Sequence[Tokens]


@dataclass(frozen=True)
class PackedBatch:
    inputs: Tokens  # the network's keyword arguments, left-padded
    features: Tensor | None  # [level_count, image token count of all rows, hidden_size]
    is_image: Tensor  # [row_count, column_count]
    segment_ids: Tensor  # [row_count, column_count]: _SHARED_SEGMENT, or the sequence's 1-based number
    unpacked_index: Tensor  # [row_count, column_count]: the token's column if its sequence were not packed
    rows: list[int]  # the row of each sequence
    columns: list[NDArray[np.intp]]  # the columns of each sequence's tokens, in order

    @property
    def has_shared_prefix(self) -> bool:
        return len(self.rows) > len(self.segment_ids)

    def get_last_indices(self, token_counts: Sequence[int] | None = None) -> tuple[Tensor, Tensor]:
        """Return the rows and columns of sequence i's last `token_counts[i]` tokens, by default one."""
        token_counts = token_counts or [1] * len(self.rows)
        last_columns = [
            columns[len(columns) - count :] for columns, count in zip(self.columns, token_counts, strict=True)
        ]
        return torch.from_numpy(np.repeat(self.rows, token_counts)), torch.from_numpy(
            np.concatenate(last_columns)
        )

    def make_packed_mask(self, mask: Tensor) -> Tensor:
        """Convert the family's attention mask into the mask of the packed rows.

        Gathering it at `unpacked_index` preserves sliding windows and bidirectional image attention.

        Args:
            mask: Boolean, shape [row_count, 1, column_count, column_count]. The result has that shape too.
        """
        segment_ids, unpacked_index = self.segment_ids.to(mask.device), self.unpacked_index.to(mask.device)
        row = torch.arange(len(segment_ids), device=mask.device)[:, None, None]
        gathered_mask = mask.expand(len(segment_ids), -1, -1, -1)[
            row, 0, unpacked_index[:, :, None], unpacked_index[:, None, :]
        ]
        segment_mask = (segment_ids[:, None, :] == _SHARED_SEGMENT) | (
            segment_ids[:, None, :] == segment_ids[:, :, None]
        )
        return (gathered_mask & segment_mask)[:, None]


def pack_requests(
    requests: Sequence[EncodedRequest], prompt_encoder: PromptEncoder, image_token_id: int, *, share: bool
) -> PackedBatch:
    """Pack `requests` into one left-padded batch.

    Args:
        requests: Image features and token sequences.
        prompt_encoder: Pads the rows.
        image_token_id: The token whose embeddings the image features replace.
        share: Whether the sequences of a request may share a row and their prefix.
    """
    groups = [
        (request, group) for request in requests for group in _group_sequences(request, image_token_id, share)
    ]
    packed_rows = [_join_sequences(group) for _, group in groups]
    batch = prompt_encoder.pad_sequences(packed_rows)
    segment_ids, token_indices = batch.pop(_SEGMENT_IDS), batch.pop(_TOKEN_INDICES)
    is_token = batch["attention_mask"].astype(bool)
    padding_lengths = (~is_token).sum(axis=1, keepdims=True)
    positions = np.moveaxis(batch.pop(POSITION_OFFSET), -1, 0) + token_indices
    batch["position_ids"] = positions[0] if len(positions) == 1 else positions
    rows, columns = [], []
    for row, (_, group) in enumerate(groups):
        for segment_id in range(1, len(group) + 1):
            rows.append(row)
            columns.append(
                np.flatnonzero(is_token[row] & np.isin(segment_ids[row], (_SHARED_SEGMENT, segment_id)))
            )
    features = [request.image.features for request, _ in groups if request.image.features is not None]
    # A completion may contain the image token too; only the first occurrences take image features.
    is_image = (batch["input_ids"] == image_token_id) & is_token
    image_token_counts = [
        0 if request.image.features is None else request.image.features.shape[1] for request, _ in groups
    ]
    is_image &= is_image.cumsum(axis=1) <= np.array(image_token_counts)[:, None]
    return PackedBatch(
        inputs=batch,
        features=torch.cat(features, dim=1) if features else None,
        is_image=torch.from_numpy(is_image),
        segment_ids=torch.from_numpy(segment_ids),
        unpacked_index=torch.from_numpy(np.where(is_token, token_indices + padding_lengths, 0)),
        rows=rows,
        columns=columns,
    )


def append_completion(tokens: Tokens, completion: Sequence[int]) -> Tokens:
    """Return `tokens` followed by `completion`, for teacher forcing. Other arrays repeat their last entry."""
    length = len(tokens["input_ids"])
    source_indices = np.minimum(np.arange(length + len(completion)), length - 1)
    extended = {name: column[source_indices] for name, column in tokens.items()}
    extended["input_ids"][length:] = completion
    return extended


def _compute_prefix_length(group: Sequence[Tokens]) -> int:
    ids = [tokens["input_ids"].tolist() for tokens in group]
    return min(compute_common_prefix_length(ids), min(map(len, ids)) - 1)


def _group_sequences(request: EncodedRequest, image_token_id: int, share: bool) -> list[Sequence[Tokens]]:
    """Return one group if the common prefix contains the whole image, else one group per sequence."""
    if share:
        prefix_ids = request.sequences[0]["input_ids"][: _compute_prefix_length(request.sequences)]
        features = request.image.features
        if features is None or np.count_nonzero(prefix_ids == image_token_id) >= features.shape[1]:
            return [request.sequences]
    return [[tokens] for tokens in request.sequences]


def _join_sequences(group: Sequence[Tokens]) -> Tokens:
    prefix_length = _compute_prefix_length(group)
    parts: list[Tokens] = []
    for segment_id, tokens in enumerate(group, start=1):
        token_indices = np.arange(len(tokens["input_ids"]))
        arrays = tokens | {
            _TOKEN_INDICES: token_indices,
            _SEGMENT_IDS: np.where(token_indices < prefix_length, _SHARED_SEGMENT, segment_id),
        }
        parts.append({name: column[prefix_length if parts else 0 :] for name, column in arrays.items()})
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
