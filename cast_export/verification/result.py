"""Compare a model's outputs with the hook reference, and decide whether it passes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from cast_export.errors import CheckFailed
from cast_export.schemas import Approximation, BoundSummary, VerificationSummary

CHECKPOINT_TOLERANCE, ONNX_TOLERANCE = 1e-3, 5e-3
# Reduced precision meets no fixed tolerance. Its KL divergence from the base model must exceed its KL
# divergence from hook steering by this factor.
_MIN_DIVERGENCE_RATIO_BY_TORCH_DTYPE = {"float16": 10, "bfloat16": 10}
_MIN_DIVERGENCE_RATIO_BY_ONNX_PRECISION = {"fp16": 10, "int8": 1, "int4": 1, "int8-fp16": 1, "int4-fp16": 1}


@dataclass(frozen=True)
class BoundCheck:
    """An error of one part of a model, and its upper bound."""

    label: str
    error: float
    limit: float
    remedy: str


@dataclass(frozen=True)
class Verification:
    """The result of comparing a checkpoint or an ONNX export with hook steering."""

    runtime: str
    torch_dtype: str  # of the reference, and of a checkpoint under test
    onnx_precision: str | None  # None for a checkpoint
    max_error: float  # the largest logit difference from hook steering
    unsteered_error: float  # the same for the base model
    tolerance: float | None  # None for reduced precision
    divergence: float  # mean KL divergence from hook steering
    unsteered_divergence: float  # mean KL divergence from the base model
    step_count: int  # decode steps per prompt
    top_token_agreement: float
    bounds: Mapping[str, BoundCheck] = field(default_factory=dict)
    approximation: Approximation | None = None  # set if the reference is gated hooks
    is_steered: bool = True  # False if the reference is the base model itself
    other_precisions: tuple[Verification, ...] = ()  # of the same export; all must pass

    @property
    def dtype(self) -> str:
        """The label in records and messages: a reduced `onnx_precision`, else `torch_dtype`."""
        is_reduced = self.onnx_precision not in (None, "fp32")
        return str(self.onnx_precision) if is_reduced else self.torch_dtype

    @property
    def failure_reason(self) -> str | None:
        for result in (self, *self.other_precisions):
            if reason := result._find_own_failure_reason():
                return f"at precision={result.onnx_precision}, {reason}" if self.other_precisions else reason
        return None

    def _find_own_failure_reason(self) -> str | None:
        if self.is_steered and self.tolerance is not None and self.unsteered_error <= 2 * self.tolerance:
            return (
                f"the check is inconclusive: the plan changes the logits by only {self.unsteered_error:.2g}, "
                "and an unsteered model would pass too. Use a stronger plan."
            )
        if self.tolerance is not None and not self.max_error <= self.tolerance:
            effect = (
                f", and the unsteered model is {self.unsteered_error:.2g} away" if self.is_steered else ""
            )
            return (
                f"its logits are {self.max_error:.2g} from {self._reference_name}. The tolerance is "
                f"{self.tolerance:g}{effect}. Do not ship it; write it again."
            )
        for bound in self.bounds.values():
            if not bound.error <= bound.limit:
                return f"the {bound.label} is {bound.error:.3g} (limit {bound.limit:g}). {bound.remedy}"
        min_ratio = _get_min_divergence_ratio(self.torch_dtype, self.onnx_precision)
        if (
            self.is_steered
            and min_ratio is not None
            and not self.divergence * min_ratio < self.unsteered_divergence
        ):
            return (
                f"in {self.dtype} its KL divergence is {self.divergence:.2g} from hook steering and "
                f"{self.unsteered_divergence:.2g} from the unsteered model, so the steering does not "
                "exceed the rounding error. Use a higher precision."
            )
        return None

    @property
    def _reference_name(self) -> str:
        if not self.is_steered:
            return "transformers"
        return "gated hooks" if self.approximation else "hook steering"

    @property
    def passed(self) -> bool:
        return self.failure_reason is None

    def require_passed(self, name: str) -> None:
        """Raise `CheckFailed`, with `name` as the model's name, unless the verification passed."""
        if reason := self.failure_reason:
            raise CheckFailed(f"{name} failed verification: {reason}", {"verification": self.as_dict()})

    def as_dict(self) -> dict[str, Any]:
        bounds = {
            name: BoundSummary(label=bound.label, error=bound.error, limit=bound.limit)
            for name, bound in self.bounds.items()
        }
        fields = VerificationSummary(
            passed=self.passed,
            runtime=self.runtime,
            dtype=self.dtype,
            max_error=self.max_error,
            unsteered_error=self.unsteered_error,
            tolerance=self.tolerance,
            divergence=self.divergence,
            unsteered_divergence=self.unsteered_divergence,
            greedy_tokens=self.step_count,
            top_token_agreement=self.top_token_agreement,
            bounds=bounds,
            approximation=self.approximation,
        ).to_dict()
        others = [result.as_dict() for result in self.other_precisions]
        return fields | ({"other_precisions": others} if others else {})

    def summary(self) -> str:
        if self.tolerance is None:
            effect = f", {self.unsteered_divergence:.2g} from the unsteered model" if self.is_steered else ""
            distance = f"KL divergence {self.divergence:.2g} from {self._reference_name}{effect}"
        else:
            effect = f"; unsteered {self.unsteered_error:.2g}" if self.is_steered else ""
            distance = (
                f"logits within {self.max_error:.1e} of {self._reference_name} "
                f"(tolerance {self.tolerance:.0e}{effect})"
            )
        headline = (
            f"Verified in {self.runtime}, {self.dtype}: {distance}; the top token agrees at "
            f"{self.top_token_agreement:.0%} of {self.step_count} greedy steps."
        )
        bounds = (
            f"  The {bound.label} is {bound.error:.2g} (limit {bound.limit:g})."
            for bound in self.bounds.values()
        )
        approximation = [f"  {self.approximation.describe()}"] if self.approximation else []
        others = (result.summary() for result in self.other_precisions)
        return "\n".join([headline, *bounds, *approximation, *others])


