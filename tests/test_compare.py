"""The random and truncation controls, and `eval --compare` from end to end."""

import json

import numpy as np
import pytest
import torch

from cast_export import Plan, load, steer
from cast_export.benchmarks import Answer, Chair, compare_answers
from cast_export.datasets import Sample
from cast_export.errors import InputError
from cast_export.evaluation.random_control import create_random_intervention, find_scale, sample_direction
from cast_export.evaluation.truncation import truncate_to_recall
from cast_export.record import PLAN_FILE
from tests.helpers.baselines import make_reference_inputs
from tests.helpers.generation import generate_with_transformers
from tests.helpers.tiny_models import make_random_plan

BASE_CAPTIONS = ["A cat\non a couch near a zebra.", "Look at this old dog and its frisbee, by a car."]


@pytest.fixture
def chair(builtin_images):
    labels = ({"cat", "couch"}, {"dog", "frisbee"})
    samples = [
        Sample(image, objects=frozenset(names)) for image, names in zip(builtin_images, labels, strict=False)
    ]
    return Chair(samples).with_token_limit(12)


@torch.no_grad()
def compute_reference_kl(model, plan, benchmark):
    divergences = []
    for _, image, prompt, *_ in benchmark.items:
        tokens, base_logits = generate_with_transformers(model, image, prompt, 12)
        with steer(model, plan):
            logits = model.network(**make_reference_inputs(model, image, prompt, tokens[:-1])).logits
        log_ratios = base_logits.log_softmax(-1) - logits[0, -len(tokens) :].log_softmax(-1)
        divergences += (base_logits.softmax(-1) * log_ratios).sum(-1).tolist()
    return np.mean(divergences)


def test_random_control_matches_reference_kl_of_plan(get_tiny_model, chair):
    model = load(get_tiny_model("llava"))
    plan = make_random_plan(model.family).with_scale(0.3)
    control = create_random_intervention(plan, "plan", chair, model).plan
    expected = pytest.approx(compute_reference_kl(model, plan, chair), rel=0.025)
    assert compute_reference_kl(model, control, chair) == expected
    assert compute_reference_kl(model, sample_direction(plan, 0), chair) != expected
    assert np.array_equal(control.strengths != 0, plan.strengths != 0)
    assert abs(np.corrcoef(control.offsets.ravel(), plan.offsets.ravel())[0, 1]) < 0.4
    assert sample_direction(plan, 0).key == sample_direction(plan, 0).key != sample_direction(plan, 1).key
    with pytest.raises(InputError, match="no KL divergence to match"):
        create_random_intervention(Plan(plan.shifts, 0 * plan.strengths), "zero", chair, model)


@pytest.mark.parametrize("target_kl", [1e-6, 0.3, 1.9])
def test_find_scale_on_saturating_function_reaches_target(target_kl):
    scale, kl = find_scale(lambda scale: 2 * scale**2 / (9 + scale**2), target_kl)
    assert 2 * scale**2 / (9 + scale**2) == pytest.approx(kl) == pytest.approx(target_kl, rel=0.021)


def test_find_scale_with_unreachable_target_raises():
    with pytest.raises(InputError, match="the nearest has 2"):
        find_scale(lambda scale: min(scale, 2), 5)


@pytest.mark.parametrize(
    ("steered_captions", "expected_captions", "expected_recall"),
    [
        (["A couch.", "Grass."], ["A cat", "Look at"], 25),
        (["A cat on a couch.", "A dog."], ["A cat\non a couch", "Look at this old dog"], 75),
        (
            ["A cat, a couch.", "A dog, a frisbee."],
            [BASE_CAPTIONS[0], "Look at this old dog and its frisbee,"],
            100,
        ),
    ],
)
def test_truncation_uses_lowest_word_limit_with_steered_recall(
    chair, steered_captions, expected_captions, expected_recall
):
    answers = {"base": list(map(Answer, BASE_CAPTIONS)), "steered": list(map(Answer, steered_captions))}
    answers["truncated"], _ = truncate_to_recall(chair, answers, "steered")
    assert [answer.text for answer in answers["truncated"]] == expected_captions
    recalls = compare_answers(chair, answers).metrics["recall"].values
    assert recalls["truncated"] == recalls["steered"] == expected_recall


def test_truncation_with_higher_steered_recall_keeps_base_recall(chair):
    answers = {
        "base": [Answer("A cat and a zebra."), Answer("")],
        "steered": list(map(Answer, BASE_CAPTIONS)),
    }
    truncated, note = truncate_to_recall(chair, answers, "steered")
    assert [answer.text for answer in truncated] == ["A cat", ""]
    assert "No limit reaches its recall" in note


