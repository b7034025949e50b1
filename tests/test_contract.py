"""One contract for every adapter: calibrate, fold, reload with stock transformers, equal hooks."""

import pytest

from cast_export import CheckFailed, bake, calibrate
from tests.helpers.folding import TOLERANCE
from tests.helpers.tiny_models import TINY_FAMILIES


@pytest.mark.usefixtures("short_completions")
@pytest.mark.parametrize("name", TINY_FAMILIES)
def test_bake_with_fitted_plan_equals_hooks_and_differs_from_base(name, get_tiny_model, data_file, tmp_path):
    try:
        plan = calibrate(get_tiny_model(name), data_file, samples=5)
    except CheckFailed as failure:  # a random model's answers are arbitrary
        plan = failure.plan
    assert plan.metadata["effect"]["drift"]["divergence"] > 0
    strong_plan = plan.with_strengths(plan.strengths * 2 / abs(plan.strengths).max())
    verification = bake(
        get_tiny_model(name), tmp_path / "out", data_file, plan=strong_plan, check=False
    ).verification
    assert verification.max_error < TOLERANCE < verification.unsteered_error / 100
    assert (verification.step_count, verification.top_token_agreement) == (32, 1)
