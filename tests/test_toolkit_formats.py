"""Data files and answer logs in the layouts of lmms-eval and VLMEvalKit."""

import base64
import io

import pandas as pd
import pytest
from PIL import Image

from cast_export.api.evaluation import score
from cast_export.benchmarks.inputs import BenchmarkInputs
from cast_export.benchmarks.registry import find_benchmark, read_benchmark
from cast_export.datasets import read_dataset
from cast_export.datasets.readers import read_rows
from cast_export.errors import InputError
from tests.helpers.files import get_first_arm_values, write_json_lines

SPLITS = ("adversarial", "popular", "random")
POST_PROMPT = "\nAnswer the question using a single word or phrase."
# Only the adversarial negatives are answered incorrectly.
POPE_EXPECTED = {
    "accuracy": 250 / 3,
    "adversarial/accuracy": 50,
    "popular/accuracy": 100,
    "random/accuracy": 100,
}


def encode_png(shade):
    buffer = io.BytesIO()
    Image.new("L", (8, 8), shade).save(buffer, "PNG")
    return buffer.getvalue()


def encode_cell(shade):
    return base64.b64encode(encode_png(shade)).decode()


def write_table(path, rows):
    frame = pd.DataFrame(rows)
    if path.suffix == ".xlsx":
        frame.to_excel(path, index=False)
    elif path.suffix == ".parquet":
        path.parent.mkdir(parents=True, exist_ok=True)
        frame.to_parquet(path)
    else:
        frame.to_csv(path, sep="\t", index=False)
    return path


def write_predictions(path, rows, predictions):
    """Write VLMEvalKit's result: the data without `image`, and with `prediction`."""
    results = [row | {"prediction": text} for row, text in zip(rows, predictions, strict=True)]
    return write_table(path, [{key: row[key] for key in row if key != "image"} for row in results])


def read_items(name, path, **options):
    return read_benchmark(find_benchmark(name), BenchmarkInputs((path,), **options)).items


def assert_values(comparison, expected):
    values = get_first_arm_values(comparison)
    assert {key: values[key] for key in expected} == pytest.approx(expected)


def predict_pope(row):
    return "Yes" if row["answer"].lower() == "yes" or row["category"] == "adversarial" else "No"


@pytest.fixture
def vlmevalkit_pope():
    rows = []
    for shade in range(2):
        image_index = len(rows) + 1  # the first row refers forward to the second
        for name, category in zip(("cat", "dog", "car", "kite"), (",".join(SPLITS), *SPLITS), strict=True):
            rows.append(
                {
                    "index": len(rows),
                    "image": encode_cell(shade) if len(rows) == image_index else image_index,
                    "question": f"Is there a {name} in the image? Please answer yes or no.",
                    "answer": "Yes" if name == "cat" else "No",
                    "category": category,
                }
            )
    return rows


@pytest.fixture
def lmms_pope():
    """`question_id` restarts in each split, and the splits order their images differently."""
    rows = []
    for split, absent_name in zip(SPLITS, ("dog", "car", "kite"), strict=True):
        shades = (1, 0) if split == "popular" else (0, 1)
        questions = [(shade, name) for shade in shades for name in ("cat", absent_name)]
        for number, (shade, name) in enumerate(questions, 1):
            rows.append(
                {
                    "id": str(len(rows)),
                    "question_id": str(number),
                    "question": f"Is there a {name} in the image?",
                    "answer": "yes" if name == "cat" else "no",
                    "image": {"bytes": encode_png(shade), "path": None},
                    "category": split,
                }
            )
    return rows


def write_log(path, rows, predictions, *, has_document, get_metrics=lambda row: {}):
    """Write lmms-eval's samples out of order. Older versions have `doc`, and a list of responses."""
    samples = []
    for index, (row, text) in enumerate(zip(rows, predictions, strict=True)):
        prompt = row["question"].replace(" Please answer yes or no.", "") + POST_PROMPT
        sample = {"doc_id": index, "target": row["answer"], "filtered_resps": text, "input": prompt}
        sample["token_counts"] = [None]  # a lone list must not be taken for a wrapper around records
        if has_document:
            document = {key: value for key, value in row.items() if "image" not in key}
            sample |= {"doc": document, "filtered_resps": [text], "resps": [[text]]}
        samples.append(sample | get_metrics(row))
    return write_json_lines(path, samples[::2] + samples[1::2])


