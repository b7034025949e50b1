"""Reasoning blocks in answers, and the counts of answers that a scorer cannot read."""

import csv
import json

import pytest

from cast_export.api.evaluation import evaluate, score
from cast_export.benchmarks import Answer, Chair, Controls, Pope, compare_answers, compare_completions
from cast_export.benchmarks.base import Item
from cast_export.benchmarks.tasks.mhumaneval import SHEET_FILE, MHumanEval
from cast_export.datasets import ObjectQuestion, Sample, make_control_questions
from cast_export.datasets.image_lookup import ImageName
from cast_export.dialogue import Completion
from cast_export.errors import InputError
from cast_export.generation.reasoning import strip_reasoning
from tests.helpers.files import get_first_arm_values, write_json_lines

IMAGE = ImageName("1.jpg", "1")
REASONING = "<think>Maybe B. No, not a horse.</think>\n\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<think>No.</think> Yes", "Yes"),
        ("\n<think>\n\n</think>\n\nYes", "Yes"),
        ("The template opened it. No.\n</think>\nYes", "Yes"),
        ("<think>No.</think><think>No.</think>Yes", "Yes"),
        ("<think>It says <think> and </reasoning>.</think>Yes", "Yes"),
        ("<think>No, wait", ""),
        ("<think>No.</think>", ""),
        ("<Thinking>No.</THINKING>Yes", "Yes"),
        ("<reasoning>No.</reasoning>Yes", "Yes"),
        ("◁think▷No.◁/think▷Yes", "Yes"),
        ("[THINK]No.[/THINK]Yes", "Yes"),
        ("<|channel>thought\nNo.<channel|>Yes", "Yes"),
        ("<|channel|>analysis<|message|>No.<|end|><|start|>assistant<|channel|>final<|message|>Yes", "Yes"),
        ("<think>No.</think>\n<answer> Yes </answer>", "Yes"),
        ("<think>No.</think><answer><|begin_of_box|>Yes<|end_of_box|>", "Yes"),
        ("<SUMMARY>No.</SUMMARY><REASONING>No.</REASONING><CONCLUSION>Yes</CONCLUSION>", "Yes"),
        ("A sign reads <think>big</think> in red.", "A sign reads <think>big</think> in red."),
        ("I think so.", "I think so."),
    ],
)
def test_strip_reasoning_leaves_the_answer(text, expected):
    assert strip_reasoning(text) == expected


@pytest.mark.parametrize(
    ("benchmark", "fields", "text", "key", "expected"),
    [
        ("pope", {"question": "Is there a cat in the image?", "answer": "yes"}, "Yes", "accuracy", 100),
        ("chair", {"objects": ["cat"]}, "A cat.", "chair_s", 0),
        ("chair", {"objects": ["cat"]}, "A cat.", "length", 2),
        ("mme", {"question": "One?", "answer": "Yes", "category": "count"}, "Yes", "count", 200),
        ("closed", {"question": "Side?", "answer": "left"}, "Left.", "accuracy", 100),
        ("choice", {"question": "Which?", "A": "cat", "B": "horse", "answer": "A"}, "A", "accuracy", 100),
        ("amber", {"question": "Is it?", "answer": "yes", "category": "relation"}, "Yes", "accuracy", 100),
    ],
)
def test_score_skips_reasoning_block(tmp_path, benchmark, fields, text, key, expected):
    row = {"id": 1, "image": "1.jpg"} | fields
    answers = write_json_lines(tmp_path / "answers.jsonl", [row | {"prediction": REASONING + text}])
    comparison = score(benchmark, answers, write_json_lines(tmp_path / "data.jsonl", [row]))
    assert get_first_arm_values(comparison)[key] == expected
    assert "reasoning_only" not in comparison.metrics


def test_controls_skip_reasoning_block():
    answers = [
        Answer(f"<think>{' '.join(set(q.distractors) - set(q.answers))}</think>{next(iter(q.answers))}")
        for q in make_control_questions(2, 0)
    ]
    assert compare_answers(Controls(2), {"a": answers}).value("accuracy", "a") == 100


