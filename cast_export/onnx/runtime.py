"""Generate from an ONNX export with ONNX Runtime. This module never imports torch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from cast_export.architectures.source import ModelSource
from cast_export.datasets.chat_messages import make_user_message, read_conversation
from cast_export.dialogue import Completion, Conversation, Decoding, ImageSource, Request
from cast_export.errors import InputError
from cast_export.generation.chat import encode_conversation
from cast_export.generation.decoding import collect_completions, decode_tokens, detokenize
from cast_export.generation.processor_args import require_effective_args
from cast_export.generation.processors import load_processor
from cast_export.generation.prompts import PromptEncoder, PromptTemplateEncoding
from cast_export.generation.settings import GenerationSettings, read_generation_settings
from cast_export.onnx.batch import DecodeBatch
from cast_export.onnx.engine import Arrays, Engine, PrefillResult
from cast_export.onnx.prompt_template import resolve_prompt_template
from cast_export.onnx.selection import select_graphs_and_provider

_MAX_BATCH_SIZE = 32
_MAX_BATCH_CACHE_BYTES = 1 << 30

type Messages = Sequence[Mapping[str, Any]] | Conversation


@dataclass(frozen=True)
class _PrefilledPrompt:
    input_ids: np.ndarray  # [token_count]
    seed_key: str
    state: PrefillResult


class OnnxModel:
    """An ONNX export, loaded for generation.

    Args:
        directory: The output directory of `export_onnx`.
        precision: One of the export's precisions. The default is the first that suits the provider.
        provider: `cpu`, `cuda`, `cuda:N` or an ONNX Runtime provider's name. The default is CUDA if it
            starts, else the CPU. For int8 and int4, it is the CPU.
        threads: The intra-op thread count. The default is OMP_NUM_THREADS, else every core.
        processor_args: Overrides of the processor's settings and of the chat template's variables.
        adapter: An adapter file whose `prompt_template` replaces the one stored in the export.
        plan_args: Processor arguments stored in another model's plan. `processor_args` overrides them.
    """

    def __init__(
        self,
        directory: str | Path,
        *,
        precision: str | None = None,
        provider: str | None = None,
        threads: int | None = None,
        processor_args: Mapping[str, Any] | None = None,
        adapter: str | Path | None = None,
        plan_args: Mapping[str, Any] | None = None,
    ) -> None:
        directory = Path(directory)
        graph_set, selected_provider = select_graphs_and_provider(directory, precision, provider)
        processor = load_processor(
            ModelSource(directory.name, directory), {**(plan_args or {}), **(processor_args or {})}
        )
        require_effective_args(processor, processor_args or {})
        self.prompt_encoder = PromptEncoder(processor, resolve_prompt_template(directory, adapter))
        self._engine = Engine(directory, selected_provider, threads, graph_set)
        self.precision = graph_set.precision
        self.provider: str = self._engine.decoder.get_providers()[0]
        settings = read_generation_settings(directory, self.prompt_encoder)
        self.eos_token_ids = set(settings.eos_token_ids)
        self.repetition_penalty = settings.repetition_penalty

    @property
    def generation_settings(self) -> GenerationSettings:
        return GenerationSettings(frozenset(self.eos_token_ids), self.repetition_penalty)

    def chat(self, messages: Messages, decoding: Decoding | None = None) -> str:
        """Return the next assistant message.

        Args:
            messages: A conversation in transformers' chat format. An image is a path, bytes or a PIL image.
            decoding: The token limit and sampling options. The default is `Decoding()`.
        """
        return "".join(self.stream_chat(messages, decoding)).strip()

    def stream_chat(self, messages: Messages, decoding: Decoding | None = None) -> Iterator[str]:
        """Yield the next assistant message as text chunks. The arguments are those of `chat`."""
        return detokenize(self.stream_chat_tokens(messages, decoding), self.prompt_encoder.tokenizer)

    def stream_chat_tokens(self, messages: Messages, decoding: Decoding | None = None) -> Iterator[int]:
        """Yield the next assistant message as token ids. The arguments are those of `chat`."""
        conversation = messages if isinstance(messages, Conversation) else read_conversation(messages)
        encoding = encode_conversation(self.prompt_encoder, conversation)
        prompts = list(
            self._prefill_prompts(encoding, [encoding.tokens["input_ids"]], [conversation.seed_key])
        )
        batch = DecodeBatch(self._engine, [prompts[0].state])
        for _, token in self._decode_batch(batch, prompts, decoding or Decoding()):
            yield token

    def respond(self, requests: Sequence[Request], decoding: Decoding) -> Iterator[list[Completion]]:
        """Yield, for each of `requests` in order, one completion per prompt. Each image is encoded once."""
        completions = (
            completion
            for batch in self._prefill_batches(requests, decoding)
            for completion in self._complete_batch(batch, decoding)
        )
        for request in requests:
            yield list(islice(completions, len(request.prompts)))

    def stream(self, image: ImageSource | None, prompt: str, decoding: Decoding) -> Iterator[str]:
        """Yield the completion of `prompt` as text chunks. `image` is None for a text-only prompt."""
        return detokenize(self.stream_tokens(image, prompt, decoding), self.prompt_encoder.tokenizer)

    def stream_tokens(self, image: ImageSource | None, prompt: str, decoding: Decoding) -> Iterator[int]:
        """Yield the completion of `prompt` as token ids."""
        return self.stream_chat_tokens([make_user_message(prompt, [image] if image else [])], decoding)

    @property
    def engine(self) -> Engine:
        return self._engine

    def compute_logits(
        self, inputs: Mapping[str, np.ndarray], continuation: np.ndarray, image_outputs: Arrays | None = None
    ) -> np.ndarray:
        """Return teacher-forced logits, shape [batch_size, 1 + step_count, vocab_size].

        Args:
            inputs: The processor's left-padded batch.
            continuation: The tokens to feed after it, shape [batch_size, step_count].
            image_outputs: The result of `engine.encode_images(inputs)`, or other features in that form.
        """
        engine = self._engine
        ids, mask = (np.asarray(inputs[name], np.int64) for name in ("input_ids", "attention_mask"))
        feed = engine.make_prompt_inputs(ids, mask, image_outputs or engine.encode_images(inputs))
        batch = DecodeBatch(engine, [engine.prefill(feed, mask)])
        step_logits = [batch.logits]
        for tokens in np.asarray(continuation).T:
            batch.decode_step(tokens)
            step_logits.append(batch.logits.copy())
        return np.stack(step_logits, axis=1)

    def _prefill_request(self, request: Request) -> Iterator[_PrefilledPrompt]:
        encoding = self.prompt_encoder.encode_template(request.image)
        prompts = [self.prompt_encoder.encode_prompt(encoding, text)["input_ids"] for text in request.prompts]
        return self._prefill_prompts(encoding, prompts, request.seed_keys)

    def _prefill_prompts(
        self, encoding: PromptTemplateEncoding, prompts: Sequence[np.ndarray], seed_keys: Sequence[str]
    ) -> Iterator[_PrefilledPrompt]:
        """Prefill `prompts`, each of shape [token_count], with the images of `encoding`."""
        max_length, limit = max(map(len, prompts), default=0), self._engine.context_length
        if max_length > limit:
            raise InputError(
                f"A prompt has {max_length} tokens with its image, and the model's limit is {limit}. "
                "Shorten it, or lower the resolution with processor_args=SETTINGS."
            )
        states = self._engine.prefill_prompts(
            [prompt.tolist() for prompt in prompts], self._engine.encode_images(encoding.image_inputs)
        )
        return map(_PrefilledPrompt, prompts, seed_keys, states, strict=True)

    def _prefill_batches(
        self, requests: Sequence[Request], decoding: Decoding
    ) -> Iterator[list[_PrefilledPrompt]]:
        """Yield prefilled prompts in batches, bounded by `_MAX_BATCH_SIZE` and `_MAX_BATCH_CACHE_BYTES`."""
        batch: list[_PrefilledPrompt] = []
        for request in requests:
            for prompt in self._prefill_request(request):
                batch.append(prompt)
                token_count = max(len(row.input_ids) for row in batch) + decoding.max_new_tokens
                token_bytes = sum(array[:, :, :1].nbytes for array in prompt.state.cache)
                if len(batch) >= min(_MAX_BATCH_SIZE, _MAX_BATCH_CACHE_BYTES // (token_count * token_bytes)):
                    yield batch
                    batch = []
        if batch:
            yield batch

    def _decode_batch(
        self, batch: DecodeBatch, prompts: Sequence[_PrefilledPrompt], decoding: Decoding
    ) -> Iterator[tuple[int, int]]:
        return decode_tokens(
            batch,
            [prompt.input_ids for prompt in prompts],
            [prompt.seed_key for prompt in prompts],
            decoding,
            self.prompt_encoder.tokenizer,
            self.generation_settings,
        )

    def _complete_batch(self, prompts: Sequence[_PrefilledPrompt], decoding: Decoding) -> list[Completion]:
        batch = DecodeBatch(self._engine, [prompt.state for prompt in prompts])
        yes_logits, no_logits = (
            np.logaddexp.reduce(batch.logits[:, ids], axis=1) for ids in self.prompt_encoder.yes_no_ids
        )
        return collect_completions(
            self._decode_batch(batch, prompts, decoding),
            (yes_logits - no_logits).tolist(),
            self.prompt_encoder.tokenizer,
        )