def compare_logits(
    logits: Tensor,
    hooked_logits: Tensor,
    unsteered_logits: Tensor,
    *,
    runtime: str,
    torch_dtype: str,
    onnx_precision: str | None = None,
    bounds: Mapping[str, BoundCheck] | None = None,
) -> Verification:
    """Return the verification of `logits`.

    Args:
        logits: Of the model under test, shape [prompt_count, step_count, vocab_size].
        hooked_logits: Of the base model under hooks, in the same shape.
        unsteered_logits: Of the base model, in the same shape.
        runtime: The name of the runtime that computed `logits`.
        torch_dtype: The name of the dtype in which the base model ran.
        onnx_precision: The precision of an ONNX export, or None for a checkpoint.
        bounds: Further checks that must hold.
    """
    require_finite_output(logits, f"The model's logits in {onnx_precision or torch_dtype}")
    tolerance = ONNX_TOLERANCE if onnx_precision else CHECKPOINT_TOLERANCE
    return Verification(
        runtime=runtime,
        torch_dtype=torch_dtype,
        onnx_precision=onnx_precision,
        max_error=float((logits - hooked_logits).abs().max()),
        unsteered_error=float((unsteered_logits - hooked_logits).abs().max()),
        tolerance=None if _get_min_divergence_ratio(torch_dtype, onnx_precision) else tolerance,
        divergence=compute_kl_divergence(logits, hooked_logits),
        unsteered_divergence=compute_kl_divergence(logits, unsteered_logits),
        step_count=logits.shape[1],
        top_token_agreement=float(torch.eq(logits.argmax(-1), hooked_logits.argmax(-1)).double().mean()),
        bounds=dict(bounds or {}),
    )


def _get_min_divergence_ratio(torch_dtype: str, onnx_precision: str | None) -> int | None:
    """Return the required ratio of KL divergences, or None if both sides compute in float32."""
    if onnx_precision in _MIN_DIVERGENCE_RATIO_BY_ONNX_PRECISION:
        return _MIN_DIVERGENCE_RATIO_BY_ONNX_PRECISION[onnx_precision]
    return _MIN_DIVERGENCE_RATIO_BY_TORCH_DTYPE.get(torch_dtype)


def compute_kl_divergence(logits: Tensor, reference: Tensor) -> float:
    """Return the mean KL(reference || logits) over positions. Both have shape [..., vocab_size]."""
    log_probs, reference_log_probs = (values.double().log_softmax(-1) for values in (logits, reference))
    terms = torch.nn.functional.kl_div(log_probs, reference_log_probs, reduction="none", log_target=True)
    return float(terms.sum(-1).mean())


def compute_logit_errors(logits: Tensor, reference: Tensor) -> Tensor:
    """Return each position's logit error, relative to the standard deviation of the reference logits.

    Both have shape [..., vocab_size]. A constant added to a position's logits is no error.
    """
    return (logits - reference).std(-1) / reference.std(-1)


def require_finite_output(values: Tensor, description: str) -> None:
    """Raise `CheckFailed` if `values`, of any shape, has an infinity or NaN. `description` names it."""
    if not values.isfinite().all():
        raise CheckFailed(
            f"{description} overflow, or are NaN. Write the model again, at a higher precision."
        )
