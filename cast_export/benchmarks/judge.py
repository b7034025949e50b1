"""Benchmarks that a judge model scores, through an OpenAI-compatible endpoint."""

import logging
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import numpy as np
from numpy.typing import NDArray

from cast_export.benchmarks.base import (
    Answer,
    AnswersByVariant,
    Benchmark,
    Item,
    MetricEstimate,
    estimate_count,
    estimate_length,
)
from cast_export.benchmarks.comparison import format_count
from cast_export.benchmarks.statistics import ClusterBootstrap
from cast_export.datasets.readers import read_text
from cast_export.dialogue import Decoding
from cast_export.errors import InputError
from cast_export.generation.reasoning import strip_reasoning
from cast_export.utils.cache import Cache
from cast_export.utils.progress import track_progress

if TYPE_CHECKING:
    from openai import OpenAI
    from openai.types.chat import ChatCompletion

logger = logging.getLogger(__name__)

API_KEY_VARIABLE = "CAST_JUDGE_API_KEY"
_WORKER_COUNT = 4
_UNSUPPORTED_MESSAGE = re.compile(
    r"unsupported|not support|unrecognized|unknown|unexpected|not (permitted|allowed)", re.IGNORECASE
)
_PLACEHOLDER = re.compile(r"\{(\w+)\}")


class JudgedBenchmark(Benchmark):
    """`prompt_fields` has, for each item, the values of the placeholders in `judge_prompt`."""

    decoding = Decoding(max_new_tokens=256)
    supported_options = frozenset({"judge"})
    is_long_form = True
    answers_include_questions = True
    missing_verdict_note = "Not judged yet: run `cast-export score --judge-url URL --judge-model NAME`."
    judge_prompt: str

    def __init__(self, items: Sequence[Item], prompt_fields: Sequence[Mapping[str, str]]) -> None:
        super().__init__(items)
        self.prompt_fields = prompt_fields

    def validate_prompt_fields(self) -> None:
        """Raise `InputError` if an item lacks the ground truth that the judge needs."""

    def estimate_common_metrics(
        self, answers: Sequence[Answer], is_parsed: NDArray[np.bool_], bootstrap: ClusterBootstrap
    ) -> Iterator[MetricEstimate]:
        """Yield the length, and the count of verdicts outside the mask `is_parsed`, shape [item_count]."""
        yield estimate_length(answers, bootstrap)
        if any(answer.verdict is not None for answer in answers):
            yield estimate_count("unreadable", "Unreadable verdicts", ~is_parsed, bootstrap)


