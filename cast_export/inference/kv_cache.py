"""KV-cached decoding of a batch whose sequences end at different steps."""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer

from cast_export.architectures.transformers_compat import DynamicSlidingWindowLayer
from cast_export.inference.attention import ForwardContext
from cast_export.inference.model import Model
from cast_export.inference.packing import PackedBatch

_SPARE_CAPACITY = 32


class IncrementalDecoder(Protocol):
    @property
    def logits(self) -> Tensor:
        """The next-token logits, shape [row_count, vocab_size]."""

    def decode_step(self, tokens: Tensor) -> None:
        """Append `tokens`, shape [row_count], and update `logits`."""

    def filter_rows(self, rows: Tensor) -> None:
        """Keep only the rows whose indices are in `rows`, shape [kept_row_count]."""


class _PreallocatedLayer(DynamicLayer):
    """Writes new tokens into preallocated capacity. `DynamicLayer` copies the whole cache at every step."""

    buffers: list[Tensor]

    def update(self, keys: Tensor, values: Tensor, *_args: Any, **_kwargs: Any) -> tuple[Tensor, Tensor]:
        """Append `keys` and `values`, shape [row_count, kv_head_count, new_token_count, head_dim]."""
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
            self.set_buffers([keys, values], keys.shape[2])
            return keys, values
        start = self.keys.shape[2]
        end = start + keys.shape[2]
        if end > self.buffers[0].shape[2]:
            self.buffers = [
                torch.nn.functional.pad(buffer, (0, 0, 0, end - start + _SPARE_CAPACITY))
                for buffer in self.buffers
            ]
        for buffer, states in zip(self.buffers, (keys, values), strict=True):
            buffer[:, :, start:end] = states
        self.set_buffers(self.buffers, end)
        # The unused capacity is returned too, and masked in attention: a matrix product would copy a slice.
        return self.buffers[0], self.buffers[1]

    def reorder_cache(self, rows: Tensor) -> None:
        """Keep only the rows whose indices are in `rows`, shape [kept_row_count]."""
        self.set_buffers([buffer[rows.to(buffer.device)] for buffer in self.buffers], self.keys.shape[2])

    def unpack_rows(self, rows: Tensor, columns: Tensor) -> None:
        """Give each packed sequence its own row.

        Args:
            rows: Each sequence's packed row, shape [sequence_count].
            columns: Its tokens' packed columns, left-padded, shape [sequence_count, max_token_count].
        """
        indices = rows[:, None].to(self.keys.device), columns.to(self.keys.device)
        self.set_buffers(
            [buffer.transpose(1, 2)[indices].transpose(1, 2).contiguous() for buffer in self.buffers],
            columns.shape[1],
        )

    def set_buffers(self, buffers: list[Tensor], length: int) -> None:
        """Use the first `length` tokens of `buffers`, each [row_count, kv_head_count, capacity, head_dim]."""
        self.buffers = buffers
        self.keys: Tensor = buffers[0][:, :, :length]
        self.values: Tensor = buffers[1][:, :, :length]


class CachedDecoder:
    """An `IncrementalDecoder` that prefills the packed prompts, then decodes one sequence per row."""

    def __init__(self, model: Model, packed: PackedBatch) -> None:
        self._model = model
        self._cache = DynamicCache(config=model.network.config)
        # The mask applies any sliding window, so the cache need not.
        self._cache.layers = [
            _PreallocatedLayer() if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) else layer
            for layer in self._cache.layers
        ]
        rows, last_columns = packed.get_last_indices()
        self.logits = model.compute_logits(packed, (rows, last_columns), cache=self._cache)
        positions = torch.from_numpy(packed.inputs["position_ids"])[..., rows, last_columns]
        self._positions = positions[..., None].to(model.network.device)
        mask = packed.inputs["attention_mask"]
        if packed.has_shared_prefix:
            unpacked = model.prompt_encoder.pad_sequences(
                [{"input_ids": columns, "columns": columns} for columns in packed.columns]
            )
            mask = unpacked["attention_mask"]
            for layer in self._cache.layers:
                layer.unpack_rows(rows, torch.from_numpy(unpacked["columns"]))
        self._mask = torch.from_numpy(np.asarray(mask)).to(model.network.device)

    def decode_step(self, tokens: Tensor) -> None:
        self._positions = self._positions + 1
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        inputs = {
            "input_ids": tokens[:, None].to(self._mask.device),
            "attention_mask": self._mask,
            "position_ids": self._positions,
        }
        self.logits = self._model.forward(inputs, self._cache, ForwardContext())[:, -1].float()

    def filter_rows(self, rows: Tensor) -> None:
        self._cache.reorder_cache(rows)
        self._mask, self._positions = self._mask[rows], self._positions[..., rows, :]
