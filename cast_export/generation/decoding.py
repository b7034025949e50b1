"""The autoregressive decoding loop, independent of the back end."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any, Protocol

import numpy as np
from tokenizers.decoders import DecodeStream

from cast_export.dialogue import Completion, Decoding
from cast_export.generation.settings import GenerationSettings


class DecodeState(Protocol):
    """A batch in the course of decoding, with one row per completion."""

    @property
    def logits(self) -> Any:
        """The next-token logits, as a NumPy array or a torch tensor of shape [row_count, vocab_size]."""

    def sample_tokens(self, logits: Any, decoding: Decoding, uniform_samples: np.ndarray | None) -> list[int]:
        """Return each row's next token.

        Args:
            logits: `self.logits`, after the repetition penalty.
            decoding: Supplies `temperature` and `top_p`.
            uniform_samples: Values in [0, 1) for inverse-CDF sampling, shape [row_count]. None means argmax.
        """

    def filter_rows(self, rows: list[int]) -> None:
        """Keep only the rows whose indices are in `rows`."""

    def decode_step(self, tokens: list[int]) -> None:
        """Append `tokens[i]` to row i and compute the next logits."""


def decode_tokens(
    state: DecodeState,
    prompt_ids: Sequence[np.ndarray],
    seed_keys: Sequence[str],
    decoding: Decoding,
    tokenizer: Any,
    settings: GenerationSettings,
) -> Iterator[tuple[int, int]]:
    """Yield (completion index, token) pairs until every completion has ended.

    Args:
        state: The prefilled batch, with one row per prompt.
        prompt_ids: Each row's prompt, shape [token_count], to which the repetition penalty applies too.
        seed_keys: For each row, the string that seeds its sampling.
        decoding: The token limit, stop string and sampling options.
        tokenizer: Decodes tokens for comparison with `decoding.stop`.
        settings: The model's stop tokens and repetition penalty.
    """

    @cache
    def is_stop_token(token: int) -> bool:
        return token in settings.eos_token_ids or (
            decoding.stop is not None and decoding.stop in tokenizer.decode([token])
        )

    # Each prompt has its own RNG, so its sampled tokens do not depend on the batch.
    rngs = [np.random.default_rng([decoding.seed, zlib.crc32(key.encode())]) for key in seed_keys]
    completion_indices = list(range(len(seed_keys)))  # the completion that each row generates
    finished: set[int] = set()
    seen_ids = [set(ids.tolist()) for ids in prompt_ids]
    for step in range(decoding.max_new_tokens):
        uniform_samples = np.array([rngs[index].random(dtype=np.float32) for index in completion_indices])
        logits = apply_repetition_penalty(
            state.logits, [seen_ids[index] for index in completion_indices], settings.repetition_penalty
        )
        tokens = state.sample_tokens(logits, decoding, uniform_samples if decoding.temperature else None)
        for index, token in zip(completion_indices, tokens, strict=True):
            if index not in finished:
                yield index, token
                seen_ids[index].add(token)
                if is_stop_token(token):
                    finished.add(index)
        active_rows = [row for row, index in enumerate(completion_indices) if index not in finished]
        if not active_rows or step + 1 == decoding.max_new_tokens:
            break
        # Filtering copies the KV cache, so it is deferred until several rows have finished.
        if len(active_rows) <= 0.85 * len(completion_indices):
            state.filter_rows(active_rows)
            completion_indices, tokens = (
                [completion_indices[row] for row in active_rows],
                [tokens[row] for row in active_rows],
            )
        state.decode_step(tokens)


def apply_repetition_penalty(logits: Any, seen_ids: Sequence[set[int]], penalty: float) -> Any:
    """Return `logits` with each seen token's logit divided by `penalty`, or multiplied by it if negative.

    Args:
        logits: A NumPy array or a torch tensor, shape [row_count, vocab_size]. It is not changed.
        seen_ids: The tokens of each row's prompt and completion.
        penalty: 1 disables the penalty.
    """
    if penalty == 1:
        return logits
    rows = np.repeat(np.arange(len(seen_ids)), [len(ids) for ids in seen_ids])
    columns = np.concatenate([np.fromiter(ids, np.int64) for ids in seen_ids])
    has_logit = columns < logits.shape[1]  # an image token can lie outside the output vocabulary
    indices = rows[has_logit], columns[has_logit]
    scores = logits[indices]
    is_negative = scores < 0
    scores[is_negative] *= penalty
    scores[~is_negative] /= penalty
    penalized = logits * 1  # a copy, in either array library
    penalized[indices] = scores
    return penalized


def detokenize(tokens: Iterable[int], tokenizer: Any) -> Iterator[str]:
    """Yield the text of `tokens` incrementally, without special tokens or leading whitespace."""
    decode_stream, has_started = DecodeStream(skip_special_tokens=True), False
    for token in tokens:
        chunk = decode_stream.step(tokenizer.backend_tokenizer, token) or ""
        if chunk := chunk if has_started else chunk.lstrip():
            has_started = True
            yield chunk


def collect_completions(
    indexed_tokens: Iterable[tuple[int, int]], yes_margins: Sequence[float], tokenizer: Any
) -> list[Completion]:
    """Group decoded tokens into completions.

    Args:
        indexed_tokens: The output of `decode_tokens`.
        yes_margins: log P(yes) - log P(no) at the first token of each completion.
        tokenizer: Decodes the text.
    """
    token_lists: list[list[int]] = [[] for _ in yes_margins]
    for index, token in indexed_tokens:
        token_lists[index].append(token)
    texts = tokenizer.batch_decode(token_lists, skip_special_tokens=True)
    return [
        Completion(text.strip(), tuple(tokens), margin)
        for text, tokens, margin in zip(texts, token_lists, yes_margins, strict=True)
    ]
