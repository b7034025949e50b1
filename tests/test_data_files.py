"""Data files give the same samples in every supported format, and invalid ones raise `InputError`."""

import base64
import csv
import io
import json
import unicodedata

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from cast_export.datasets import ImageFile, make_object_questions, read_dataset
from cast_export.datasets.rows import Row
from cast_export.errors import InputError

ROWS = [
    {"image": "café au lait.jpg", "question": 'Why, "really"; now?', "objects": ["cup", "dining table"]},
    {"image": "000000000042.jpg", "question": "Is <image> a tag?", "objects": ["cat"]},
]


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mes données")
    for row, color in zip(ROWS, ("red", "blue"), strict=True):
        Image.new("RGB", (16, 8), color).save(directory / row["image"])
    return directory


@pytest.fixture
def read_content(image_directory, tmp_path):
    def read_content(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_dataset(tmp_path / name, image_directory, **options)

    return read_content


def summarize_samples(dataset):
    return [(sample.image.key, sample.question, sample.objects) for sample in dataset.samples]


@pytest.fixture
def expected_samples(image_directory):
    return [
        (ImageFile(image_directory / row["image"]).key, row["question"], set(row["objects"])) for row in ROWS
    ]


def format_jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def format_delimited(
    delimiter=",", format_objects="; ".join, header=("image", "question", "objects"), format_image=str
):
    text = io.StringIO()
    cells = [(format_image(row["image"]), row["question"], format_objects(row["objects"])) for row in ROWS]
    csv.writer(text, delimiter=delimiter).writerows([header, *cells])
    return text.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.jsonl", format_jsonl(ROWS)),
        ("lines.json", "\ufeff" + format_jsonl(ROWS).replace("\n", "\r\n\r\n")),
        ("powershell.jsonl", format_jsonl(ROWS).encode("utf-16")),
        ("array.JSON", json.dumps(ROWS, indent=2)),
        ("wrapped.json", json.dumps({"version": 1, "data": ROWS})),
        (
            "cases.jsonl",
            format_jsonl(ROWS).replace('"image"', '"Image"').replace("dining table", " Dining_Table"),
        ),
        ("commas.csv", format_delimited(format_objects=", ".join)),
        ("excel.csv", "\ufeffsep=;\r\n" + format_delimited(";") + ";;\r\n"),
        (
            "title.csv",
            "My images, and a question\n\n" + format_delimited(header=("File Name", " QUESTION", "Objects")),
        ),
        ("python.tsv", format_delimited("\t", repr)),
        ("numpy.csv", format_delimited(format_objects=lambda names: str(np.array(names)))),
        ("json.csv", format_delimited(format_objects=json.dumps)),
        ("macos.csv", format_delimited(format_image=lambda name: unicodedata.normalize("NFD", name).upper())),
        ("windows.csv", format_delimited(format_image=lambda name: f".\\{name}")),
        (
            "prefix.csv",
            format_delimited(format_image=lambda name: name.replace("000000", "COCO_val2014_000000", 1)),
        ),
    ],
)
def test_read_dataset_format_variants_give_same_samples(read_content, expected_samples, name, content):
    assert summarize_samples(read_content(name, content)) == expected_samples


def test_read_dataset_llava_conversation_gives_first_question_without_tag(read_content, caplog):
    turns = [{"from": "human", "value": "<image>\nWhy?"}, {"from": "gpt", "value": "Because."}]
    rows = [{"id": 1, "conversations": turns}, {"id": 2, "image": ROWS[1]["image"], "conversations": turns}]
    assert [sample.question for sample in read_content("llava.json", json.dumps(rows)).samples] == ["Why?"]
    assert "entry 1" in caplog.text


def test_read_dataset_coco_instances_merge_with_adjacent_captions(read_content, tmp_path):
    images = [{"id": 42, "file_name": "COCO_val2014_000000000042.jpg"}]
    captions = {"images": images, "annotations": [{"image_id": 42, "caption": "Two men on a sofa."}]}
    assert read_content("captions_val.json", json.dumps(captions)).samples[0].objects == {"person", "couch"}
    instances = {"images": images, "annotations": [{"image_id": 42, "category_id": 17}]}
    instances["categories"] = [{"id": 17, "name": "cat"}]
    assert read_content("instances_val.json", json.dumps(instances)).samples[0].objects == {
        "person",
        "couch",
        "cat",
    }


