"""The regressions that fail the check, and the files that a failed bake leaves."""

import json

import numpy as np
import pytest

from cast_export import CheckFailed, Plan, calibrate, fold
from cast_export.benchmarks import Answer, Chair, Controls, compare_answers
from cast_export.calibration.held_out import make_adversarial_pope
from cast_export.calibration.regressions import MAX_KL_DIVERGENCE, find_regressions
from cast_export.datasets import make_control_questions, read_dataset

DATASET = read_dataset(None, samples=30)
SAMPLES = DATASET.samples


def omit_objects(text):
    return text.partition(",")[0]


def add_hallucination(text):
    return f"{text}, and a giraffe"


def add_repetition(text):
    return text + " and so on" * 50


def add_filler(text):
    return text + "".join(f" word{index}" for index in range(30))


def make_comparisons(base_transform=str, caption_samples=SAMPLES, **steered):
    """Compare correct base answers with steered ones. `steered` maps a benchmark to a text transform."""
    pope = make_adversarial_pope(DATASET, (), 0)
    correct_answers = {
        "pope": (pope, ["Yes" if present else "No" for present in pope.present]),
        "chair": (Chair(caption_samples), [", ".join(sample.objects) for sample in caption_samples]),
        "controls": (Controls(), [question.answers[0] for question in make_control_questions()]),
    }
    return {
        name: compare_answers(
            benchmark,
            {
                "base": [Answer(base_transform(text) if name == "chair" else text) for text in texts],
                "steered": [Answer(steered.get(name, str)(text)) for text in texts],
            },
        )
        for name, (benchmark, texts) in correct_answers.items()
    }


def describe_regressions(kl_divergence=0.0, **steered):
    return " ".join(find_regressions(make_comparisons(**steered), kl_divergence))


def test_find_regressions_for_each_metric_names_it():
    assert describe_regressions() == ""
    assert "Yes/no accuracy is worse: 100.00 → 50.00" in describe_regressions(pope=lambda _: "Yes")
    assert "CHAIR_S is worse" in describe_regressions(chair=add_hallucination)
    assert describe_regressions(chair=lambda _: "A picture.").startswith("Caption recall is worse")
    assert describe_regressions(chair=lambda text: text + " and so on" * 9).startswith(
        "Captions repeat themselves more"
    )
    assert "other skills" in describe_regressions(controls=lambda _: "Maybe.")
    assert "KL divergence" in describe_regressions(kl_divergence=MAX_KL_DIVERGENCE * 1.1)
    assert "KL divergence" in describe_regressions(kl_divergence=float("nan"))


def test_find_regressions_on_small_text_accuracy_drop_reports_it():
    failed_answers = {"paris", "tokyo", "berlin", "madrid", "cairo", "honey", "ice"}
    regressions = describe_regressions(controls=lambda text: "Maybe." if text in failed_answers else text)
    assert "text-only questions is worse" in regressions


def test_find_regressions_on_short_captions_with_full_recall_reports_length():
    assert describe_regressions(base_transform=add_filler).startswith("Captions are much shorter")
    assert (
        describe_regressions(
            base_transform=add_filler, chair=lambda text: add_filler(text).partition(" word25")[0]
        )
        == ""
    )


def test_find_regressions_on_doubled_repetition_needs_no_interval():
    assert (
        describe_regressions(base_transform=add_filler, caption_samples=SAMPLES[:1], chair=add_filler) == ""
    )
    assert "repeat" in describe_regressions(
        base_transform=add_filler,
        caption_samples=SAMPLES[:1],
        chair=lambda text: add_repetition(add_filler(text)),
    )


def test_find_regressions_on_removed_repetition_loop_reports_nothing():
    assert (
        describe_regressions(base_transform=lambda text: add_repetition(add_filler(text)), chair=add_filler)
        == ""
    )


def test_find_regressions_on_small_repetition_increase_reports_nothing():
    suffix = " ".join(f"word{index}" for index in range(50)) + " word1 word2 word3 word4"
    transforms = {"chair": lambda text: f"{text} {suffix}"}
    assert make_comparisons(**transforms)["chair"].metrics["repetition"].get_verdict("steered") == "worse"
    assert describe_regressions(**transforms) == ""


@pytest.mark.parametrize(
    ("transforms", "remedy"),
    [
        ({"chair": lambda _: "A picture."}, r"a lower caution=VALUE\."),
        ({"base_transform": add_filler}, r"a lower caution=VALUE\."),
        ({"chair": add_hallucination}, r"a higher caution=VALUE\."),
        ({"pope": lambda _: "Yes"}, r"will see \(data=PATH\)\."),
    ],
)
def test_suggest_remedy_for_fitted_plan_depends_on_regression(transforms, remedy):
    tables = {name: comparison.as_dict() for name, comparison in make_comparisons(**transforms).items()}
    metadata = {"recipe": {"recipe": "fitted"}, "effect": {"problems": ["Worse."], "comparisons": tables}}
    with pytest.raises(CheckFailed, match=remedy):
        fold("model", Plan(np.ones((1, 1, 1)), np.ones((1, 1)), metadata=metadata), "out")


