"""Batched decoding. The KV cache stays on the attention device, updated in place if attention is fused."""

from collections.abc import Sequence

import numpy as np
import onnxruntime as ort

from cast_export.dialogue import Decoding
from cast_export.errors import InputError
from cast_export.onnx.engine import Engine, PrefillResult

_CAPACITY_INCREMENT = 256  # tokens by which the cache grows


class DecodeBatch:
    """A `DecodeState` for `prefills`. Next-token `logits` are [row_count, vocab_size]."""

    def __init__(self, engine: Engine, prefills: Sequence[PrefillResult]) -> None:
        self._engine = engine
        self.logits = np.concatenate([prefill.logits for prefill in prefills])
        self._positions = np.concatenate([prefill.next_positions for prefill in prefills])
        max_length = max(prefill.mask.shape[1] for prefill in prefills)
        # Shorter prompts are right-padded. The mask excludes the padding before their completions.
        self._mask = _pad_and_concatenate([prefill.mask for prefill in prefills], axis=1, length=max_length)
        self._host_cache = list(zip(*(prefill.cache for prefill in prefills), strict=True))
        # Allocated at the first decode step, which a one-token completion never reaches.
        self._cache: Sequence[ort.OrtValue] = []

    def sample_tokens(
        self, logits: np.ndarray, decoding: Decoding, uniform_samples: np.ndarray | None
    ) -> list[int]:
        """Return each row's next token: greedy, or sampled by `uniform_samples`, shape [row_count]."""
        if np.isnan(logits).any():
            raise InputError("The model's activations overflowed. Export it with precision='fp32'.")
        if uniform_samples is None:
            return logits.argmax(axis=1).tolist()
        return [
            _sample_token(row_logits, decoding, uniform_sample)
            for row_logits, uniform_sample in zip(logits, uniform_samples, strict=True)
        ]

    def filter_rows(self, rows: list[int]) -> None:
        """Keep only the rows with the indices `rows`."""
        self._copy_cache_to_host()
        self._host_cache = [
            (_pad_and_concatenate(arrays, 2, self._mask.shape[1])[rows],) for arrays in self._host_cache
        ]
        self._mask, self._positions = self._mask[rows], self._positions[rows]

    def decode_step(self, tokens: Sequence[int] | np.ndarray) -> None:
        """Feed `tokens`, shape [row_count], and update `logits`."""
        engine = self._engine
        if self._cache and engine.writes_in_place and self._mask.shape[1] == self._capacity:
            self._copy_cache_to_host()
        if not self._cache:
            self._copy_cache_to_device()
        if self._positions.max() >= engine.context_length:
            raise InputError(
                f"A prompt and its completion reached the model's limit of {engine.context_length} tokens. "
                "Lower max_new_tokens=N, or lower the resolution with processor_args=SETTINGS."
            )
        self._mask = np.append(self._mask, np.ones_like(self._mask[:, :1]), axis=1)
        feed = engine.make_step_inputs(np.asarray(tokens, np.int64), self._positions)
        for name, array in (feed | {"attention_mask": self._mask}).items():
            self._binding.bind_cpu_input(name, array)
        self._positions = self._positions + 1
        engine.decoder.run_with_iobinding(self._binding)
        self.logits = self._logits_buffer[:, 0]
        if not engine.writes_in_place:
            self._bind_cache(self._binding.get_outputs()[1:])

    def _copy_cache_to_host(self) -> None:
        if self._cache:
            self._host_cache = [(value.numpy()[:, :, : self._mask.shape[1]],) for value in self._cache]
            self._cache = []

    def _copy_cache_to_device(self) -> None:
        self._capacity = self._mask.shape[1] + _CAPACITY_INCREMENT * self._engine.writes_in_place
        self._logits_buffer = np.empty((len(self._mask), 1, self.logits.shape[1]), np.float32)
        caches = (_pad_and_concatenate(arrays, 2, self._capacity) for arrays in self._host_cache)
        placements = zip(caches, self._engine.cache_devices, strict=True)
        self._bind_cache([ort.OrtValue.ortvalue_from_numpy(array, *device) for array, device in placements])
        self._host_cache = []

    def _bind_cache(self, cache: Sequence[ort.OrtValue]) -> None:
        engine = self._engine
        self._cache, self._binding = cache, engine.decoder.io_binding()
        self._binding.bind_ortvalue_output("logits", ort.OrtValue.ortvalue_from_numpy(self._logits_buffer))
        for past, present, device, value in zip(
            engine.past_names, engine.present_names, engine.cache_devices, cache, strict=True
        ):
            self._binding.bind_ortvalue_input(past, value)
            if engine.writes_in_place:
                self._binding.bind_ortvalue_output(present, value)
            else:
                self._binding.bind_output(present, *device)


def _pad_and_concatenate(arrays: Sequence[np.ndarray], axis: int, length: int) -> np.ndarray:
    """Concatenate `arrays` on axis 0, each right-padded with zeros to `length` on `axis`."""
    shape = [sum(map(len, arrays)), *arrays[0].shape[1:]]
    shape[axis] = length
    result, row = np.zeros(shape, arrays[0].dtype), 0
    for array in arrays:
        result[row : row + len(array)][tuple(map(slice, array.shape))] = array
        row += len(array)
    return result


def _sample_token(logits: np.ndarray, decoding: Decoding, uniform_sample: float) -> int:
    """Sample from the nucleus of `logits`, shape [vocab_size], by inverse CDF at `uniform_sample`."""
    token_ids = np.argsort(-logits)
    probabilities = np.exp((logits[token_ids].astype(np.float64) - logits.max()) / decoding.temperature)
    cumulative = probabilities.cumsum()
    nucleus = cumulative[: np.searchsorted(cumulative, decoding.top_p * cumulative[-1]) + 1]
    return int(token_ids[np.searchsorted(nucleus, uniform_sample * nucleus[-1])])
