"""Encode many prompts for one image with a single processor call."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import numpy as np
from jinja2 import TemplateError
from numpy.typing import NDArray

from cast_export.dialogue import ImageSource, Message
from cast_export.errors import InputError
from cast_export.generation.image_errors import open_images
from cast_export.generation.reasoning import require_closed_reasoning

if TYPE_CHECKING:
    from PIL.Image import Image

type Tokens = dict[str, NDArray[Any]]
"""`input_ids` and the processor's other per-token arrays, each of shape [token_count, ...]."""

# The placeholders differ at both ends, so their encodings differ exactly over the prompt's span.
_PLACEHOLDER, _OTHER_PLACEHOLDER = "Zq jx kv Zq", "Wy bf Wy"
# Padding is masked, so any id serves. A tokenizer's own pad token can be outside the embedding.
_PADDING_ID = 0


@dataclass(frozen=True)
class PromptTemplateEncoding:
    """The processor's output for one prompt: a placeholder with at most one image, or a conversation."""

    tokens: Tokens
    image_inputs: dict[str, NDArray[Any]]  # pixel values, grid sizes and other per-image arrays
    has_image: bool

    @classmethod
    def from_output(cls, output: Mapping[str, Any], has_image: bool) -> PromptTemplateEncoding:
        """Split the processor's `output`, a batch of one, into per-token and per-image arrays."""
        arrays = {name: np.asarray(value) for name, value in output.items()}
        shape = arrays.pop("attention_mask").shape
        tokens = {name: arrays.pop(name)[0] for name in _list_token_columns(arrays, shape)}
        return cls(tokens, arrays, has_image)