@pytest.mark.usefixtures("short_completions")
@pytest.mark.parametrize(
    ("options", "captions", "scales"),
    [
        ({}, [str], [1]),
        ({}, [omit_objects, str], [1, 0.7]),
        ({}, [add_repetition, str], [1, 0.7]),
        ({"caution": 0.5}, [omit_objects], [1]),
        ({"recipe": "paper"}, [omit_objects], [1]),
    ],
)
def test_calibrate_with_overcautious_default_plan_scales_it_down(
    get_tiny_model, data_file, monkeypatch, options, captions, scales
):
    validated_plans = mock_validation(monkeypatch, [(transform, []) for transform in captions])
    plan = calibrate(get_tiny_model("llava"), data_file, **options)
    for validated, scale in zip(validated_plans, scales, strict=True):
        np.testing.assert_allclose(validated.offsets, scale * validated_plans[0].offsets, rtol=1e-5)
    assert plan is validated_plans[-1]


@pytest.mark.usefixtures("short_completions")
def test_calibrate_with_regressing_retry_returns_first_plan(get_tiny_model, data_file, monkeypatch):
    validated_plans = mock_validation(
        monkeypatch, [(omit_objects, []), (add_hallucination, ["CHAIR_S is worse."])]
    )
    assert calibrate(get_tiny_model("llava"), data_file) is validated_plans[0]
    assert len(validated_plans) == 2


@pytest.mark.usefixtures("short_completions")
def test_validation_with_nan_kl_divergence_saves_failed_plan(
    get_tiny_model, data_file, monkeypatch, tmp_path
):
    monkeypatch.setattr("cast_export.calibration.validation.measure_kl_divergence", lambda *_: float("nan"))
    with pytest.raises(CheckFailed, match="nan per token"):
        calibrate(get_tiny_model("llava"), data_file, alpha=0.02, out=tmp_path / "plan")
    assert np.isnan(Plan.load(tmp_path / "plan").info.validation.divergence.kl_divergence)


def mock_validation(monkeypatch, outcomes):
    """Mock `validate_plan` with (caption transform, regressions) `outcomes`; return the plans it validates.

    A random model names no objects, so its own captions cannot produce these outcomes.
    """
    validated_plans = []

    def validate_plan(_model, plan, *_data, gated):
        captions, regressions = outcomes[len(validated_plans)]
        tables = {"chair": make_comparisons(chair=captions)["chair"].as_dict()}
        validated_plans.append(plan.with_metadata(effect={"comparisons": tables, "problems": regressions}))
        return validated_plans[-1]

    monkeypatch.setattr("cast_export.calibration.pipeline.validate_plan", validate_plan)
    return validated_plans


@pytest.mark.usefixtures("short_completions")
def test_bake_with_failed_check_keeps_plan_and_writes_no_checkpoint(cli, get_tiny_model, data_file, tmp_path):
    options = [get_tiny_model("llava"), "--data", data_file, "--alpha", 100, "--top-k", 12]
    result = cli("bake", *options, "--out", tmp_path / "out", "--onnx", code=1)
    plan_path, review_directory = sorted(tmp_path.iterdir())
    assert "Verdict: worse" in (review_directory / "report.html").read_text()
    assert "| POPE" in result.stdout
    assert f"kept in {plan_path}. Try --recipe fitted" in result.stderr
    assert any("KL divergence" in regression for regression in Plan.load(plan_path).regressions)

    failure = json.loads(cli("calibrate", *options, "--out", tmp_path / "plan", "--json", code=1).stdout)
    assert failure["effect"]["problems"] == Plan.load(tmp_path / "plan").regressions != []

    with pytest.raises(CheckFailed, match="makes the model worse"):
        fold(get_tiny_model("llava"), plan_path, tmp_path / "out")
    cli("fold", get_tiny_model("llava"), plan_path, "--out", tmp_path / "out", "--no-check")
    assert "**Verdict: worse.** " in (tmp_path / "out" / "README.md").read_text()


@pytest.mark.usefixtures("short_completions")
def test_bake_with_passed_check_writes_table_to_stdout_and_model_card(
    cli, get_tiny_model, data_file, tmp_path
):
    out = tmp_path / "out"
    result = cli("bake", get_tiny_model("llava"), "--data", data_file, "--alpha", 0.02, "--out", out)
    model_card = (out / "README.md").read_text()
    table = next(part for part in result.stdout.split("\n\n") if part.startswith("| POPE"))
    assert table in model_card
    assert "2 images kept out of fitting (photos.jsonl)" in model_card
    assert "from_pretrained" in result.stdout
    for path in out.rglob("*.*"):
        assert str(data_file.parent).encode() not in path.read_bytes()
        assert str(get_tiny_model("llava")).encode() not in path.read_bytes()
        assert b"data:image" not in path.read_bytes()
