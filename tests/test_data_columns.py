"""Label, caption and conversation columns are interpreted by their values."""

import json

import pytest
from PIL import Image

from cast_export.datasets import add_article, make_object_questions, read_dataset

QUESTION = "Which shelf is empty?"


@pytest.fixture
def read_samples(tmp_path):
    for index, name in enumerate(("a.png", "b.png")):
        Image.new("RGB", (8, 8), (index, 0, 0)).save(tmp_path / name)

    def read_samples(*rows, name="data.jsonl", **options):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return read_dataset(tmp_path / name, **options).samples

    return read_samples


@pytest.mark.parametrize("column", ["label", "Class", "tags", "categories", "category", "class_name"])
@pytest.mark.parametrize(
    "value",
    ["cat; dog", ["cat", "dog"], [{"name": "cat"}, {"name": "dog"}], "[{'label': 'cat'}, {'label': 'dog'}]"],
)
def test_label_column_supplies_objects(read_samples, caplog, column, value):
    assert read_samples({"image": "a.png", column: value})[0].objects == {"cat", "dog"}
    assert not caplog.text


@pytest.mark.parametrize(
    "fields",
    [
        {"label": 3},
        {"label": "yes", "question": "Is it red?"},
        {"label": "B", "question": QUESTION},
        {"category": "detail", "text": QUESTION},
        {"annotations": "A dog runs along the beach at sunset"},
        {"things": "cat"},
    ],
)
def test_column_without_object_names_is_reported(read_samples, caplog, fields):
    assert read_samples({"image": "a.png"} | fields)[0].objects is None
    assert f"columns are image, {', '.join(fields)}" in caplog.text


def test_second_label_column_is_reported(read_samples, caplog):
    assert read_samples({"image": "a.png", "objects": ["cat"], "tags": "outdoor"})[0].objects == {"cat"}
    assert "`tags` is 'outdoor'" in caplog.text


def test_rows_of_one_image_are_merged_before_sampling(read_samples):
    rows = [
        {"image": image, "class": name}
        for image, name in [("a.png", "cat"), ("b.png", "cow"), ("a.png", "dog")]
    ]
    assert [sample.objects for sample in read_samples(*rows, samples=1)] == [{"cat", "dog"}]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        *((value, set()) for value in ("none", "None.", ["NONE"], "(none)", "__background__", "no objects")),
        *((value, None) for value in ("N/A", "#N/A", ["n/a"], "NA", "null", "nan", "-")),
        ("cat, none, N/A", {"cat"}),
    ],
)
def test_placeholder_is_not_an_object_name(read_samples, value, expected):
    assert read_samples({"image": "a.png", "objects": value})[0].objects == expected


@pytest.mark.parametrize(
    ("name", "fields", "is_question"),
    [
        ("metadata.jsonl", {"text": "Two cats on a sofa"}, False),
        ("metadata.jsonl", {"prompt": "a photo of a cat"}, False),
        ("metadata.jsonl", {"text": QUESTION}, True),
        ("metadata.jsonl", {"text": "Count the pallets."}, True),
        ("metadata.jsonl", {"question": "A label is torn. Read it."}, True),
        ("data.jsonl", {"text": "A cat on a sofa."}, False),
        ("data.jsonl", {"text": "Lis le panneau."}, True),
        ("data.jsonl", {"question": "N/A"}, False),
    ],
)
def test_caption_is_not_a_question(read_samples, caplog, name, fields, is_question):
    (sample,) = read_samples({"image": "a.png"} | fields, name=name)
    assert sample.question == (next(iter(fields.values())) if is_question else None)
    assert ("not used as a question" in caplog.text) != is_question


def build_turns(*contents):
    return [
        {"role": "system", "content": "Be brief."},
        *({"role": "user", "content": item} for item in contents),
    ]


TEXT_PART = {"type": "text", "text": QUESTION, "image": None}


@pytest.mark.parametrize(
    "row",
    [
        {"images": ["a.png"], "messages": build_turns(f"<image>{QUESTION}")},
        {"images": '["a.png"]', "messages": json.dumps(build_turns(f"{QUESTION}\n<image>"))},
        {
            "images": ["a.png", "b.png"],
            "messages": build_turns("Hello", f"<image>{QUESTION}", "<image>And here?"),
        },
        {
            "images": [{"path": "a.png"}],
            "messages": build_turns([{"type": "image", "text": None}, TEXT_PART]),
        },
        {"image": "a.png", "prompt": build_turns([{"type": "image"}, TEXT_PART])},
        {"messages": build_turns([{"type": "image", "image": "a.png"}, TEXT_PART])},
        {
            "messages": build_turns(
                [TEXT_PART, {"type": "image_url", "image_url": {"url": "file:///old/a.png"}}]
            )
        },
        {"conversations": [{"from": "user", "value": f"Picture 1: <img>a.png</img>\n{QUESTION}"}]},
        {"images": ["a.png"], "texts": [{"user": QUESTION, "assistant": "The top one."}]},
        {"images": ["a.png"], "query": f"<image>{QUESTION}"},
    ],
)
def test_conversation_supplies_question_and_image(read_samples, row):
    (sample,) = read_samples(row)
    assert (sample.image.name, sample.question) == ("a.png", QUESTION)


def test_conversation_without_exactly_one_image_is_skipped(read_samples, caplog):
    rows = [
        {"images": images, "messages": build_turns("<image>" * len(images) + QUESTION)}
        for images in ([], ["a.png", "b.png"], ["b.png"])
    ]
    assert [sample.image.name for sample in read_samples(*rows)] == ["b.png"]
    assert "skipped, starting at" in caplog.text


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("People", "a person"),
        ("old people", "an old person"),
        ("pallets", "a pallet"),
        ("bottles of wine", "a bottle of wine"),
        ("safety goggles", "a pair of safety goggles"),
        ("stairs", "a set of stairs"),
        ("furniture", "any furniture"),
        ("uniform", "a uniform"),
        ("umbrella", "an umbrella"),
        ("skis", "a skis"),
    ],
)
@pytest.mark.parametrize("has_synonyms_file", [False, True])
def test_object_question_is_grammatical(read_samples, tmp_path, label, expected, has_synonyms_file):
    (tmp_path / "synonyms.txt").write_text(label)
    synonyms = tmp_path / "synonyms.txt" if has_synonyms_file else None
    rows = [{"image": "a.png", "objects": [label]}, {"image": "b.png", "objects": ["cat"]}]
    read_samples(*rows)
    dataset = read_dataset(tmp_path / "data.jsonl", synonyms=synonyms)
    question, *_ = make_object_questions(dataset.samples, "random", vocabulary=dataset.vocabulary)
    assert add_article(question.name) == expected