def test_read_dataset_pope_file_labels_only_queried_objects(read_content):
    queries = [(0, "a cup", "Yes"), (0, "a cat", "no"), (1, "a cat", "yes"), (1, "an apple", "YES")]
    rows = [
        {"image": ROWS[index]["image"], "text": f"Is there {name} in the image?", "label": label}
        for index, name, label in queries
    ]
    samples = read_content("pope.json", format_jsonl(rows)).samples
    assert [sample.objects for sample in samples] == [{"cup"}, {"cup"}, {"cat", "apple"}, {"cat", "apple"}]
    assert [(question.name, question.present) for question in make_object_questions(samples, "random")] == [
        ("cup", True),
        ("cat", False),
    ]


def test_read_dataset_parquet_and_hub_layouts_give_same_samples(image_directory, expected_samples, tmp_path):
    import datasets

    names = datasets.ClassLabel(names=["cat", "cup", "dining table"])
    features = datasets.Features(
        image=datasets.Image(), question=datasets.Value("string"), objects=datasets.List(names)
    )
    embedded = [
        row | {"image": {"bytes": (image_directory / row["image"]).read_bytes(), "path": None}}
        for row in ROWS
    ]
    table = datasets.Dataset.from_list(embedded, features=features)
    table.save_to_disk(tmp_path / "saved")
    for split in ("train", "test"):
        table.to_parquet(tmp_path / f"repository/data/{split}-00000-of-00001.parquet")
    for data in ("saved", "repository:test", "repository/data/test-00000-of-00001.parquet"):
        assert summarize_samples(read_dataset(tmp_path / data)) == expected_samples
    with pytest.raises(InputError, match="has the splits"):
        read_dataset(tmp_path / "repository")
    datasets.Dataset.from_list(ROWS).to_parquet(tmp_path / "names.parquet")
    assert summarize_samples(read_dataset(tmp_path / "names.parquet", image_directory)) == expected_samples


def test_read_dataset_base64_image_is_decoded(read_content, image_directory, expected_samples):
    encoded = base64.b64encode((image_directory / ROWS[0]["image"]).read_bytes()).decode()
    assert (
        summarize_samples(read_content("inline.jsonl", format_jsonl([ROWS[0] | {"image": encoded}])))
        == expected_samples[:1]
    )


def test_read_dataset_directory_skips_system_files(tmp_path):
    (tmp_path / "nested").mkdir()
    for name in ("B.JPG", "nested/a.webp"):
        Image.new("RGB", (4, 4)).save(tmp_path / name)
    for name in (".DS_Store", "._B.JPG", "Thumbs.db"):
        (tmp_path / name).write_text("metadata")
    dataset = read_dataset(tmp_path)
    assert [(sample.image.name, sample.objects) for sample in dataset.samples] == [
        ("B.JPG", None),
        ("a.webp", None),
    ]
    assert dataset.name == tmp_path.name


def test_read_dataset_sample_limit_ignores_later_missing_images(read_content, expected_samples):
    assert (
        summarize_samples(
            read_content("some.jsonl", format_jsonl([*ROWS, {"image": "missing.jpg"}]), samples=2)
        )
        == expected_samples
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.jsonl",
            format_jsonl([ROWS[0], {"image": "missing.jpg"}]),
            r"a\.jsonl, line 2: the image missing\.jpg is not in",
        ),
        ("a.jsonl", '\n{"image": "x.jpg"\n' + format_jsonl(ROWS), "line 2: this is not valid JSON"),
        ("a.jsonl", format_jsonl([{"picture": "x.jpg"}]), "`image` is missing.*picture"),
        ("a.jsonl", format_jsonl([ROWS[0] | {"objects": [3]}]), "must contain names"),
        ("a.jsonl", format_jsonl([ROWS[0] | {"question": "?" * 20_001}]), "over 20,000 characters"),
        ("a.jsonl", format_jsonl([{"image": ["a.jpg", "b.jpg"]}]), "one image per row"),
        (
            "a.jsonl",
            format_jsonl([ROWS[0] | {"conversations": [{"from": "gpt", "value": "Hi"}]}]),
            "no user turn",
        ),
        ("a.csv", "image,conversations\n000000000042.jpg,Why?\n", "line 2: `conversations` has no user turn"),
        ("a.jsonl", "", "has no rows"),
        ("a.csv", "image,objects\n000000000042.jpg,cat,dog\n", "line 2: there are more cells"),
        ("a.csv", 'image,question\n000000000042.jpg,"Why\n000000000042.jpg,How\n', "line 2.*quotation"),
        ("a.csv", "000000000042.jpg,cat\n", "no header"),
        ("a.csv", format_delimited().encode("cp1252"), "line 2: this is not UTF-8"),
        ("a.parquet", "not parquet", "as Parquet"),
        ("a.xlsx", "PK", "as a spreadsheet"),
        ("a.docx", "PK", "Give a .jsonl"),
    ],
)
def test_read_dataset_invalid_input_reports_location_and_cause(read_content, name, content, message):
    with pytest.raises(InputError, match=message):
        read_content(name, content)


