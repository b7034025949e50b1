"""Accept or reject a plan by its verdict."""

from pathlib import Path

from cast_export.calibration.regressions import suggest_remedy
from cast_export.calibration.verdict import compute_verdict
from cast_export.errors import CheckFailed
from cast_export.plan import Plan
from cast_export.report.context import format_effect


def is_acceptable(plan: Plan, *, require_gain: bool) -> bool:
    return compute_verdict(plan).outcome in (("better",) if require_gain else ("better", "inconclusive"))


def require_acceptable(
    plan: Plan, plan_path: str | Path | None = None, *, require_gain: bool = False
) -> None:
    """Raise `CheckFailed` if the verdict is worse or, with `require_gain`, anything but better.

    `plan_path` is the file that holds `plan`, for the message.
    """
    if is_acceptable(plan, require_gain=require_gain):
        return
    verdict = compute_verdict(plan)
    location = f" The plan is kept in {plan_path}." if plan_path else ""
    raise CheckFailed(
        f"This plan makes the model worse. {verdict.reason}{location} {suggest_remedy(plan)} "
        "check=False takes the plan as it is."
        if plan.regressions
        else f"A gain is required, and the verdict is {verdict.outcome}. {verdict.reason}{location}",
        verdict.as_dict() | {"effect": plan.metadata.get("effect"), "plan": plan_path and str(plan_path)},
        report=format_effect(plan),
        plan=plan,
    )