def write_pope_log(path, rows, has_document):
    def get_metrics(row):
        return {"pope_accuracy": {"question_id": row["question_id"], "score": 0.0, "prediction": "no"}}

    return write_log(path, rows, map(predict_pope, rows), has_document=has_document, get_metrics=get_metrics)


def test_pope_shared_cells_and_categories_give_three_splits(vlmevalkit_pope, tmp_path):
    data = write_table(tmp_path / "POPE.tsv", vlmevalkit_pope)
    items = read_items("pope", data)
    assert [item.image.open().getpixel((0, 0))[0] for item in items] == [0] * 6 + [1] * 6
    assert [item.split for item in items[:6]] == [*SPLITS, *SPLITS]
    assert [item.id for item in read_items("pope", data, samples=1, splits=("popular",))] == ["0", "2"]


def test_read_dataset_resolves_shared_cells(vlmevalkit_pope, tmp_path):
    samples = read_dataset(write_table(tmp_path / "POPE.tsv", vlmevalkit_pope)).samples
    assert [sample.image.open().getpixel((0, 0))[0] for sample in samples] == [0] * 4 + [1] * 4
    assert {sample.objects for sample in samples} == {frozenset({"cat"})}


def test_shared_cell_without_its_row_raises(vlmevalkit_pope, tmp_path):
    del vlmevalkit_pope[1]
    with pytest.raises(InputError, match="line 2: `image` refers to the row with index 1"):
        read_items("pope", write_table(tmp_path / "POPE.tsv", vlmevalkit_pope), open_images=False)


@pytest.mark.parametrize("suffix", ["xlsx", "tsv"])
@pytest.mark.parametrize("has_data", [True, False])
def test_pope_vlmevalkit_predictions_score_each_split(vlmevalkit_pope, tmp_path, suffix, has_data):
    rows = vlmevalkit_pope
    answers = write_predictions(tmp_path / f"model.{suffix}", rows[::-1], map(predict_pope, rows[::-1]))
    comparison = score(
        "pope", [answers, answers], write_table(tmp_path / "POPE.tsv", rows) if has_data else ()
    )
    assert_values(comparison, POPE_EXPECTED)
    assert comparison.image_count == 2 * has_data
    assert ("may be too narrow" in comparison.summary()) != has_data
    assert "not scored" not in comparison.summary()


@pytest.mark.parametrize("samples", [None, 1])
@pytest.mark.parametrize("has_document", [True, False])
def test_pope_lmms_log_with_repeated_ids_scores_each_split(lmms_pope, tmp_path, has_document, samples):
    log = write_pope_log(tmp_path / "samples.jsonl", lmms_pope, has_document)
    data = write_table(tmp_path / "test.parquet", lmms_pope)
    assert_values(score("pope", log, data, samples=samples), POPE_EXPECTED)
    assert_values(score("pope", log), POPE_EXPECTED if has_document else {"accuracy": 250 / 3})


def test_pope_lmms_log_answers_a_question_in_all_its_splits(vlmevalkit_pope, tmp_path):
    rows = vlmevalkit_pope
    log = write_log(tmp_path / "samples.jsonl", rows, map(predict_pope, rows), has_document=False)
    assert_values(score("pope", log, write_table(tmp_path / "POPE.tsv", rows)), POPE_EXPECTED)


def test_lmms_log_of_other_data_raises(lmms_pope, tmp_path):
    log = write_pope_log(tmp_path / "samples.jsonl", lmms_pope, has_document=False)
    with pytest.raises(InputError, match="another question"):
        score("pope", log, write_table(tmp_path / "test.parquet", lmms_pope[::-1]))


