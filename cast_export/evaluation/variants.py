"""The model variants of a comparison: checkpoints, ONNX exports, plans and unfoldable methods."""

import gc
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from time import perf_counter
from typing import Any

from cast_export.architectures import identify_family
from cast_export.architectures.config import require_unbaked
from cast_export.architectures.source import ModelSource, resolve_model_source
from cast_export.dialogue import Completion, Decoding, Request
from cast_export.errors import InputError
from cast_export.evaluation.intervention import Intervention
from cast_export.evaluation.methods import Method
from cast_export.evaluation.on_the_fly import OnTheFlyDecoder
from cast_export.evaluation.pai import create_pai_intervention
from cast_export.evaluation.random_control import create_random_intervention
from cast_export.evaluation.runner import Completions, ModelVariant
from cast_export.evaluation.vcd import ContrastiveDecoder
from cast_export.evaluation.vti import create_vti_intervention, require_vti_support
from cast_export.inference.generator import TIMED_TOKEN_COUNT, TorchGenerator
from cast_export.inference.model import Model, load_model
from cast_export.options import RuntimeOptions, SourceOptions
from cast_export.plan import Plan, resolve_plan
from cast_export.record import PLAN_FILE, Record, is_onnx_directory, require_onnx_for_precision
from cast_export.utils.cache import compute_digest, compute_file_digest

logger = logging.getLogger(__name__)

type _Variant = _CheckpointVariant | _OnnxVariant


def create_variants(
    models: Sequence[str | Path],
    plans: Sequence[Plan | str | Path],
    methods: Sequence[Method],
    source_options: SourceOptions,
    runtime_options: RuntimeOptions,
) -> list[ModelVariant]:
    """Return the first model, that model with each plan and method, the other models, then random controls.

    Args:
        models: Hub ids, checkpoint directories or ONNX directories.
        plans: Plans to apply to the first model through hooks.
        methods: Baselines and controls to apply to the first model. "truncated" is only validated.
        source_options: How to read the models. Its `revision` applies to the first only.
        runtime_options: How to run them. The plans' processor arguments are its defaults.
    """
    if not models:
        raise InputError("`models` is empty. Give at least one model to evaluate.")
    baseline = resolve_model_source(models[0], source_options)
    other_sources = [
        resolve_model_source(model, replace(source_options, revision=None)) for model in models[1:]
    ]
    input_plans = [resolve_plan(plan) for plan in plans]
    directories = [source.directory for source in (baseline, *other_sources)]
    require_onnx_for_precision(runtime_options.precision, directories)
    baked_plans = {path: Plan.load(path / PLAN_FILE) for path in directories if _has_plan(path)}
    all_plans = [*input_plans, *baked_plans.values()]
    model_cache = ModelCache(runtime_options, _merge_plan_args(all_plans, runtime_options.processor_args))
    if plans and is_onnx_directory(baseline.directory):
        raise InputError(
            f"plans=FILE steers the first model through hooks, and {baseline.name} is an ONNX export. "
            "Fold the plan into it, or give a checkpoint as the first model."
        )
    _validate_methods(methods, baseline, bool(plans) or not baked_plans.keys().isdisjoint(directories[1:]))
    if plans or any(method.name in ("on-the-fly", "random") for method in methods):
        require_unbaked(baseline)

    variants = [_create_variant(baseline, model_cache, baked_plans)]
    for plan, argument in zip(input_plans, plans, strict=True):
        name = "with a plan" if isinstance(argument, Plan) else Path(argument).stem
        variants.append(_CheckpointVariant(name, baseline, model_cache, plan, Intervention(plan)))
    variants += [
        _CheckpointVariant(
            method.label, baseline, model_cache, None, _select_intervention(method, baseline, all_plans)
        )
        for method in methods
        if not method.is_control
    ]
    variants += [_create_variant(source, model_cache, baked_plans) for source in other_sources]
    variants = _make_names_unique(variants)
    for method in methods:
        if method.name == "random":
            variants += _create_random_variants(method, variants)
    return list(_make_names_unique(variants))