class PromptEncoder:
    """Encodes prompts as the model's processor does.

    Args:
        processor: A transformers processor.
        template: A string with a `{prompt}` field, for a processor that has no chat template.
    """

    def __init__(self, processor: Any, template: str | None = None) -> None:
        if template is None and not getattr(processor, "chat_template", None):
            raise InputError(
                "The model has no chat template. Add chat_template.jinja to its directory, "
                "or pass adapter=FILE with a prompt template."
            )
        self.processor = processor
        self.tokenizer = processor.tokenizer
        self.template = template
        self._image_token = str(getattr(processor, "image_token", "<image>"))
        self._special_tokens = {
            token.content: token_id
            for token_id, token in self.tokenizer.added_tokens_decoder.items()
            if token.special
        }
        self._control_pattern = re.compile(
            "|".join(map(re.escape, [self._image_token, *self._special_tokens]))
        )
        self._token_cache: dict[tuple[str, bool], list[int]] = {}

    def process_prompt(self, image: Image | None, prompt: str) -> dict[str, NDArray[Any]]:
        """Return the processor's output for `image` and `prompt`, as a batch of one."""
        return self.process_batch([] if image is None else [image], [prompt])

    def process_batch(self, images: Sequence[Image], prompts: Sequence[str]) -> dict[str, NDArray[Any]]:
        """Return the processor's left-padded batch. `images` has one image per prompt, or is empty."""
        texts = [self._render_prompt(prompt, bool(images)) for prompt in prompts]
        options: dict[str, Any] = {"return_tensors": "np"}
        if (bos_token := self.tokenizer.bos_token) and texts[0].startswith(bos_token):
            options["add_special_tokens"] = False
        if len(texts) > 1:
            options |= {"padding": True, "padding_side": "left"}
        output = (
            self.processor(text=texts, images=[[image] for image in images], **options)
            if images
            else self.tokenizer(texts, **options)
        )
        batch = {name: np.asarray(value) for name, value in output.items() if name != "labels"}
        is_padding = batch["attention_mask"] == 0
        for name in _list_token_columns(batch, is_padding.shape):
            batch[name][is_padding] = _PADDING_ID
        return batch

    def encode_template(self, image: ImageSource | None) -> PromptTemplateEncoding:
        """Return `encode_placeholder(image)`, unless the prompt would end inside a reasoning block."""
        require_closed_reasoning(self._render_prompt(_PLACEHOLDER, bool(image)).rpartition(_PLACEHOLDER)[2])
        return self.encode_placeholder(image)

    def encode_placeholder(self, image: ImageSource | None) -> PromptTemplateEncoding:
        """Run the processor on `image` and a placeholder prompt."""
        with open_images(self.processor, [image] if image else []) as images:
            output = self.process_batch(images, [_PLACEHOLDER])
        return PromptTemplateEncoding.from_output(output, image is not None)

    def has_control_token(self, text: str) -> bool:
        return self._control_pattern.search(text) is not None

    def render_messages(self, messages: Sequence[Message], *, add_generation_prompt: bool = True) -> str:
        """Return the chat template's text for `messages`."""
        try:
            return self.processor.apply_chat_template(
                list(map(dict, messages)), add_generation_prompt=add_generation_prompt
            )
        except (TemplateError, TypeError) as error:
            roles = ", ".join(message["role"] for message in messages)
            raise InputError(
                f"The model's chat template rejects messages with the roles {roles}: {error}. "
                "Change the messages, or correct chat_template.jinja."
            ) from error

    def find_end_of_turn_ids(self) -> set[int]:
        """Return the tokenizer's EOS token, and the special token that ends the template's assistant turn."""
        token_ids = {self.tokenizer.eos_token_id}
        if self.template is None:
            messages = [
                {"role": role, "content": [{"type": "text", "text": text}]}
                for role, text in (("user", _OTHER_PLACEHOLDER), ("assistant", _PLACEHOLDER))
            ]
            with suppress(InputError):  # a template need not support history
                rendered = self.render_messages(messages, add_generation_prompt=False)
                if match := self._control_pattern.match(rendered.partition(_PLACEHOLDER)[2].lstrip()):
                    token_ids.add(self._special_tokens.get(match[0]))
        return token_ids - {None}

    def encode_prompt(self, encoding: PromptTemplateEncoding, prompt: str) -> Tokens:
        """Substitute `prompt` for the placeholder in `encoding`. Its control tokens are encoded as text."""
        placeholder_ids = self._tokenize_prompt(_PLACEHOLDER, encoding.has_image)
        prefix_length, suffix_length = _compute_affix_lengths(
            placeholder_ids, self._tokenize_prompt(_OTHER_PLACEHOLDER, encoding.has_image)
        )
        span_ids = placeholder_ids[prefix_length : len(placeholder_ids) - suffix_length]
        matches = _find_subsequence(encoding.tokens["input_ids"], span_ids)
        if len(matches) != 1:
            raise InputError(
                "The model's prompt template does not contain the prompt exactly once. Correct the template."
            )
        offset = matches[0] - prefix_length
        if self.has_control_token(prompt):
            prompt_ids = self._encode_plain_text(prompt)
        else:
            # The tokenizer can merge the prompt with adjacent characters of the template.
            rendered_ids = self._tokenize_prompt(prompt, encoding.has_image)
            prefix_length, suffix_length = map(
                min,
                (prefix_length, suffix_length),
                _compute_affix_lengths(placeholder_ids, rendered_ids),
                strict=True,
            )
            prompt_ids = rendered_ids[prefix_length : len(rendered_ids) - suffix_length]
        span = range(offset + prefix_length, offset + len(placeholder_ids) - suffix_length)
        return _replace_span(encoding.tokens, span, prompt_ids, matches[0])

    def replace_placeholder(self, tokens: Tokens, placeholder: str, text: str) -> Tokens:
        """Return `tokens` with `text`, encoded as plain text, for each occurrence of `placeholder`."""
        placeholder_ids = self.tokenizer.encode(placeholder, add_special_tokens=False)
        for start in reversed(_find_subsequence(tokens["input_ids"], placeholder_ids)):
            span = range(start, start + len(placeholder_ids))
            tokens = _replace_span(tokens, span, self._encode_plain_text(text), start)
        return tokens

    def pad_sequences(self, sequences: Sequence[Mapping[str, NDArray[Any]]]) -> Tokens:
        """Left-pad `sequences` into a batch, and add an `attention_mask`.

        Args:
            sequences: Per-token arrays by name, each of shape [token_count, ...].

        Returns:
            Arrays of shape [sequence_count, max_token_count, ...].
        """
        max_length = max(len(sequence["input_ids"]) for sequence in sequences)
        batch = {
            name: np.zeros((len(sequences), max_length, *column.shape[1:]), dtype=column.dtype)
            for sequence in sequences
            for name, column in sequence.items()
        }
        batch["input_ids"][:] = _PADDING_ID
        batch["attention_mask"] = np.zeros_like(batch["input_ids"])
        for row, sequence in enumerate(sequences):
            start = max_length - len(sequence["input_ids"])
            batch["attention_mask"][row, start:] = 1
            for name, column in sequence.items():
                batch[name][row, start:] = column
        return batch

    @cached_property
    def yes_no_ids(self) -> tuple[list[int], list[int]]:
        """The first token ids of the spellings of "yes", and those of "no"."""

        def find_first_tokens(word: str) -> list[int]:
            variants = (word, word.lower(), f" {word}", f" {word.lower()}")
            encoded = (self.tokenizer.encode(text, add_special_tokens=False) for text in variants)
            return sorted({next(i for i in ids if self.tokenizer.decode([i]).strip()) for ids in encoded})

        return find_first_tokens("Yes"), find_first_tokens("No")

    def _render_prompt(self, prompt: str, has_image: bool) -> str:
        if self.template is not None:
            template = self.template if has_image else self.template.replace(self._image_token, "")
            return template.replace("{prompt}", prompt)
        content = [{"type": "image"}] * has_image + [{"type": "text", "text": prompt}]
        return self.render_messages([{"role": "user", "content": content}])

    def _tokenize_prompt(self, prompt: str, has_image: bool) -> list[int]:
        if (prompt, has_image) not in self._token_cache:
            text = self._render_prompt(prompt, has_image)
            self._token_cache[prompt, has_image] = self.tokenizer.encode(text, add_special_tokens=False)
        return self._token_cache[prompt, has_image]

    def _encode_plain_text(self, prompt: str) -> list[int]:
        ids = self.tokenizer.encode(prompt, add_special_tokens=False, split_special_tokens=True)
        if self.tokenizer.added_tokens_encoder.get(self._image_token) in ids:
            raise InputError(
                f"This tokenizer cannot encode {self._image_token} as text. Remove it from {prompt!r}."
            )
        return ids