def test_read_dataset_corrupt_images_are_all_reported(tmp_path):
    Image.effect_noise((256, 256), 50).save(tmp_path / "partial.jpg")
    (tmp_path / "partial.jpg").write_bytes((tmp_path / "partial.jpg").read_bytes()[:2000])
    (tmp_path / "text.png").write_text("no image")
    Image.new("1", (11_000, 11_000)).save(tmp_path / "huge.png")
    (tmp_path / "data.csv").write_text("image\npartial.jpg\ntext.png\nhuge.png\n")
    with pytest.raises(
        InputError, match=r"(?s)line 2.*truncated.*line 3.*not an image.*line 4.*million pixels"
    ):
        read_dataset(tmp_path / "data.csv")


def make_transparent_palette_image():
    image = Image.new("P", (4, 4))
    image.info["transparency"] = 0
    return image


@pytest.mark.parametrize(
    ("name", "image", "color"),
    [
        ("gray.png", Image.new("L", (4, 4), 100), (100, 100, 100)),
        ("deep.png", Image.new("I;16", (4, 4), 100 * 257), (100, 100, 100)),
        ("float.tiff", Image.new("F", (4, 4), 0.4), (102, 102, 102)),
        ("print.jpg", Image.new("CMYK", (4, 4), (0, 255, 255, 0)), (255, 0, 0)),
        ("clear.png", Image.new("RGBA", (4, 4), (0, 0, 0, 0)), (255, 255, 255)),
        ("clear.gif", make_transparent_palette_image(), (255, 255, 255)),
        ("web.webp", Image.new("RGB", (4, 4), (0, 0, 255)), (0, 0, 255)),
    ],
)
def test_image_file_any_mode_converts_to_rgb(tmp_path, name, image, color):
    image.save(tmp_path / name)
    decoded_image = ImageFile(tmp_path / name).open()
    assert decoded_image.mode == "RGB"
    assert decoded_image.getpixel((1, 1)) == pytest.approx(color, abs=2)


def test_image_file_exif_orientation_is_applied(tmp_path):
    image, exif = Image.new("RGB", (32, 16)), Image.Exif()
    image.paste("white", (0, 0, 16, 16))
    exif[0x0112] = 6
    image.save(tmp_path / "phone.jpg", exif=exif)
    upright = ImageFile(tmp_path / "phone.jpg").open()
    assert upright.size == (16, 32) and min(upright.getpixel((8, 4))) > 240


_WORDS = st.sampled_from(
    ["image", "objects", "label", "text", "conversations", "images", "annotations", "42", "yes"]
)
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6) | _WORDS,
    lambda children: st.lists(children, max_size=3) | st.dictionaries(_WORDS, children, max_size=4),
    max_leaves=8,
)
_FILES = (
    st.tuples(st.just("json"), _VALUES.map(json.dumps))
    | st.tuples(
        st.just("json"), st.dictionaries(_WORDS, _VALUES).map(lambda row: json.dumps({"image": 42} | row))
    )
    | st.tuples(st.just("csv"), st.text('42,;"\n\r\x00/ a', max_size=20).map("image,objects\n".__add__))
)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(_FILES)
def test_read_dataset_arbitrary_file_returns_samples_or_raises_input_error(image_directory, file):
    path = image_directory / f"any.{file[0]}"
    path.write_text(file[1])
    try:
        assert read_dataset(path).samples
    except InputError as error:
        assert path.name in str(error)


def test_row_labels_with_period_or_full_width_letters_are_normalized():
    assert Row({"objects": "Cat, \uff44\uff4f\uff47, dining table."}, "").parse_labels("objects") == {
        "cat",
        "dog",
        "dining table",
    }
