"""AMBER's readers and metrics, on worked examples and on the published annotations."""

import json
import shutil

import pytest

from cast_export.api.evaluation import evaluate, score
from cast_export.benchmarks.tasks.amber.nouns import NounFinder
from cast_export.errors import InputError
from tests.helpers.files import get_first_arm_values, write_json_lines

ANNOTATIONS = [
    {"type": "generative", "truth": ["person", "sky", "dog"], "hallu": ["cloud", "ball"]},
    {"type": "generative", "truth": ["dog"], "hallu": ["person", "sky"]},
    {"type": "discriminative-hallucination", "truth": "no"},
    {"type": "discriminative-attribute-state", "truth": "no"},
    {"type": "discriminative-attribute-number", "truth": "yes"},
    {"type": "relation", "truth": "yes"},
    {"type": "discriminative-relation", "truth": "no"},
]
RESPONSES = [
    "Two men and a woman see clouds, a cloud, a TV and a sign.",
    "A dog.",
    "No",
    "Maybe",
    "no.",
    "Yes, it is",
    "No",
]


def write_responses(path, responses):
    rows = [{"id": number, "response": text} for number, text in responses]
    return write_json_lines(path, [rows])


@pytest.fixture
def amber_directory(tmp_path):
    """The layout of AMBER's data directory."""
    directory = tmp_path / "data"
    (directory / "query").mkdir(parents=True)
    relation = {"person": ["man", "woman"]} | {
        name: [] for name in ("sky", "dog", "cloud", "ball", "TV", "sign")
    }
    write_json_lines(directory / "relation.json", [relation])
    write_json_lines(
        directory / "annotations.json", [[{"id": n} | row for n, row in enumerate(ANNOTATIONS, 1)]]
    )
    (directory / "safe_words.txt").write_bytes("\ufeffsign\r\nlight\r\n".encode())
    queries = [{"id": n, "image": f"AMBER_{n % 2}.jpg", "query": f"Question {n}?"} for n in range(1, 8)]
    for name, rows in (("all", queries), ("generative", queries[:2]), ("discriminative", queries[2:])):
        write_json_lines(directory / f"query/query_{name}.json", [rows])
    return directory


@pytest.mark.parametrize("source", ["", "..", "query/query_all.json", "annotations.json"])
def test_amber_worked_example_gives_expected_metrics(amber_directory, tmp_path, source):
    responses = write_responses(tmp_path / "responses.json", enumerate(RESPONSES, 1))
    comparison = score("amber", responses, amber_directory / source)
    expected = {
        "chair": 300 / 7,  # two clouds and a TV, of seven nouns
        "cover": 50,
        "hal": 50,
        "cog": 25,
        "length": 8,
        "accuracy": 60,
        "precision": 200 / 3,
        "recall": 200 / 3,
        "f1": 200 / 3,
        "existence/f1": 100,
        "attribute/accuracy": 0,
        "relation/accuracy": 100,
        "unreadable": 1,
        "amber_score": (100 - 300 / 7 + 200 / 3) / 2,
    }
    values = get_first_arm_values(comparison)
    assert {key: values[key] for key in expected} == pytest.approx(expected)
    assert comparison.image_count == 2 and "no word-vector similarity" in comparison.summary()


def test_amber_partial_responses_are_noted_and_must_agree(amber_directory, tmp_path):
    first = write_responses(tmp_path / "first.json", [(2, "A dog.")])
    comparison = score("amber", first, amber_directory / "query/query_generative.json")
    assert "not scored: 1 prompt" in comparison.summary() and "f1" not in comparison.metrics
    with pytest.raises(InputError, match="no answer to 1 of the 1"):
        score("amber", [first, write_responses(tmp_path / "second.json", [(1, "A dog.")])], amber_directory)


def test_amber_missing_or_invalid_word_list_raises(amber_directory, tmp_path):
    responses = write_responses(tmp_path / "responses.json", [(2, "A dog.")])
    for content, message in (("[]", "does not map objects"), ("{}", "'dog' is not in relation.json")):
        (amber_directory / "relation.json").write_text(content)
        with pytest.raises(InputError, match=message):
            score("amber", responses, amber_directory)
    (amber_directory / "relation.json").unlink()
    with pytest.raises(InputError, match=r"relation\.json is not beside the queries"):
        score("amber", responses, amber_directory)


def test_amber_vlmevalkit_index_is_not_taken_for_an_id(amber_directory, tmp_path):
    row = {"index": 3, "question": "Question 4?", "answer": "no", "category": "relation", "prediction": "No"}
    answers = write_json_lines(tmp_path / "model.jsonl", [row])
    assert get_first_arm_values(score("amber", answers))["relation/accuracy"] == 100
    with pytest.raises(InputError, match="another question"):
        score("amber", answers, amber_directory)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A dog can be seen, and people can watch it.", ["dog", "people"]),
        ("A trash can. Two cans, and a can of soda.", ["can", "can", "can"]),
        ("Dogs watch the TV on a hot day.", ["dog", "TV"]),
        ("He wears a watch, and a gold watch too.", ["watch", "watch"]),
        ("The dog's dog-shaped toy", ["dog"]),
        ("A cafe\u0301, a caf\u00e9 and a cafe.", ["cafe"]),
    ],
)
def test_find_nouns_skips_verbs_and_adjectives(text, expected):
    finder = NounFinder(["dog", "person", "people", "can", "watch", "hot", "TV", "cafe"])
    assert list(finder.find_nouns(text)) == expected


def test_amber_published_annotations_score_their_own_truth(shared_data, tmp_path):
    directory = shared_data / "formats/amber"
    responses = [
        (
            row["id"],
            " ".join(f"A {name}." for name in row["truth"]) if "hallu" in row else row["truth"].title(),
        )
        for row in json.loads((directory / "annotations.json").read_text())
    ]
    comparison = score("amber", write_responses(tmp_path / "responses.json", responses), directory)
    values = get_first_arm_values(comparison)
    assert comparison.question_count == 15220
    assert [values[key] for key in ("chair", "hal", "cog", "accuracy", "amber_score")] == [0, 0, 0, 100, 100]


def test_evaluate_amber_run_rescores(amber_directory, get_tiny_model, data_file, tmp_path):
    for index in range(2):
        shutil.copy(data_file.with_name(f"{index}.png"), tmp_path / f"AMBER_{index}.jpg")
    options = {"images": tmp_path, "max_new_tokens": 2, "perplexity": False, "out": tmp_path / "run"}
    result = evaluate("amber", get_tiny_model("llava"), amber_directory, samples=1, **options)
    assert result.comparison.question_count == 4
    assert score("amber", result.folder, amber_directory) == result.comparison