def _list_token_columns(arrays: Mapping[str, NDArray[Any]], shape: tuple[int, ...]) -> list[str]:
    """Return the names of the per-token `arrays`. `shape` is that of the attention mask."""
    return [name for name, value in arrays.items() if name.endswith("_ids") and value.shape == shape]


def _compute_affix_lengths(first: list[int], second: list[int]) -> tuple[int, int]:
    """Return the lengths of the common prefix and, after it, the common suffix."""
    prefix_length = compute_common_prefix_length([first, second])
    return prefix_length, compute_common_prefix_length(
        [first[prefix_length:][::-1], second[prefix_length:][::-1]]
    )


def compute_common_prefix_length(sequences: Sequence[Sequence[int]]) -> int:
    """Return the number of leading tokens that all `sequences` have in common."""
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, zip(*sequences, strict=False)))


def _find_subsequence(ids: NDArray[Any], subsequence: list[int]) -> list[int]:
    """Return the index of each occurrence of `subsequence` in `ids`, shape [token_count]."""
    windows = np.lib.stride_tricks.sliding_window_view(ids, len(subsequence))
    return np.flatnonzero((windows == subsequence).all(axis=1)).tolist()


def _replace_span(tokens: Tokens, span: range, ids: list[int], text_index: int) -> Tokens:
    """Return `tokens` with `ids` in place of `span`. Other arrays repeat their entry at `text_index`."""
    indices = np.r_[: span.start, np.full(len(ids), text_index), span.stop : len(tokens["input_ids"])]
    replaced = {name: column[indices] for name, column in tokens.items()}
    replaced["input_ids"][span.start : span.start + len(ids)] = ids
    return replaced
