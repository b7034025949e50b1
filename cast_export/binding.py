"""Bind a plan, and its measured effect, to the weights of one model."""

import logging
from collections.abc import Mapping
from typing import Any

from cast_export.checkpoints.fingerprint import WeightFingerprint
from cast_export.plan import Plan

logger = logging.getLogger(__name__)


def require_fingerprint(plan: Plan, fingerprint: WeightFingerprint) -> None:
    """Raise `InputError` if `plan` is bound to other weights than those of `fingerprint`."""
    stored = plan.metadata.get("weight_fingerprint")
    if stored and not fingerprint.matches(stored):
        raise plan.make_mismatch_error()


def drop_unbound_effect(plan: Plan, base: Mapping[str, Any]) -> Plan:
    """Return `plan` without its measured effect, unless that is known to be of the model `base`.

    Args:
        plan: A plan whose `weight_fingerprint`, if it has one, matches the model.
        base: The model's description. A Hub commit identifies the weights too.
    """
    is_same_commit = "revision" in base and plan.metadata.get("base") == base
    if "effect" not in plan.metadata or "weight_fingerprint" in plan.metadata or is_same_commit:
        return plan
    logger.info(
        "The plan does not identify the weights that it was measured on, so its effect is not reported. "
        "`cast-export bake --plan` measures it on this model."
    )
    return plan.without_effect()
