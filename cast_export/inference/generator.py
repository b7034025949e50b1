"""The torch `Generator`: a loaded model, optionally steered by a plan."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from time import perf_counter

import torch

from cast_export.dialogue import Completion, Decoding, Request
from cast_export.hooks import steer
from cast_export.inference import generation
from cast_export.inference.model import Model
from cast_export.inference.packing import EncodedRequest
from cast_export.plan import Plan
from cast_export.utils.cache import compute_digest
from cast_export.utils.progress import track_progress

TIMED_TOKEN_COUNT = 32


@dataclass(frozen=True)
class TorchGenerator:
    name: str
    model: Model
    plan: Plan | None = None
    decoder_factory: generation.DecoderFactory = generation.start_decoding
    decoder_key: str = ""  # identifies the decoder factory in `key`
    gated: bool = False  # see `steer`
    decoder_encodes_images: bool = False  # the factory discards the features that it receives

    @property
    def key(self) -> str:
        settings_key = self.model.generation_settings.key
        plan_key = self.plan and [self.plan.key, self.gated and self.plan.gates_key]
        return compute_digest([self.model.key, plan_key, self.decoder_key, settings_key])

    def respond(self, requests: Sequence[Request], decoding: Decoding) -> Iterator[list[Completion]]:
        results = generation.generate_completions(self.model, requests, decoding, self.decoder_factory)
        for _ in requests:
            # The hooks are removed before each yield, because other variants share the model.
            with self.apply_steering():
                completions = next(results)
            yield completions

    def apply_steering(self) -> AbstractContextManager[None]:
        """Return a context manager within which `plan`, if any, steers the model."""
        return steer(self.model, self.plan, gated=self.gated) if self.plan else nullcontext()

    @torch.no_grad()
    def compute_perplexity(self, requests: Sequence[Request], completions: list[list[Completion]]) -> float:
        """Return the perplexity of `completions`, one list per request. They may be another model's."""
        total_loss, token_count = 0.0, 0
        with self.apply_steering():
            for request, request_completions in zip(
                track_progress(requests, "Perplexity"), completions, strict=True
            ):
                token_lists = [self._get_token_ids(completion) for completion in request_completions]
                logits = self.model.compute_completion_logits(request.image, request.prompts, token_lists)
                targets = torch.tensor(
                    [token for tokens in token_lists for token in tokens], device=logits.device
                )
                total_loss += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
                token_count += len(targets)
        return math.exp(total_loss / max(token_count, 1))

    @torch.no_grad()
    def measure_latency(self, request: Request) -> tuple[float, float]:
        """Return the seconds to the first token, image encoding included, and per later token."""
        model, image_source = self.model, request.image
        with self.apply_steering():
            start_time = perf_counter()
            (image,) = (
                [model.image_encoder.encode_uncached(image_source)]
                if image_source and not self.decoder_encodes_images
                else model.image_encoder.encode_images([image_source])
            )
            decoder = self.decoder_factory(
                model, [request], [EncodedRequest(image, [model.encode_prompt(image, request.prompts[0])])]
            )
            tokens = decoder.logits.argmax(-1).cpu()
            first_token_time = perf_counter()
            for _ in range(TIMED_TOKEN_COUNT):
                decoder.decode_step(tokens)
                tokens = decoder.logits.argmax(-1).cpu()
        return first_token_time - start_time, (perf_counter() - first_token_time) / TIMED_TOKEN_COUNT

    def _get_token_ids(self, completion: Completion) -> Sequence[int]:
        """Return `completion.tokens`, or retokenize its text if they are from another vocabulary."""
        tokenizer = self.model.prompt_encoder.tokenizer
        if (
            max(completion.tokens) < len(tokenizer)
            and tokenizer.decode(completion.tokens, skip_special_tokens=True).strip() == completion.text
        ):
            return completion.tokens
        return tokenizer.encode(completion.text, add_special_tokens=False) or [tokenizer.eos_token_id]
