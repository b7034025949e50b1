"""Plans that hold trained vectors beside CAST's measured shifts."""

import numpy as np
import pytest

from cast_export import InputError, Plan

SHAPE = (2, 3, 4)
SHIFTS, VECTORS = np.random.default_rng(0).normal(size=(2, *SHAPE)).astype(np.float32)


def make_measured_plan(shifts=SHIFTS):
    return Plan(shifts, np.zeros(SHAPE[:2]), np.arange(6).reshape(SHAPE[:2]))


def test_with_vectors_after_round_trip_has_product_equal_to_vectors(tmp_path):
    shifts, vectors = SHIFTS.copy(), VECTORS.copy()
    shifts[0, 0] = shifts[0, 1] = vectors[0, 1] = vectors[0, 2] = 0
    make_measured_plan(shifts).with_vectors(vectors, recipe="fitted").save(tmp_path / "plan")
    plan = Plan.load(tmp_path / "plan")
    np.testing.assert_allclose(plan.strengths[..., None] * plan.shifts, vectors, rtol=1e-5)
    assert plan.steered_head_count == 4
    assert np.array_equal(plan.measured_shifts, shifts)


def test_with_vectors_along_shifts_gives_their_multiples_as_strengths():
    strengths = np.array([[1, -2, 0], [0.5, 3, -1]], np.float32)
    plan = make_measured_plan().with_vectors(strengths[..., None] * SHIFTS)
    np.testing.assert_allclose(plan.strengths, strengths, rtol=1e-5)


def test_with_top_heads_on_vector_plan_equals_paper_plan():
    measured = make_measured_plan()
    assert measured.with_vectors(VECTORS).with_top_heads(1.5, 2).key == measured.with_top_heads(1.5, 2).key


def test_with_top_heads_on_vector_plan_with_equal_strengths_drops_effect():
    paper = make_measured_plan().with_top_heads(1.5, 2)
    plan = Plan(VECTORS, paper.strengths, paper.probe_accuracy, caption_shifts=SHIFTS).with_effect({})
    assert "effect" in plan.metadata
    assert "effect" not in plan.with_top_heads(1.5, 2).metadata


@pytest.mark.parametrize(("scale", "is_stopped"), [(1, True), (2, True), (0.5, False)])
def test_failed_check_of_vector_plan_holds_at_same_or_greater_scale(scale, is_stopped):
    plan = make_measured_plan().with_vectors(VECTORS).with_effect({"problems": ["Worse."]})
    assert bool(plan.without_effect().with_scale(scale).regressions) == is_stopped


def test_plan_with_misshapen_caption_shifts_raises():
    with pytest.raises(InputError, match=r"caption_shifts has shape \[2, 3\].*\[2, 3, 4\]"):
        Plan(SHIFTS, np.ones(SHAPE[:2]), caption_shifts=np.ones(SHAPE[:2]))
