"""The template context that the model card and the HTML report have in common."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cast_export.benchmarks import Comparison
from cast_export.benchmarks.comparison import format_count, parse_comparisons
from cast_export.calibration.verdict import Verdict, compute_verdict
from cast_export.plan import Plan
from cast_export.record import Record
from cast_export.schemas import (
    Approximation,
    BaseModelInfo,
    ExportSummary,
    FoldSummary,
    ValidationResult,
    VerificationSummary,
)

type LabeledValues = list[tuple[str, str]]

_TOPICS = {
    "pope": "Yes/no questions about objects",
    "chair": "Objects named in captions",
    "controls": "Color, counting, reading and text-only questions",
}
_HEADLINES = (
    ("pope", "accuracy", "yes/no accuracy"),
    ("chair", "chair_s", "captions with a wrong object"),
    ("chair", "recall", "objects recalled in captions"),
    ("controls", "accuracy", "accuracy on other skills"),
)
_RUNTIME_LABELS = {
    "keeps": "Keeps the steering",
    "limited": "Keeps the steering, with limits",
    "drops": "Loads, and loses the steering",
    "fails": "Does not load",
    "unchecked": "Not checked",
}


@dataclass(frozen=True)
class Headline:
    topic: str
    base: float
    steered: float
    verdict: str  # "better", "worse" or "no clear change"


@dataclass(frozen=True)
class ReportContext:
    """The values that the templates render. No text is escaped yet."""

    record: Record
    plan: Plan

    @cached_property
    def base(self) -> BaseModelInfo:
        return BaseModelInfo.from_dict(self.record.base, "The record's base model")

    @cached_property
    def _fold(self) -> FoldSummary:
        details = self.record.details if self.record.kind != "onnx" else {}
        return FoldSummary.from_dict(details, "The record's details object")

    @cached_property
    def _export(self) -> ExportSummary | None:
        if self.record.kind != "onnx" or not self.record.details:
            return None
        return ExportSummary.from_dict(self.record.details, "The record's details object")

    @cached_property
    def _verification(self) -> VerificationSummary | None:
        if self.record.verification is None:
            return None
        return VerificationSummary.from_dict(self.record.verification, "The record's verification")

    @cached_property
    def _validation(self) -> ValidationResult:
        return self.plan.info.validation or ValidationResult()

    @cached_property
    def comparisons(self) -> dict[str, Comparison]:
        return parse_comparisons(self._validation.to_dict())

    @cached_property
    def verdict(self) -> Verdict:
        return compute_verdict(self.plan)

    @property
    def onnx_precisions(self) -> tuple[str, ...]:
        return self._export.all_precisions if self._export else ()

    @property
    def license_fields(self) -> dict[str, Any]:
        return (self._export or self._fold).license or {}

    @property
    def title(self) -> str:
        if not self.record.is_steered:
            return f"{self.base.name.rpartition('/')[2]} (ONNX)"
        suffix = {"onnx": " (ONNX)", "lora": " (LoRA)"}.get(self.record.kind, "")
        return f"{self.base.name.rpartition('/')[2]} with CAST steering{suffix}"

    @property
    def introduction(self) -> str:
        if not self.record.is_steered:
            return f"This is {self.base.name} as ONNX graphs."
        model_format = "ONNX graphs" if self.record.kind == "onnx" else "a plain checkpoint"
        if self.record.kind == "lora":
            method = "This rank-one LoRA approximates that shift"
        elif self._fold.is_exact:
            method = f"The shift is folded exactly into biases, so the model runs as {model_format}"
        else:
            method = (
                "A rank-one edit of existing weights approximates the shift, so the model keeps its shape"
            )
        steered_count, head_count = self.plan.steered_head_count, self.plan.strengths.size
        quantifier = "each" if steered_count == head_count else steered_count
        return (
            f"This is {self.base.name} with a constant shift added to {quantifier} of its {head_count} "
            f"attention heads. {method}. It needs no hooks."
        )

    def get_topic(self, benchmark_name: str) -> str:
        return _TOPICS.get(benchmark_name, benchmark_name)

    @property
    def measurement_text(self) -> str:
        builtin_count = self._validation.builtin_image_count
        images = format_count(self._validation.image_count - builtin_count, "image")
        padding = f", and on {format_count(builtin_count, 'built-in mosaic')}" if builtin_count else ""
        text = (
            f"Measured against the base model on {images} kept out of fitting "
            f"({self._validation.dataset_name}){padding}. Other data may give other figures. "
            "Intervals are paired, and resampled by image."
        )
        if self._validation.gates_key and self._fold.is_exact:
            text += " The figures are of the weight route's approximation of this steering."
        elif not (self._validation.gates_key or self._fold.is_exact):
            text += " The figures are of the constant steering that this model approximates."
        if reduced_precisions := [name for name in self.onnx_precisions if name != "fp32"]:
            text += f" The figures are from before the rounding to {', '.join(reduced_precisions)}."
        return text

    @property
    def headlines(self) -> list[Headline]:
        headlines = []
        for name, key, topic in _HEADLINES:
            if (comparison := self.comparisons.get(name)) and (metric := comparison.metrics.get(key)):
                base_name, steered_name = comparison.arms[0], comparison.arms[-1]
                base, steered = metric.values[base_name], metric.values[steered_name]
                if base is not None and steered is not None:
                    verdict = metric.get_verdict(steered_name) or "no clear change"
                    headlines.append(Headline(topic, base, steered, verdict))
        return headlines

    @property
    def divergence_text(self) -> str | None:
        if not (result := self._validation.divergence):
            return None
        return (
            f"On unrelated prompts, the KL divergence from the base model is {result.kl_divergence:.3g} "
            f"a token. The limit is {result.limit:.3g}."
        )

    @property
    def warnings(self) -> list[str]:
        warnings = [self._fold.fallback_reason, self._fold.warning]
        if self._approximation and self._approximation.exceeds_limit:
            warnings.append(
                f"This model is a poor approximation of its plan. {self._approximation.describe()} "
                "Use an exact route, or measure this model with `cast-export eval`."
            )
        return list(filter(None, warnings))

    @property
    def _approximation(self) -> Approximation | None:
        return self._verification.approximation if self._verification else None

    @property
    def is_verified(self) -> bool:
        return self._verification is not None and self._verification.passed

    @property
    def verification_text(self) -> str:
        if self._verification is None:
            return "This directory was not verified when it was written. Run cast-export verify on it."
        outcome = "Passed" if self.is_verified else "FAILED"
        text = f"{outcome}. The saved model was reloaded, and compared with the base model"
        if not self.record.is_steered:
            return f"{text} in transformers."
        if self._approximation:
            return f"{text} under gated hooks. {self._approximation.describe()}"
        return f"{text} under steering hooks."

    @property
    def verification_rows(self) -> LabeledValues:
        if (summary := self._verification) is None:
            return []
        return [row for result in (summary, *summary.other_precisions) for row in self._list_checks(result)]

    def _list_checks(self, summary: VerificationSummary) -> LabeledValues:
        is_steered = self.record.is_steered
        rows = (
            ("Runtime", summary.runtime, ""),
            ("Precision", summary.dtype, ""),
            ("Largest logit error", summary.max_error, ".2g"),
            ("Tolerance", summary.tolerance, ".2g"),
            ("The same error without steering", summary.unsteered_error if is_steered else None, ".2g"),
            (
                f"KL divergence from {'hook steering' if is_steered else 'transformers'}",
                summary.kl_divergence,
                ".2g",
            ),
            (
                "KL divergence from the unsteered model",
                summary.unsteered_kl_divergence if is_steered else None,
                ".2g",
            ),
            ("Top tokens that agree", summary.top_token_agreement, ".1%"),
            ("Greedy tokens compared", summary.step_count, ""),
        )
        return [(label, format(value, spec)) for label, value, spec in rows if value is not None] + [
            (f"The {bound.label}", f"{bound.error:.2g} (limit {bound.limit:g})")
            for bound in summary.bounds.values()
        ]

    @property
    def runtime_rows(self) -> LabeledValues:
        notes = self._fold.runtime_notes
        return [
            (name, ": ".join(filter(None, (_RUNTIME_LABELS.get(status, status), notes.get(name)))))
            for name, status in self._fold.runtimes.items()
        ]

    @property
    def provenance_rows(self) -> LabeledValues:
        info, export = self.plan.info, self._export
        dataset, queries, recipe = info.dataset, info.caption_queries, info.recipe.to_dict()
        values = {
            "Base model": self.base.name,
            "Revision": self.base.revision,
            "Recipe": ", ".join(filter(None, (recipe.pop("recipe", None), _format_keywords(recipe)))),
            "Caption query": f"an ensemble of {len(queries)}" if len(queries) > 1 else "".join(queries),
            "Captions checked with": " / ".join(self._validation.caption_prompts),
            "Their token limit": self._validation.max_new_tokens,
            "Data": dataset and f"{dataset.name}, {format_count(dataset.sample_count, 'sample')}",
            "Object lists": dataset and dataset.label_source,
            "Data fingerprint": dataset and dataset.fingerprint,
            "Processor settings": _format_keywords(info.processor_args),
            "Seed": info.seed,
            "Calibrated in": info.dtype,
            "Fold": self._fold.method,
            "Route": self._fold.route
            and f"{self._fold.route}, {'exact' if self._fold.is_exact else 'approximate'}",
            "Cost": self._fold.cost,
            "ONNX": export and f"{', '.join(export.all_precisions)}, opset {export.opset}",
            "Written with": ", ".join(f"{name} {version}" for name, version in self.record.versions.items()),
        }
        return [(label, str(value)) for label, value in values.items() if value or value == 0]


def format_effect(plan: Plan, record: Record | None = None) -> str:
    """Return the verdict of `plan` and the tables of its check, for a terminal. `record` is its output's."""
    is_gated = bool(plan.info.validation and plan.info.validation.gates_key)
    context = ReportContext(record or Record("checkpoint", details={"exact": not is_gated}), plan)
    if not context.comparisons:
        return str(context.verdict)
    tables = (comparison.table() for comparison in context.comparisons.values())
    paragraphs = (str(context.verdict), *tables, context.measurement_text, context.divergence_text)
    return "\n\n".join(filter(None, paragraphs))


def _format_keywords(keywords: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in keywords.items() if value is not None)
