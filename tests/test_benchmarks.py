"""Scorers against published results and worked examples, and the paired comparison."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from cast_export.api.evaluation import evaluate, score
from cast_export.benchmarks import Answer, Chair, Comparison, Pope, compare_answers
from cast_export.benchmarks.inputs import BenchmarkInputs
from cast_export.benchmarks.registry import find_benchmark, read_benchmark
from cast_export.benchmarks.results import AnswerRow, load_saved_answers
from cast_export.benchmarks.tasks.choice import parse_choice
from cast_export.benchmarks.tasks.closed import matches_reference
from cast_export.benchmarks.tasks.controls import is_correct
from cast_export.benchmarks.tasks.pope import apply_threshold, is_yes_answer
from cast_export.datasets import ControlQuestion, ObjectQuestion, Sample, make_control_questions
from cast_export.datasets.image_lookup import ImageName
from cast_export.errors import InputError
from cast_export.record import Record
from tests.helpers.files import get_first_arm_values, write_json_lines

RELEASE_DIRECTORY = Path(__file__).parent / "stored/0.1.0"


def make_image(number):
    return ImageName(f"{number}.jpg", str(number))


def test_pope_published_answers_match_published_metrics(shared_data):
    directory = shared_data / "scorers/pope"
    values = get_first_arm_values(score("pope", directory / "answers.jsonl", directory / "questions.json"))
    assert (values["accuracy"], values["f1"]) == pytest.approx((85.50, 84.46), abs=0.005)


@pytest.mark.parametrize(("synonyms", "tolerance"), [("synonyms.txt", 0.3), (None, 0.5)])
def test_chair_published_captions_match_published_metrics(shared_data, synonyms, tolerance):
    directory = shared_data / "scorers/chair"
    comparison = score(
        "chair",
        directory / "captions.jsonl",
        directory / "truth.jsonl",
        synonyms=synonyms and directory / synonyms,
    )
    assert get_first_arm_values(comparison)["chair_s"] == pytest.approx(44.6, abs=1.0)
    assert get_first_arm_values(comparison)["chair_i"] == pytest.approx(12.8, abs=tolerance)
    assert f"Vocabulary: {synonyms or 'built-in'}." in comparison.notes


def test_mme_published_answers_match_published_metrics(shared_data):
    values = get_first_arm_values(score("mme", shared_data / "scorers/mme"))
    published = {
        "perception": 963.61,
        "cognition": 249.64,
        "existence": 185,
        "count": 88.33,
        "position": 63.33,
        "color": 75,
    }
    assert {key: values[key] for key in published} == pytest.approx(published, abs=0.005)


@pytest.mark.parametrize(
    ("name", "file", "item_count", "text_only_count"),
    [
        ("mmhal", "mmhal_template.json", 96, 0),
        ("hallusionbench", "hallusionbench.json", 1129, 178),
        ("hallusionbench", "hallusionbench_result_sample.json", 254, 43),
        ("gavie", "gavie_evaluation_set.json", 1000, 0),
        ("mhumaneval", "llava_qa90_questions.jsonl", 90, 0),
    ],
)
def test_read_benchmark_official_file_yields_all_items(shared_data, name, file, item_count, text_only_count):
    items = read_benchmark(
        find_benchmark(name), BenchmarkInputs((shared_data / "formats" / file,), open_images=False)
    ).items
    assert (len(items), sum(item.image is None for item in items)) == (item_count, text_only_count)


def test_pope_three_splits_request_each_image_once(shared_data):
    files = tuple(sorted((shared_data / "pope").glob("official_subset_*.json")))
    benchmark = read_benchmark(
        Pope, BenchmarkInputs(files, shared_data / "coco/images", samples=5, device="cpu")
    )
    assert len(benchmark.items) == 90 and len(benchmark.make_requests()) == 5
    assert all(
        len(set(request.prompts)) == len(request.prompts) <= 12 for request in benchmark.make_requests()
    )
    assert {item.split for item in benchmark.items} == {"random", "popular", "adversarial"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("No, none.", False),
        ("There is not one", False),
        ("Yes. There is no cat", True),
        ("NO", True),
        ("", True),
    ],
)
def test_is_yes_answer_edge_cases_follow_official_rule(text, expected):
    assert is_yes_answer(text) == expected


def make_random_pope(image_count=60, repeat_count=1):
    rng = np.random.default_rng(0)
    present = rng.random(image_count * 4) < 0.5
    margins = np.round(present + rng.normal(size=len(present)), 1) + 2
    questions = [ObjectQuestion(make_image(n // 4), "abcd"[n % 4], bool(p)) for n, p in enumerate(present)]
    return Pope.from_objects(questions * repeat_count), [
        Answer("Yes", margin) for margin in margins
    ] * repeat_count


def test_auc_per_object_offset_lowers_overall_but_not_within_class():
    pope, answers = make_random_pope()
    offset = [Answer("Yes", answer.yes_margin + 8 * (n % 4)) for n, answer in enumerate(answers)]
    comparison = compare_answers(pope, {"a": answers, "b": offset})
    assert comparison.value("auc", "a") == pytest.approx(
        100 * roc_auc_score(pope.present, [a.yes_margin for a in answers])
    )
    assert comparison.metrics["auc"].get_verdict("b") == "worse"
    assert comparison.difference("auc_within_class", "b") == pytest.approx((0, 0, 0))


def test_find_best_threshold_random_margins_maximizes_accuracy():
    pope, answers = make_random_pope()

    def compute_accuracy(threshold):
        return get_first_arm_values(compare_answers(pope, {"a": apply_threshold(answers, threshold)}))[
            "accuracy"
        ]

    assert (
        compute_accuracy(pope.find_best_threshold(answers))
        == max(map(compute_accuracy, np.arange(-2, 7, 0.1) + 0.05))
        > compute_accuracy(0)
    )


def test_interval_repeated_questions_matches_paired_per_image_estimate():
    def compute_difference(repeat_count):
        pope, answers = make_random_pope(repeat_count=repeat_count)
        return compare_answers(pope, {"a": answers, "b": apply_threshold(answers, 2.5)}).difference(
            "accuracy", "b"
        )

    pope, answers = make_random_pope()
    gains = (np.array([a.yes_margin > 2.5 for a in answers]) == pope.present) * 1.0 - pope.present
    image_gains = 100 * gains.reshape(-1, 4).mean(axis=1)
    half_width = 1.96 * image_gains.std() / len(image_gains) ** 0.5
    assert compute_difference(1) == pytest.approx(
        image_gains.mean() + np.array([0, -half_width, half_width]), abs=half_width / 10
    )
    # Repeated questions add no independent evidence.
    assert compute_difference(5) == pytest.approx(compute_difference(1))


def test_comparison_undefined_metrics_round_trip_through_json():
    pope, answers = make_random_pope()
    comparison = compare_answers(pope, {"a|b": answers, "never": [Answer("No")] * len(answers)})
    assert comparison.value("precision", "never") is None and comparison.value("auc", "never") is None
    assert Comparison.from_dict(json.loads(json.dumps(comparison.as_dict(), allow_nan=False))) == comparison
    assert "a\\|b" in comparison.table()


def test_chair_repeated_mentions_count_and_unsure_are_skipped():
    samples = [
        Sample(make_image(1), objects=frozenset({"person", "dog"}), unsure=frozenset({"car"})),
        Sample(make_image(2), objects=frozenset({"cat", "bed"})),
    ]
    answers = [Answer("A man and a woman by a car."), Answer("A kitten, a dog and a puppy.")]
    expected = {"chair_s": 50, "chair_i": 40, "recall": 50, "length": 7.5, "repetition": 0}
    assert get_first_arm_values(compare_answers(Chair(samples), {"a": answers})) == expected


def test_repetition_repeated_sentence_equals_duplicate_4gram_fraction():
    samples = [Sample(make_image(number), objects=frozenset({"cat"})) for number in range(3)]
    answers = [Answer("The cat is grey.\nThe cat is grey."), Answer("A cat."), Answer("")]
    values = get_first_arm_values(compare_answers(Chair(samples), {"a": answers}))
    assert values["repetition"] == pytest.approx(100 * (1 / 5) / 3, abs=0.01)


def test_chair_custom_labels_scores_only_their_classes():
    samples = [
        Sample(make_image(n), objects=frozenset({name})) for n, name in enumerate(("forklift", "pallet"))
    ]
    values = get_first_arm_values(
        compare_answers(Chair(samples), {"a": [Answer("A man drives forklifts.")] * 2})
    )
    assert (values["chair_s"], values["chair_i"], values["recall"]) == (50, 50, 50)


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        ("How many days are in a week?", "One week has seven days.", True),
        ("How many days are in a week?", "A week has 4 weeks, so 4 x 7 =", False),
        ("What is 2 + 3?", "2 + 3 = 5", True),
        ("What is 2 + 3?", "2 + 3 = 6, not 5", False),
        ("What color is coal?", "Brown or black.", False),
        ("What is the opposite of big?", "Little.", True),
    ],
)
def test_controls_text_only_question_scores_first_candidate(prompt, text, expected):
    (question,) = (question for question in make_control_questions(100) if question.prompt == prompt)
    assert is_correct(question, text) == expected


def test_short_answer_parsers_ambiguous_text_is_incorrect():
    question = ControlQuestion(None, "colour", "?", ("red",), ("red", "blue"))
    assert [is_correct(question, text) for text in ("It is Red.", "blue, red", "bored")] == [
        True,
        False,
        False,
    ]
    assert [matches_reference("Left", text) for text in ("The left side.", "left or right", "right")] == [
        True,
        False,
        False,
    ]
    assert (
        matches_reference("2", "Two.")
        and not matches_reference("2", "2.5")
        and not matches_reference("no", "Not sure")
    )
    options = {"A": "cat", "B": "dog"}
    texts = ("B", "(a)", "B. cat", "Answer: B", "A dog sits.", "cat or dog", "C")
    assert [parse_choice(text, options) for text in texts] == ["B", "A", "B", "B", "B", None, None]


def test_mmbench_rotated_rows_give_circular_and_category_accuracy(tmp_path):
    image = "/9j/" + "A" * 80
    (tmp_path / "dev.tsv").write_text(
        "index\tquestion\thint\tA\tB\tC\tanswer\tcategory\timage\n"
        f"1\tWhich?\t\tx\ty\t\tA\tocr\t{image}\n1000001\tWhich?\t\ty\tx\t\tB\tocr\t1\n"
        f"2\tWhat?\tLook.\tp\tq\tr\tC\tscene\t{image}BBBB\n"
    )
    answers = write_json_lines(
        tmp_path / "a.jsonl", [{"index": n, "prediction": "A"} for n in (1, 1000001, 2)]
    )
    values = get_first_arm_values(score("mmbench", answers, tmp_path / "dev.tsv"))
    assert (values["accuracy"], values["circular_accuracy"], values["ocr/accuracy"]) == (50, 0, 100)
    with pytest.raises(InputError, match="against itself"):
        score("mmbench", tmp_path / "dev.tsv", tmp_path / "dev.tsv")
    assert (
        get_first_arm_values(score("mmbench", answers, tmp_path / "dev.tsv", category="OCR"))["accuracy"]
        == 100
    )


def test_mme_two_runs_in_one_directory_raise(tmp_path):
    for run, answer in (("first", "yes"), ("second", "no")):
        (tmp_path / run).mkdir()
        (tmp_path / run / "count.txt").write_bytes(
            f"\ufeff1.jpg\tOne?\tYes\t{answer}\r\n\r\n1.jpg\tTwo?\tNo\tno".encode()
        )
    assert get_first_arm_values(score("mme", tmp_path / "first"))["count"] == 200
    with pytest.raises(InputError, match="more than one count"):
        score("mme", tmp_path)
    (tmp_path / "first" / "color.txt").touch()
    with pytest.raises(InputError, match=r"color\.txt is empty"):
        score("mme", tmp_path / "first")


def test_vqa_rad_mixed_rows_keeps_closed_test_questions(tmp_path):
    row_types = [
        ("test_para", "CLOSED "),
        ("test_freeform", "CLOSED"),
        ("test_freeform", "OPEN"),
        ("freeform", "CLOSED"),
    ]
    rows = [
        {
            "qid": n,
            "image_name": "s.jpg",
            "question": "Is it?",
            "answer": "Yes",
            "phrase_type": phrase_type,
            "answer_type": answer_type,
        }
        for n, (phrase_type, answer_type) in enumerate(row_types)
    ]
    answers = write_json_lines(
        tmp_path / "a.jsonl", [{"qid": 1, "text": "No."}, {"qid": 0, "text": "yes, it is"}]
    )
    comparison = score("vqa-rad", answers, write_json_lines(tmp_path / "rad.json", rows))
    assert (comparison.question_count, get_first_arm_values(comparison)["accuracy"]) == (2, 50)


QUESTIONS = [
    {"question_id": 1, "image": "1.jpg", "text": "Is there a cat in the image?", "label": "yes"},
    {"question_id": 2, "image": "1.jpg", "text": "Is there a dog in the image?", "label": "no"},
]
YES_ROW, NO_ROW = {"question_id": 1, "text": "Yes"}, {"question_id": 2.0, "text": "No"}


@pytest.mark.parametrize(
    "rows", [[NO_ROW, YES_ROW], [{"question": q["text"], "answer": q["label"]} for q in QUESTIONS]]
)
def test_match_answers_with_or_without_ids_pairs_rows(tmp_path, rows):
    comparison = score(
        "pope", write_json_lines(tmp_path / "a.jsonl", rows), write_json_lines(tmp_path / "q.json", QUESTIONS)
    )
    assert get_first_arm_values(comparison)["accuracy"] == 100


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([YES_ROW], "no answer to 1 of the 2"),
        ([YES_ROW, NO_ROW, NO_ROW], "line 3: 2 is answered twice"),
        ([{"answer": "Yes"}], "without ids"),
        (
            [YES_ROW, NO_ROW | {"prompt": "Is there a bus in the image?"}],
            "line 2: this answers another question",
        ),
        ([YES_ROW, NO_ROW | {"image": "2.jpg"}], "another question"),
        (QUESTIONS, "no answers"),
    ],
)
def test_match_answers_mismatched_rows_raise(tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        score(
            "pope",
            write_json_lines(tmp_path / "a.jsonl", rows),
            write_json_lines(tmp_path / "q.json", QUESTIONS),
        )


def test_score_pope_file_imports_no_model_libraries(tmp_path):
    files = (
        write_json_lines(tmp_path / "a.jsonl", [YES_ROW, NO_ROW]),
        write_json_lines(tmp_path / "q.json", QUESTIONS),
    )
    code = (
        "import sys; from cast_export.api.evaluation import score; "
        "score('pope', *sys.argv[1:]); print(*sys.modules)"
    )
    modules = subprocess.run(
        [sys.executable, "-c", code, *files], capture_output=True, check=True, text=True
    ).stdout
    assert not {"torch", "transformers", "huggingface_hub", "openai", "pyarrow", "PIL"}.intersection(
        modules.split()
    )


def test_stored_run_from_release_opens_whole():
    directory = RELEASE_DIRECTORY / "pope"
    answer_files, run = load_saved_answers(Pope, [directory])
    assert run.to_dict() == Record.load(directory).details
    assert not run.model_extra and (run.sample_count, run.data_version) == (3, 1)
    assert list(answer_files) == ["tiny-llava", "fitted"]
    for answer_file in answer_files.values():
        lines = answer_file.path.read_text().splitlines()
        rows = [AnswerRow.model_validate_json(line) for line in lines]
        assert len(rows) == 16 and not any(row.model_extra for row in rows)
        assert [json.dumps(row.to_dict()) for row in rows] == lines
    results = (directory / "results.json").read_text()
    comparison = Comparison.model_validate_json(results)
    assert not comparison.model_extra and not any(m.model_extra for m in comparison.metrics.values())
    assert json.dumps(comparison.as_dict(), indent=2) + "\n" == results
    estimate, low, high = difference = comparison.difference("auc", "fitted")
    assert (difference.estimate, difference.low, difference.high) == (estimate, low, high)
    assert difference == pytest.approx((4.6875, 0, 100 / 9))


def test_score_stored_run_from_release_reproduces_its_results():
    stored = json.loads((RELEASE_DIRECTORY / "pope/results.json").read_text())
    comparison = score("pope", RELEASE_DIRECTORY / "pope", RELEASE_DIRECTORY / "photos.jsonl")
    assert list(comparison.metrics) == [*stored["metrics"], "unreadable"]
    for key, metric in stored["metrics"].items():
        assert comparison.metrics[key].values == pytest.approx(metric["values"])
    del comparison.metrics["unreadable"]
    assert comparison.table() == Comparison.from_dict(stored).table()


def test_comparison_invalid_stored_value_raises_with_its_key():
    stored = json.loads((RELEASE_DIRECTORY / "pope/results.json").read_text())
    del stored["metrics"]["auc"]["differences"]["fitted"]["estimate"]
    with pytest.raises(InputError, match=r"metrics\.auc\.differences\.fitted"):
        Comparison.from_dict(stored)


def test_score_extra_answers_and_unanswered_images_are_noted(tmp_path):
    answers = write_json_lines(tmp_path / "a.jsonl", [YES_ROW, NO_ROW, {"question_id": 3, "text": "No"}])
    comparison = score("pope", answers, write_json_lines(tmp_path / "q.json", QUESTIONS))
    assert comparison.notes == ("Not in the data, so not scored: 1 of a.jsonl's answers.",)
    captions = write_json_lines(tmp_path / "c.jsonl", [{"image_id": 0, "caption": "A cat."}])
    rows = [{"image": f"{index}.png", "objects": ["cat"]} for index in range(3)]
    data = write_json_lines(tmp_path / "data.jsonl", rows)
    assert "an answer: 2 images" in score("chair", captions, data).summary()
    assert "an answer" not in score("chair", captions, data, samples=1).summary()


def test_evaluate_threshold_data_adds_a_variant_and_rejects_overlap(get_tiny_model, data_file, tmp_path):
    rows = [json.loads(line) for line in data_file.read_text().splitlines()]
    test_data = write_json_lines(tmp_path / "test.jsonl", rows[:3])
    tuning_data = write_json_lines(tmp_path / "tuning.jsonl", rows[3:6])
    model = get_tiny_model("llava")
    options = {"images": data_file.parent, "splits": ["random"], "max_new_tokens": 1, "out": tmp_path / "run"}
    with pytest.raises(InputError, match=r"threshold_data=.* shares 3 images"):
        evaluate("pope", model, test_data, threshold_data=test_data, **options)
    comparison = evaluate("pope", model, test_data, threshold_data=tuning_data, **options).comparison
    assert comparison.arms == ("llava", "threshold shift")
    assert "Threshold shift: llava says yes above" in comparison.summary()
    assert score("pope", tmp_path / "run", test_data).metrics == comparison.metrics


@pytest.mark.parametrize(
    ("benchmark", "options", "message"),
    [
        ("chair", ["--split", "random"], "--split NAME does not apply to CHAIR"),
        ("pope", ["--judge-url", "x", "--judge-model", "m"], "--judge-url URL does not apply to POPE"),
        ("pope", [], "Give --data PATH"),
    ],
)
def test_score_command_invalid_option_names_its_flag(cli, tmp_path, benchmark, options, message):
    answers = write_json_lines(tmp_path / "a.jsonl", [YES_ROW])
    assert message in cli("score", benchmark, answers, *options, code=2).stderr