def test_truncation_without_labels_reports_unmeasurable_recall(builtin_images):
    chair = Chair([Sample(builtin_images[0], objects=frozenset())])
    truncated, note = truncate_to_recall(
        chair, {"base": [Answer("A cat.")], "steered": [Answer("")]}, "steered"
    )
    assert truncated is None
    assert "not measurable" in note


@pytest.fixture
def split_data(data_file, tmp_path):
    """Two files with different images of `data_file`, and only COCO labels, so that no detector runs."""
    paths = [tmp_path / "test.jsonl", tmp_path / "demonstrations.jsonl"]
    for start, path in zip((0, 3), paths, strict=True):
        rows = [
            {"image": str(data_file.with_name(f"{start + index}.png")), "objects": [name]}
            for index, name in enumerate(("cat", "dog", "cup"))
        ]
        path.write_text("\n".join(map(json.dumps, rows)))
    return paths


def test_eval_with_baselines_and_controls_saves_scorable_answers(
    cli, baked, get_tiny_model, split_data, tmp_path
):
    methods = ["pai", "pai:2", "vti", "vti:0,9", "random", "truncated", "pai"]
    options = [argument for method in methods for argument in ("--compare", method)]
    options += ["--data", split_data[0], "--vti-data", split_data[1], "--max-new-tokens", 16, "--json"]
    models = [get_tiny_model("llava"), baked.folder]
    results = json.loads(cli("eval", "chair", *models, *options, "--out", tmp_path / "run").stdout)
    *generated, truncated = results["arms"]
    assert generated == ["llava", "PAI", "PAI 2", "VTI", "VTI 0,9", "steered", "random (steered)"]
    assert truncated == "truncated (steered)"
    for key in ("first_token_ms", "token_ms"):
        latencies = results["metrics"][key]["values"]
        assert min(latencies[name] for name in generated) > 0
        assert latencies[truncated] is None
    perplexities = results["metrics"]["perplexity"]["values"]
    assert len({perplexities[name] for name in ("llava", "PAI 2", "VTI 0,9", "random (steered)")}) == 4
    assert (
        "VTI: visual strength 0.4, textual strength 0.4, from 3 images of demonstrations.jsonl."
        in results["notes"]
    )
    scored = json.loads(cli("score", "chair", tmp_path / "run", "--data", split_data[0], "--json").stdout)
    assert scored["arms"] == results["arms"]
    assert scored["metrics"] == {key: results["metrics"][key] for key in scored["metrics"]}


def test_eval_pope_with_builtin_demonstrations_changes_margins(
    cli, baked, get_tiny_model, split_data, tmp_path, monkeypatch
):
    monkeypatch.setattr("cast_export.evaluation.demonstrations.DEMONSTRATION_COUNT", 3)
    options = ["--plan", baked.folder / PLAN_FILE, "--compare", "vti", "--compare", "random", "--json"]
    options += ["--data", split_data[0], "--max-new-tokens", 2, "--out", tmp_path / "run"]
    results = json.loads(cli("eval", "pope", get_tiny_model("llava"), *options).stdout)
    assert results["arms"] == ["llava", "plan", "VTI", "random (plan)"]
    assert any("strength 0.9, from 3 images of built-in" in note for note in results["notes"])
    first_rows = [path.read_text().splitlines()[0] for path in (tmp_path / "run").glob("?-*.jsonl")]
    assert len({json.loads(row)["yes_margin"] for row in first_rows}) == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("chair BASE --compare opera", "--compare opera is not a known method"),
        ("chair BASE --compare vcd:1", "vcd takes none"),
        *(
            (f"chair BASE --compare {text}", "invalid strengths")
            for text in ("pai:", "pai:1,2", "vti:nan", "vti:-1")
        ),
        ("chair BASE --compare random", "is a control for a plan"),
        ("chair BASE BASE --compare truncated", "is a control for a plan"),
        ("chair BAKED BASE --compare random", "is a control for a plan"),
        ("chair BAKED BAKED --compare random", "already steered"),
        ("pope BASE BAKED --compare truncated", "matches the recall of captions"),
        *((f"chair ONNX BAKED --compare {name}", "is an ONNX export") for name in ("pai", "vti", "random")),
        ("chair BASE --vti-data DATA", "no effect without --compare vti"),
        ("pope BASE --compare vti --vti-data DATA", "shares 3 images"),
    ],
)
def test_eval_with_invalid_comparison_raises(
    arguments, message, cli, baked, get_tiny_model, split_data, tmp_path
):
    paths = {
        "BASE": get_tiny_model("llava"),
        "BAKED": baked.folder,
        "ONNX": baked.onnx.folder,
        "DATA": split_data[0],
    }
    command = [paths.get(argument, argument) for argument in arguments.split()]
    result = cli("eval", *command, "--data", split_data[0], "--out", tmp_path / "run", code=2)
    assert message in result.output
    assert not (tmp_path / "run").exists()
