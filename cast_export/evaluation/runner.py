"""Generate completions for a benchmark's requests, through the completion cache."""

from collections.abc import Sequence
from dataclasses import asdict, astuple
from importlib.metadata import version
from math import isfinite
from statistics import median
from typing import NamedTuple, Protocol

from cast_export.benchmarks.base import Benchmark
from cast_export.benchmarks.comparison import Metric
from cast_export.dialogue import Completion, Decoding, Generator, Request
from cast_export.plan import Plan
from cast_export.utils import distributed
from cast_export.utils.cache import Cache
from cast_export.utils.progress import track_progress

type Completions = list[list[Completion]]  # by request, then by prompt
_TIMING_ROUND_COUNT = 3
_LATENCY_LABELS = {"first_token_ms": "First token, ms", "token_ms": "Each later token, ms"}


class CacheableGenerator(Generator, Protocol):
    """A model, optionally with a plan or a decoding method."""

    @property
    def name(self) -> str: ...

    @property
    def key(self) -> str:
        """A digest of everything that its completions depend on, other than the request and decoding."""


class ModelVariant(CacheableGenerator, Protocol):
    """One column of a comparison."""

    @property
    def plan(self) -> Plan | None:
        """The user's plan that steers it, through hooks or baked in."""

    @property
    def note(self) -> str | None:
        """The settings to report under the table."""

    def compute_perplexity(self, requests: Sequence[Request], completions: Completions) -> float | None:
        """Return the perplexity of `completions`, or None if this variant cannot compute it."""

    def measure_latency(self, request: Request) -> tuple[float, float]:
        """Return the seconds to the first token, and per later token."""


class RunResult(NamedTuple):
    completions: dict[str, Completions]  # by variant name
    metrics: dict[str, Metric]  # those that need a model, which `score` cannot compute


def run_variants(
    variants: Sequence[ModelVariant], benchmark: Benchmark, *, perplexity: bool, latency: bool
) -> RunResult:
    """Generate each variant's completions of `benchmark`.

    Args:
        variants: The variants, with distinct names.
        benchmark: Supplies the requests and the decoding settings.
        perplexity: Compute the perplexity of each variant's completions under `variants[0]`.
        latency: Measure each variant's latency.
    """
    requests = benchmark.make_requests()
    completions, latencies = {}, {}
    for variant in variants:
        completions[variant.name] = generate_cached(variant, requests, benchmark.decoding)
        if latency and distributed.is_main_process():
            latencies[variant.name] = _measure_median_latency(variant, requests)
    metrics = {}
    if perplexity and distributed.is_main_process():
        values = {
            name: _compute_cached_perplexity(variants[0], requests, completions[name]) for name in completions
        }
        if any(values.values()):
            metrics["perplexity"] = Metric(
                label="Perplexity under the first", better=None, decimals=2, values=values, differences={}
            )
    if latencies:
        for index, (key, label) in enumerate(_LATENCY_LABELS.items()):
            values = {name: 1000 * seconds[index] for name, seconds in latencies.items()}
            metrics[key] = Metric(label=label, better="lower", decimals=1, values=values, differences={})
    return RunResult(completions, metrics)


def generate_cached(
    generator: CacheableGenerator, requests: Sequence[Request], decoding: Decoding
) -> Completions:
    """Return the completions of `requests`. Each request's are cached at once, so an interrupted run resumes.

    Args:
        generator: Generates the completions that are not in the cache.
        requests: The requests, sharded across the distributed processes.
        decoding: The decoding settings.
    """
    settings = asdict(decoding) if decoding.temperature else [decoding.max_new_tokens, decoding.stop]
    cache = open_result_cache(generator, settings)
    local_requests = distributed.shard_items(requests)
    entries = [cache.get(make_request_key(request)) for request in local_requests]
    if miss_indices := [index for index, entry in enumerate(entries) if entry is None]:
        generated = generator.respond([local_requests[index] for index in miss_indices], decoding)
        progress = track_progress(generated, generator.name, len(miss_indices))
        for index, completions in zip(miss_indices, progress, strict=True):
            entries[index] = cache.put(
                make_request_key(local_requests[index]), list(map(astuple, completions))
            )
    return [
        [Completion(text, tuple(tokens), yes_margin) for text, tokens, yes_margin in entry]
        for entry in distributed.gather_shards(entries)
    ]


def _measure_median_latency(variant: ModelVariant, requests: Sequence[Request]) -> list[float]:
    """Return the medians of `variant.measure_latency` on one prompt, with an image if any request has one."""
    request = next((request for request in requests if request.image), requests[0])
    rounds = [
        variant.measure_latency(Request(request.image, request.prompts[:1]))
        for _ in range(_TIMING_ROUND_COUNT)
    ]
    return [median(seconds) for seconds in zip(*rounds, strict=True)]


def _compute_cached_perplexity(
    variant: ModelVariant, requests: Sequence[Request], completions: Completions
) -> float | None:
    cache = open_result_cache(variant, "perplexity")
    texts = [[(completion.text, completion.tokens) for completion in group] for group in completions]
    key = [list(map(make_request_key, requests)), texts]
    value = cache.get(key) or cache.put(key, variant.compute_perplexity(requests, completions))
    return value if value is not None and isfinite(value) else None


def open_result_cache(generator: CacheableGenerator, settings: object) -> Cache:
    """Return the cache of the results that depend on `generator` and `settings`."""
    return Cache("answers", [generator.key, settings, version("cast-export"), version("transformers")])


def make_request_key(request: Request) -> object:
    return [request.image and request.image.key, request.prompts]