@dataclass(frozen=True)
class Judge:
    """A judge model. Its API key comes from the environment variable `CAST_JUDGE_API_KEY`.

    Args:
        url: The base URL of an OpenAI-compatible endpoint, such as http://localhost:8080/v1.
        model: The model's name at that endpoint.
        prompt: A file with a prompt template that replaces the benchmark's.
        max_tokens: The maximum token count of a verdict.
    """

    url: str
    model: str
    prompt: str | Path | None = None
    max_tokens: int | None = None

    def load_template(self, benchmark: JudgedBenchmark) -> str:
        """Return the prompt template for `benchmark`, after validating it, `url` and the prompt fields."""
        if not re.match(r"https?://[^/\s]", self.url):
            raise InputError(
                "The judge's address is not an HTTP URL. Write it like url=http://localhost:8080/v1."
            )
        benchmark.validate_prompt_fields()
        template = benchmark.judge_prompt if self.prompt is None else read_text(Path(self.prompt))
        allowed_names = {"answer", *benchmark.prompt_fields[0]}
        used_names = set(_PLACEHOLDER.findall(template))
        if "answer" not in used_names or used_names - allowed_names:
            placeholders = ", ".join(f"{{{name}}}" for name in sorted(allowed_names))
            raise InputError(
                f"{self.prompt} must contain {{answer}}, and may contain only these placeholders: "
                f"{placeholders}."
            )
        return template

    def judge_answers(self, benchmark: JudgedBenchmark, answers: Sequence[Answer]) -> list[Answer]:
        """Return copies of `answers` with verdicts. Each non-empty verdict is cached."""
        from concurrent.futures import ThreadPoolExecutor

        template = self.load_template(benchmark)
        prompts = [
            _fill_template(template, {**fields, "answer": answer.text})
            for fields, answer in zip(benchmark.prompt_fields, answers, strict=True)
        ]
        cache = Cache("verdicts", [self.url, self.model, self.max_tokens])
        verdicts = {prompt: cache.get(prompt) or "" for prompt in prompts}
        if uncached := [prompt for prompt, verdict in verdicts.items() if not strip_reasoning(verdict)]:
            parameters = {"temperature": 0} | ({"max_tokens": self.max_tokens} if self.max_tokens else {})

            def fetch_verdict(prompt: str) -> str:
                verdict = self._request_verdict(client, prompt, parameters)
                return cache.put(prompt, verdict) if strip_reasoning(verdict) else verdict

            def fetch_verdicts() -> Iterator[str]:
                yield fetch_verdict(uncached[0])  # alone, so that a rejected parameter is sent only once
                yield from pool.map(fetch_verdict, uncached[1:])

            with self._create_client() as client, ThreadPoolExecutor(_WORKER_COUNT) as pool:
                responses = track_progress(fetch_verdicts(), "Judging", len(uncached), "answer")
                verdicts |= zip(uncached, responses, strict=True)
        if empty_count := sum(not strip_reasoning(verdicts[prompt]) for prompt in prompts):
            remedy = f"Raise its max_tokens from {self.max_tokens}, and run" if self.max_tokens else "Run"
            logger.warning(
                f"The judge returned no verdict for {format_count(empty_count, 'answer')}. "
                f"{remedy} again to retry them."
            )
        return [
            replace(answer, verdict=verdicts[prompt]) for answer, prompt in zip(answers, prompts, strict=True)
        ]

    def _get_api_key(self) -> str:
        """Return the key for `url`. `OPENAI_API_KEY` is used for api.openai.com only."""
        is_openai = urlsplit(self.url).hostname == "api.openai.com"
        default_key = os.environ.get("OPENAI_API_KEY", "") if is_openai else ""
        return os.environ.get(API_KEY_VARIABLE, default_key).strip()

    def _create_client(self) -> OpenAI:
        from openai import OpenAI

        return OpenAI(base_url=self.url, api_key=self._get_api_key() or "none")

    def _request_verdict(self, client: OpenAI, prompt: str, parameters: dict[str, Any]) -> str:
        import openai

        try:
            completion = self._create_completion(client, prompt, parameters)
        except (openai.OpenAIError, ValueError) as error:
            # Not chained: the server's error message may contain the API key.
            raise InputError(
                f"The judge request failed: {self._redact_api_key(str(error))[:300]} Check url=URL, the "
                f"model name {self.model!r} and {API_KEY_VARIABLE}, then run again; completed answers and "
                "verdicts are cached."
            ) from None
        if not getattr(completion, "choices", None):
            raise InputError("The judge's response is not a chat completion. Check url=URL: most end in /v1.")
        content = getattr(completion.choices[0].message, "content", None) or ""
        if isinstance(content, list):  # typed chunks, of which "thinking" ones have no `text`
            content = "".join(chunk.get("text", "") for chunk in content)
        return self._redact_api_key(content)

    def _create_completion(self, client: OpenAI, prompt: str, parameters: dict[str, Any]) -> ChatCompletion:
        """Send `prompt`. Any of `parameters` that the endpoint rejects is renamed or removed in place."""
        import openai

        while True:
            sent_parameters = parameters.copy()
            try:
                return client.chat.completions.create(
                    model=self.model, messages=[{"role": "user", "content": prompt}], **sent_parameters
                )
            except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
                name = _find_rejected_parameter(str(error), error.param, sent_parameters)
                if name is None:
                    raise
                parameters.pop(name, None)
                if name == "max_tokens":
                    parameters["max_completion_tokens"] = sent_parameters[name]
                else:
                    logger.warning(f"The judge {self.model} rejects `{name}`, so it runs with its default.")

    def _redact_api_key(self, text: str) -> str:
        key = self._get_api_key()
        return text.replace(key, "[key]") if len(key) >= 8 else text  # local servers take dummies like "x"


def validate_judge(judge: Judge | None, benchmark: Benchmark) -> None:
    """Raise `InputError` if `judge` cannot score `benchmark`. It sends no request."""
    if judge and isinstance(benchmark, JudgedBenchmark):
        judge.load_template(benchmark)


def apply_judge(
    judge: Judge | None, benchmark: Benchmark, answers: AnswersByVariant
) -> tuple[AnswersByVariant, list[str]]:
    """Return `answers` with the verdicts of `judge`, and a note that names it. None judges nothing."""
    if not (judge and isinstance(benchmark, JudgedBenchmark)):
        return answers, []
    note = f"Judge: {judge.model}, with {Path(judge.prompt or 'the built-in prompt').name}."
    return {variant: judge.judge_answers(benchmark, answers[variant]) for variant in answers}, [note]


def parse_rating(verdict: str, name: str, max_rating: int) -> float | None:
    """Return N from the last `name: N` in `verdict`, or None unless N is on a scale up to `max_rating`."""
    number = r"(\d+(?:\.\d+)?)(?!\.?\d|\s*(?:-|to)\s*\d)"  # "0-6" repeats the scale, and is not a rating
    pattern = rf"\b{name}(?: score| rating)?(?: is| of)?[\s*_:=]+{number}(?:\s*/\s*(\d+))?"
    matches = re.findall(pattern, verdict, re.IGNORECASE)
    if not matches:
        return None
    rating, scale = matches[-1]
    return float(rating) if float(rating) <= max_rating and scale in ("", str(max_rating)) else None


def _find_rejected_parameter(message: str, error_parameter: str | None, names: Collection[str]) -> str | None:
    """Return the one of `names` that an error's `param` field, or else its `message`, rejects."""
    name = error_parameter if error_parameter in names else next((n for n in names if n in message), None)
    # The token limit is dropped only if it is unsupported, not if its value is out of range.
    return None if name == "max_completion_tokens" and not _UNSUPPORTED_MESSAGE.search(message) else name


def _fill_template(template: str, fields: Mapping[str, str]) -> str:
    """Substitute `fields` in one pass, so that braces in an answer stay text."""
    return _PLACEHOLDER.sub(lambda match: fields[match[1]], template)