def test_pope_release_run_on_category_file_rescores(lmms_pope, tmp_path):
    rows = [
        {"arm": "a", "split": "test", "item": row["question_id"], "text": predict_pope(row)}
        for row in lmms_pope
    ]
    answers = write_json_lines(tmp_path / "1-a.jsonl", rows)
    assert_values(score("pope", answers, write_table(tmp_path / "test.parquet", lmms_pope)), POPE_EXPECTED)


def test_pope_other_categories_stay_one_split(tmp_path):
    row = {"image": "1.jpg", "question": "Is there a cat in the image?", "answer": "yes"}
    data = write_json_lines(
        tmp_path / "pets.jsonl", [row | {"category": name} for name in ("indoor", "park")]
    )
    assert {item.split for item in read_items("pope", data, open_images=False)} == {"pets"}
    with pytest.raises(InputError, match="Omit splits=random"):
        read_items("pope", data, open_images=False, splits=("random",))


@pytest.fixture
def mme_rows():
    return [
        {
            "index": index,
            "category": "count",
            "image_path": f"count/{index // 2}.png",
            "image": index - 1 if index % 2 else encode_cell(index),
            "question": f"Are there {index % 2 + 2} cats? Please answer yes or no.",
            "answer": "No" if index % 2 else "Yes",
        }
        for index in range(4)
    ]


def test_mme_vlmevalkit_predictions_pair_by_image(mme_rows, tmp_path):
    answers = write_predictions(tmp_path / "model.xlsx", mme_rows, ["Yes", "No", "Yes", "Yes"])
    data = write_table(tmp_path / "MME.tsv", mme_rows)
    assert len({item.image.key for item in read_items("mme", data)}) == 2
    for source in (data, ()):
        assert_values(score("mme", answers, source), {"count": 75 + 50})