def _validate_methods(methods: Sequence[Method], baseline: ModelSource, has_steered_variant: bool) -> None:
    for method in methods:
        if method.name != "truncated" and is_onnx_directory(baseline.directory):
            raise InputError(
                f"compare={method.name} changes how the first model decodes, and {baseline.name} is an ONNX "
                "export. Give a checkpoint as the first model."
            )
        if method.is_control and not has_steered_variant:
            raise InputError(
                f"compare={method.name} is a control for a plan, and there is none. "
                "Give plans=FILE, or a baked model after its base model."
            )


def _make_names_unique(variants: Sequence[_Variant]) -> list[_Variant]:
    names = [variant.name for variant in variants]
    return [
        replace(variant, name=f"{variant.name} ({index + 1})") if variant.name in names[:index] else variant
        for index, variant in enumerate(variants)
    ]


def _has_plan(directory: Path) -> bool:
    is_unsteered_export = is_onnx_directory(directory) and not Record.load(directory).is_steered
    return (directory / PLAN_FILE).is_file() and not is_unsteered_export


def _merge_plan_args(plans: Sequence[Plan], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the processor arguments of `plans` that are not in `overrides`.

    A base model and its steered copy must preprocess images alike, or the comparison measures the processor.
    """
    plan_args: dict[str, Any] = {}
    for plan in plans:
        for name, value in plan.processor_args.items():
            if name not in overrides and plan_args.setdefault(name, value) != value:
                raise InputError(
                    f"The plans were calibrated with different {name}: {plan_args[name]} and {value}. "
                    "Choose one with processor_args=KEY=VALUE."
                )
    for name, value in plan_args.items():
        logger.info(
            f"Every model runs with {name}={value}, as calibrated. processor_args=KEY=VALUE overrides that."
        )
    return plan_args


class ModelCache:
    """Holds one loaded model at a time, so that any number of large models can be compared."""

    def __init__(self, options: RuntimeOptions, plan_args: Mapping[str, Any]) -> None:
        self.options, self.plan_args = options, plan_args
        self._source: ModelSource | None = None
        self._model: Any = None

    def load_model(self, source: ModelSource) -> Any:
        """Return the `Model` or `OnnxModel` of `source`. Any other loaded model is freed first."""
        if source != self._source:
            self._source = self._model = None
            gc.collect()
            self._source, self._model = source, self._load_uncached(source)
        return self._model

    def _load_uncached(self, source: ModelSource) -> Any:
        options = self.options
        if not is_onnx_directory(source.directory):
            return load_model(source, options, plan_args=self.plan_args)
        from cast_export.onnx.runtime import OnnxModel

        model = OnnxModel(
            source.directory,
            precision=options.precision,
            provider=options.device,
            processor_args=options.processor_args,
            adapter=source.adapter,
            plan_args=self.plan_args,
        )
        logger.info(f"{source.name} runs on {model.provider}, at precision={model.precision}.")
        return model


def _create_variant(
    source: ModelSource, model_cache: ModelCache, baked_plans: Mapping[Path, Plan]
) -> _Variant:
    variant_class = _OnnxVariant if is_onnx_directory(source.directory) else _CheckpointVariant
    return variant_class(
        source.name.rpartition("/")[2], source, model_cache, baked_plans.get(source.directory)
    )


def _select_intervention(
    method: Method, source: ModelSource, plans: Sequence[Plan]
) -> Intervention | Callable[[Model], Intervention]:
    if method.name == "vcd":
        return Intervention(decoder_factory=ContrastiveDecoder, decoder_key=method.name)
    if method.name == "pai":
        return create_pai_intervention(*method.strengths)
    if method.name == "vti":
        require_vti_support(method, identify_family(source))
        return partial(create_vti_intervention, method)
    if not plans:
        raise InputError("compare=on-the-fly takes its heads from a plan. Give plans=FILE or a baked model.")
    plan = plans[0]
    decoder_key = compute_digest([method.name, plan.key, plan.metadata])
    return Intervention(decoder_factory=partial(OnTheFlyDecoder, plan), decoder_key=decoder_key)


def _create_random_variants(method: Method, variants: Sequence[_Variant]) -> list[_Variant]:
    """Return `variants[0]` under the random control of each distinct plan of the other variants."""
    baseline, *candidates = variants
    controls: dict[str, _Variant] = {}
    for variant in candidates:
        if variant.plan and variant.plan.key not in controls:
            controls[variant.plan.key] = _CheckpointVariant(
                f"{method.label} ({variant.name})",
                baseline.source,
                baseline.model_cache,
                intervention=partial(
                    create_random_intervention, variant.plan, variant.name, method.benchmark
                ),
            )
    return list(controls.values())


@dataclass(frozen=True)
class _CheckpointVariant:
    name: str
    source: ModelSource
    model_cache: ModelCache
    plan: Plan | None = None  # see `ModelVariant`; only `intervention` is applied
    intervention: Intervention | Callable[[Model], Intervention] = Intervention()  # noqa: RUF009 (frozen)

    @property
    def note(self) -> str | None:
        return self._resolved_intervention.note

    @cached_property
    def key(self) -> str:
        return self._load_generator().key

    def respond(self, requests: Sequence[Request], decoding: Decoding) -> Iterator[list[Completion]]:
        return self._load_generator().respond(requests, decoding)

    def compute_perplexity(self, requests: Sequence[Request], completions: Completions) -> float | None:
        return self._load_generator().compute_perplexity(requests, completions)

    def measure_latency(self, request: Request) -> tuple[float, float]:
        return self._load_generator().measure_latency(request)

    @cached_property
    def _resolved_intervention(self) -> Intervention:
        if isinstance(self.intervention, Intervention):
            return self.intervention
        return self.intervention(self.model_cache.load_model(self.source))

    def _load_generator(self) -> TorchGenerator:
        intervention = self._resolved_intervention
        return TorchGenerator(
            self.name,
            self.model_cache.load_model(self.source),
            intervention.plan,
            intervention.decoder_factory,
            intervention.decoder_key,
            decoder_encodes_images=intervention.decoder_encodes_images,
        )


@dataclass(frozen=True)
class _OnnxVariant:
    name: str
    source: ModelSource
    model_cache: ModelCache
    plan: Plan | None = None
    note: str | None = None

    @cached_property
    def key(self) -> str:
        files = sorted(path for path in self.source.directory.rglob("*") if path.is_file())
        digests = [
            (name, compute_file_digest(path))
            for path in files
            if not (name := path.relative_to(self.source.directory).as_posix()).startswith(".")
        ]
        model = self.model_cache.load_model(self.source)
        processor_args = {**self.model_cache.plan_args, **self.model_cache.options.processor_args}
        return compute_digest(
            [
                digests,
                processor_args,
                model.provider,
                model.precision,
                model.prompt_encoder.template,
                model.generation_settings.key,
            ]
        )

    def respond(self, requests: Sequence[Request], decoding: Decoding) -> Iterator[list[Completion]]:
        return self.model_cache.load_model(self.source).respond(requests, decoding)

    def compute_perplexity(self, requests: Sequence[Request], completions: Completions) -> float | None:
        logger.warning("Perplexity needs a checkpoint as the first model, so it is skipped.")
        return None

    def measure_latency(self, request: Request) -> tuple[float, float]:
        model = self.model_cache.load_model(self.source)
        eos_token_ids, model.eos_token_ids = model.eos_token_ids, set()
        start_time = perf_counter()
        tokens = model.stream_tokens(request.image, request.prompts[0], Decoding(1 + TIMED_TOKEN_COUNT))
        first_time, *_, last_time = [perf_counter() for _ in tokens]
        model.eos_token_ids = eos_token_ids
        return first_time - start_time, (last_time - first_time) / TIMED_TOKEN_COUNT