def test_marking_sheet_omits_reasoning_block(builtin_images, tmp_path):
    benchmark = MHumanEval([Item("1", builtin_images[0], "What?")])
    benchmark.write_extra_files(tmp_path, {"a": [Answer(REASONING + "A cat.")]})
    _, row = csv.reader((tmp_path / SHEET_FILE).read_text(encoding="utf-8-sig").splitlines())
    assert row[3] == "A cat."


def test_chair_unclosed_block_is_counted_for_every_variant():
    chair = Chair([Sample(IMAGE, objects=frozenset({"cat"}))])
    comparison = compare_answers(chair, {"a": [Answer("A cat.")], "b": [Answer("<think>A cat or a dog")]})
    assert comparison.metrics["reasoning_only"].values == {"a": 0, "b": 1}
    assert comparison.value("recall", "b") == 0
    assert "scored as an empty answer" in comparison.summary()


def test_pope_margin_at_reasoning_token_gives_no_auc_or_threshold():
    pope = Pope.from_objects([ObjectQuestion(IMAGE, "cat", True), ObjectQuestion(IMAGE, "dog", False)])
    answers = [Answer(REASONING + "Yes", -1.0), Answer(REASONING + "No", 1.0)]
    assert "auc" not in compare_answers(pope, {"a": answers}).metrics
    with pytest.raises(InputError, match="reasons before it answers"):
        pope.find_best_threshold(answers)


def test_higher_token_limit_removes_stop_string():
    pope = Pope.from_objects([ObjectQuestion(IMAGE, "cat", True)])
    assert [pope.with_token_limit(limit).decoding.stop for limit in (None, 4, 512)] == [".", ".", None]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Yes, it is.", 0),
        ("**yes**", 0),
        ("There is not one.", 0),
        ("没有。", 1),
        ("NO", 1),
        ("No!", 1),
        ("", 1),
    ],
)
def test_pope_counts_answers_that_default_to_yes(text, expected):
    pope = Pope.from_objects([ObjectQuestion(IMAGE, "cat", True)])
    assert compare_answers(pope, {"a": [Answer(text)]}).value("unreadable", "a") == expected


def test_closed_counts_unparsed_answers_to_yes_no_questions_only(tmp_path):
    pairs = [("yes", "Maybe"), ("no", "Yes."), ("left", "right")]
    rows = [{"image": "1.jpg", "question": "Is it?", "answer": a, "prediction": p} for a, p in pairs]
    assert (
        get_first_arm_values(score("closed", write_json_lines(tmp_path / "a.jsonl", rows)))["unreadable"] == 1
    )


def test_chair_counts_captions_at_token_limit_without_a_difference():
    chair = Chair([Sample(IMAGE, objects=frozenset({"cat"}))]).with_token_limit(4)
    completions = {name: [[Completion("A cat", (1,) * size, 0.0)]] for name, size in (("a", 3), ("b", 4))}
    metric = compare_completions(chair, completions).metrics["truncated"]
    assert (metric.values, metric.differences, metric.get_verdict("b")) == ({"a": 0, "b": 1}, {}, None)


def test_score_reads_finish_reason_and_omits_unknown_count(tmp_path):
    data = write_json_lines(tmp_path / "data.jsonl", [{"image": "1.jpg", "objects": ["cat"]}])
    row = {"image_id": 1, "caption": "A cat"}
    unknown = write_json_lines(tmp_path / "unknown.jsonl", [row])
    known = write_json_lines(tmp_path / "known.jsonl", [row | {"finish_reason": "length"}])
    assert "truncated" not in score("chair", unknown, data).metrics
    assert score("chair", [unknown, known], data).metrics["truncated"].values == {"unknown": None, "known": 1}


def test_evaluate_saves_truncation_for_rescoring(get_tiny_model, data_file, tmp_path):
    image = json.loads(data_file.read_text().splitlines()[0])["image"]
    data = write_json_lines(tmp_path / "data.jsonl", [{"image": image, "question": "What is it?"}])
    options = {"images": data_file.parent, "max_new_tokens": 2, "out": tmp_path / "run"}
    result = evaluate("mhumaneval", get_tiny_model("llava"), data, **options)
    for comparison in (result.comparison, score("mhumaneval", result.folder, data)):
        assert get_first_arm_values(comparison)["truncated"] == 1