@pytest.mark.parametrize("has_document", [True, False])
def test_mme_lmms_log_scores_with_and_without_data(mme_rows, tmp_path, has_document):
    rows = [
        {key: row[key] for key in ("category", "question", "answer")}
        | {"question_id": row["image_path"], "image": {"bytes": encode_png(row["index"] // 2)}}
        for row in mme_rows
    ]

    def get_metrics(row):
        return {"mme_perception_score": {"question_id": row["question_id"], "category": "count", "score": 0}}

    predictions = ["Yes", "No", "Yes", "Yes"]
    log = write_log(
        tmp_path / "log.jsonl", rows, predictions, has_document=has_document, get_metrics=get_metrics
    )
    for source in (write_table(tmp_path / "test.parquet", rows), ()):
        assert_values(score("mme", log, source), {"count": 75 + 50})


def test_vqa_rad_log_indices_count_open_questions(tmp_path):
    rows = [
        {"image": {"bytes": encode_png(0)}, "question": f"Question {index}?", "answer": answer}
        for index, answer in enumerate(["lung", "yes", "left", "no"])
    ]
    log = write_log(tmp_path / "log.jsonl", rows, ["no", "yes", "yes", "no"], has_document=False)
    assert_values(score("vqa-rad", log, write_table(tmp_path / "test.parquet", rows)), {"accuracy": 100})


def test_chair_log_supplies_image_ids_and_objects(tmp_path):
    metrics = {"coco_cap_chair_s": {"answer": ["cat"], "pred": [], "image_id": 42}}
    sample = {"doc_id": 0, "target": "['cat']", "filtered_resps": "A cat and a dog.", "input": "Describe."}
    log = write_json_lines(tmp_path / "log.jsonl", [sample | metrics])
    rows = [{"image": f"COCO_val2014_{number:012}.jpg", "objects": ["cat"]} for number in (7, 42)]
    for source in (write_json_lines(tmp_path / "data.jsonl", rows), ()):
        assert_values(score("chair", log, source), {"chair_i": 50})


def test_hallusionbench_vlmevalkit_index_gives_official_ids(tmp_path):
    rows = [
        {"index": "VD_illusion_1_0_0_0", "image": encode_cell(0)},
        {"index": "VD_illusion_1_0_0_1", "image": "VD_illusion_1_0_0_0"},
        {"index": "VS_chart_0_3_0_1", "image": None},
    ]
    rows = [row | {"question": "Is it?", "answer": "Yes", "l2-category": "VD_illusion"} for row in rows]
    data = write_table(tmp_path / "HallusionBench.tsv", rows)
    first, second, third = read_items("hallusionbench", data)
    assert (first.image, third.image, third.id) == (second.image, None, "VS/chart/3/0/1")
    answers = write_predictions(tmp_path / "model.xlsx", rows, ["Yes it is"] * 3)
    for source in (data, ()):
        assert_values(score("hallusionbench", answers, source), {"length": 3})
    with pytest.raises(InputError, match="no answers"):
        score("hallusionbench", data)


@pytest.fixture
def mmbench_rows():
    row = {"question": "Which?", "hint": "nan", "C": "nan", "category": "ocr", "split": "dev"}
    row["image"] = {"bytes": encode_png(0), "path": None}
    return [
        row | {"index": 7, "A": "None", "B": "two", "answer": "A"},
        row | {"index": 1000007, "A": "two", "B": "None", "answer": "B"},
    ]


def test_mmbench_nan_cells_stay_out_of_the_prompt(mmbench_rows, tmp_path):
    item, _ = read_items("mmbench", write_table(tmp_path / "dev.parquet", mmbench_rows))
    assert item.prompt == "Which?\nA. None\nB. two\nAnswer with the option's letter."
    with pytest.raises(InputError, match="a split with answers"):
        read_items("mmbench", write_table(tmp_path / "test.parquet", [mmbench_rows[0] | {"answer": "nan"}]))


def test_mmbench_results_of_both_toolkits_give_circular_accuracy(mmbench_rows, tmp_path):
    def get_metrics(row):
        return {"submission": {key: value for key, value in row.items() if key != "image"}}

    data = write_table(tmp_path / "dev.parquet", mmbench_rows)
    for answers in (
        write_predictions(tmp_path / "model.xlsx", mmbench_rows, "AA"),
        write_log(tmp_path / "log.jsonl", mmbench_rows, "AA", has_document=False, get_metrics=get_metrics),
    ):
        for source in (data, ()):
            assert_values(score("mmbench", answers, source), {"accuracy": 100, "circular_accuracy": 0})


def test_failed_request_is_an_empty_answer_with_a_note(mmbench_rows, tmp_path):
    rows = [mmbench_rows[0] | {"A": "API"}]
    answers = write_predictions(tmp_path / "model.tsv", rows, ["Failed to obtain answer via API. "])
    comparison = score("mmbench", answers)
    assert_values(comparison, {"accuracy": 0, "unreadable": 1})
    assert "1 failed request in model.tsv" in comparison.summary()


def write_repository(directory, configs):
    lines = ["---", "configs:"]
    for config, splits in configs.items():
        lines += [f"- config_name: {config}", "  data_files:"]
        for split in splits:
            write_table(directory / config / f"{split}-0.parquet", [{"question": f"{config} {split}"}])
            lines += [f"  - split: {split}", f"    path: {config}/{split}-*"]
    (directory / "README.md").write_text("\n".join([*lines, "---", ""]))
    return directory


def read_question(data):
    return next(read_rows(data)).get_question()


def test_hub_selectors_choose_config_and_split(tmp_path):
    repository = write_repository(tmp_path / "MMBench", {"cc": ["test"], "en-v1.1": ["dev", "test"]})
    assert read_question(f"{repository}:en-v1.1:dev") == "en-v1.1 dev"
    assert read_question(f"{repository}:cc") == "cc test"
    for selectors in ("", ":dev", ":fr:dev"):
        with pytest.raises(InputError, match=r"has the configs cc, en-v1\.1\. Select one"):
            read_question(f"{repository}{selectors}")
    with pytest.raises(InputError, match=r"as in .*:en-v1\.1:dev"):
        read_question(f"{repository}:en-v1.1")


def test_hub_split_selector_uses_default_config(tmp_path):
    repository = write_repository(tmp_path / "POPE", {"Full": ["popular", "random"], "default": ["test"]})
    assert read_question(repository) == read_question(f"{repository}:test") == "default test"
    assert read_question(f"{repository}:Full:random") == "Full random"
