"""The held-out split, the verdict, and what a bake discloses about the user's images."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from cast_export import CheckFailed, InputError, Plan, bake, calibrate, fold
from cast_export.benchmarks import Answer, compare_answers
from cast_export.calibration import held_out
from cast_export.calibration.held_out import make_adversarial_pope, select_validation_set, split_dataset
from cast_export.calibration.verdict import compute_verdict
from cast_export.datasets import Dataset, Sample, read_dataset
from cast_export.datasets.image_lookup import ImageName
from cast_export.record import PLAN_FILE
from cast_export.utils.cache import compute_digest


def write_images(directory, count, suffixes=("png",), size=(96, 64)):
    directory.mkdir(exist_ok=True)
    for index in range(count):
        pixels = np.random.default_rng(index).integers(0, 255, (6, 8, 3), dtype=np.uint8)
        for suffix in suffixes:
            Image.fromarray(pixels).resize(size, Image.BICUBIC).save(directory / f"{index}.{suffix}")
    return directory


def write_rows(directory, count, **fields):
    rows = [
        {"image": f"{index}.png", "objects": [["cat"], ["dog"]][index % 2]}
        | {name: value.format(index) for name, value in fields.items()}
        for index in range(count)
    ]
    (directory / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return directory / "rows.jsonl"


def get_stems(dataset):
    return {sample.image.name.partition(".")[0] for sample in dataset.samples}


def test_split_dataset_with_many_rows_per_image_caps_image_count():
    samples = [
        Sample(ImageName(f"{index}.jpg", str(index)), f"{row}?") for index in range(500) for row in range(20)
    ]
    train_set, held_out_set = split_dataset(Dataset("many", tuple(samples), "none"), 0)
    assert (len(get_stems(train_set)), len(get_stems(held_out_set))) == (400, 100)
    with pytest.raises(InputError, match="too few"):
        split_dataset(replace(train_set, samples=train_set.samples[:20]), 0)


@pytest.mark.parametrize("seed", range(3))
def test_split_dataset_with_near_duplicates_keeps_them_in_one_split(seed, tmp_path):
    write_images(tmp_path, 20, ("png", "jpg"))
    write_images(tmp_path, 20, ("webp",), size=(300, 200))
    train_set, held_out_set = split_dataset(read_dataset(tmp_path), seed)
    assert (len(get_stems(train_set)), len(get_stems(held_out_set))) == (16, 4)


def test_split_dataset_with_distinct_or_flat_images_does_not_merge_them(shared_data, tmp_path):
    dataset = read_dataset(shared_data / "coco/fit.jsonl", shared_data / "coco/images")
    assert len(split_dataset(dataset, 0)[1].samples) == 100
    for index in range(10):
        Image.new("RGB", (32, 32), (25 * index, 0, 0)).save(tmp_path / f"{index}.png")
    assert len(split_dataset(read_dataset(tmp_path), 0)[1].samples) == 2


def test_validation_set_for_existing_plan_excludes_training_images(get_tiny_model, tmp_path, monkeypatch):
    data = write_rows(write_images(tmp_path / "png", 6), 4, photograph="patient-{}")
    plan = calibrate(get_tiny_model("llava"), data, top_k=4, check=False)
    published = Plan.load(fold(get_tiny_model("llava"), plan, tmp_path / "out").folder / PLAN_FILE)
    jpegs = read_dataset(write_images(tmp_path / "jpg", 6, ("jpg",)))
    grouped_images = replace(
        jpegs, samples=(replace(jpegs.samples[4], group_id="patient-1"), jpegs.samples[5])
    )
    assert get_stems(select_validation_set(published, jpegs)) == {"4", "5"}
    assert get_stems(select_validation_set(published, grouped_images)) == {"5"}
    monkeypatch.setenv("CAST_EXPORT_CACHE", str(tmp_path / "other-machine"))
    assert get_stems(select_validation_set(plan, read_dataset(write_rows(tmp_path / "png", 6)))) == {"4", "5"}


def test_validation_with_one_held_out_image_adds_builtin_images(
    get_tiny_model, tmp_path, short_completions, monkeypatch
):
    monkeypatch.setattr(held_out, "MIN_HELD_OUT_IMAGES", 20)
    plan = calibrate(get_tiny_model("llava"), write_rows(write_images(tmp_path, 5), 5), alpha=0.001)
    effect = plan.metadata["effect"]
    assert (effect["images"], effect["builtin_images"]) == (20, 19)
    assert (
        effect["comparisons"]["chair"]["metrics"]["repetition"]["differences"]["steered"]["low"] is not None
    )


def make_measured_plan(image_count, fixed_step, **effect):
    """The base model always says yes. The steered one is correct on every `fixed_step`th question."""
    pope = make_adversarial_pope(read_dataset(None, samples=image_count), (), 0)
    base = [Answer("Yes")] * len(pope.items)
    steered = [
        Answer("Yes" if present or index % fixed_step != 1 else "No")
        for index, present in enumerate(pope.present)
    ]
    comparisons = {"pope": compare_answers(pope, {"base": base, "steered": steered}).as_dict()}
    metadata = {"effect": {"images": image_count, "comparisons": comparisons} | effect}
    return Plan(np.ones((1, 1, 1)), np.ones((1, 1)), metadata=metadata)


@pytest.mark.parametrize(
    ("image_count", "fixed_step", "effect", "outcome"),
    [
        (30, 2, {}, "better"),
        (30, 100, {}, "inconclusive"),
        (10, 2, {}, "inconclusive"),
        (20, 2, {"builtin_images": 15}, "inconclusive"),
        (30, 2, {"may_overlap": True}, "inconclusive"),
        (30, 2, {"problems": ["Recall is worse."]}, "worse"),
    ],
)
def test_verdict_without_significant_held_out_gain_is_not_better(image_count, fixed_step, effect, outcome):
    assert compute_verdict(make_measured_plan(image_count, fixed_step, **effect)).outcome == outcome


def test_verdict_when_inconclusive_estimates_additional_image_count():
    additional_count = compute_verdict(make_measured_plan(20, 40)).additional_image_count
    assert 10 <= additional_count <= 100
    assert compute_verdict(make_measured_plan(20 + 2 * additional_count, 40)).outcome == "better"


def test_bake_in_every_output_starts_with_verdict(
    cli, get_tiny_model, data_file, tmp_path, short_completions
):
    options = [get_tiny_model("llava"), "--data", data_file, "--alpha", 0.02]
    assert cli("bake", *options, "--out", tmp_path / "out").stdout.startswith("Verdict: inconclusive.")
    assert re.search(r"^# .*\n\n\*\*Verdict: inconclusive", (tmp_path / "out/README.md").read_text(), re.M)
    assert re.search(
        "</h1>\n<p[^>]*><b>Verdict: inconclusive", (tmp_path / "out/cast/report.html").read_text()
    )
    for command in ("bake", "calibrate"):
        output = json.loads(cli(command, *options, "--out", tmp_path / command, "--json").stdout)
        assert next(iter(output.items())) == ("verdict", "inconclusive")
        failed = cli(
            command, *options, "--require-gain", "--out", tmp_path / f"{command}-gain", "--json", code=1
        )
        assert json.loads(failed.stdout)["verdict"] == "inconclusive"
        assert Plan.load(json.loads(failed.stdout)["plan"]).steered_head_count
    assert not (tmp_path / "bake-gain").exists()


def test_require_gain_accepts_better_plan_and_rejects_unmeasured_plan(
    baked, get_tiny_model, data_file, tmp_path, monkeypatch, short_completions
):
    effect = make_measured_plan(30, 2).metadata["effect"]
    monkeypatch.setattr(
        "cast_export.calibration.pipeline.validate_plan", lambda _, plan, *__, gated: plan.with_effect(effect)
    )
    assert (
        bake(get_tiny_model("llava"), tmp_path / "out", data_file, top_k=6, require_gain=True).verdict
        == "better"
    )
    with pytest.raises(CheckFailed, match="measures none"):
        bake(
            get_tiny_model("llava"),
            tmp_path / "unchecked",
            data_file,
            top_k=6,
            require_gain=True,
            check=False,
        )


def test_bake_with_private_data_writes_only_aggregate_metrics(get_tiny_model, tmp_path, short_completions):
    data = write_rows(write_images(tmp_path / "images", 10), 10, photograph="patient-100{}")
    result = bake(get_tiny_model("llava"), tmp_path / "out", data, alpha=0.04, onnx=True)
    image_keys = [sample.image.key for sample in read_dataset(data).samples]
    id_hashes = [compute_digest(f"patient-100{index}")[:10] for index in range(10)]
    private_strings = [
        *id_hashes,
        *image_keys,
        *(compute_digest(key)[:10] for key in image_keys),
        "patient-",
        "examples",
        "<mark>",
        "data:image",
    ]
    for path in (*result.folder.rglob("*.*"), *result.onnx.folder.rglob("*.*")):
        assert not [text for text in private_strings if text.encode() in path.read_bytes()], path
    assert not [text for text in id_hashes if text in json.dumps(result.plan.metadata)]

    page = (result.review / "report.html").read_text()
    assert result.review == tmp_path / "out-review"
    assert page.index("Before and after") < page.index("Measured effect")
    assert page.count("data:image/jpeg") == len(re.findall("Labels: (cat|dog)", page)) == 2
    shared = bake(get_tiny_model("llava"), tmp_path / "shared", data, alpha=0.02, report_photographs=True)
    assert (shared.folder / "cast/report.html").read_text().count("data:image/jpeg") == 2


def test_bake_with_detected_labels_saves_them_and_preserves_edits(
    get_tiny_model, tmp_path, short_completions, monkeypatch
):
    def detect_objects(images, *_):
        return ({"cat": 0.99, "dog": 0.0} if int(image.name[0]) % 2 else {"dog": 0.99} for image in images)

    monkeypatch.setattr("cast_export.datasets.detector._detect_objects", detect_objects)
    monkeypatch.setenv("CAST_EXPORT_CACHE", str(tmp_path / "cache"))
    images = write_images(tmp_path / "images", 10)
    labels = bake(get_tiny_model("llava"), tmp_path / "out", images, alpha=0.02).review / "labels.jsonl"
    rows = {row["image"]: row["objects"] for row in map(json.loads, labels.read_text().splitlines())}
    assert len(rows) == 2  # the paper's recipe needs labels for the held-out images only
    assert rows == {name: [["dog"], ["cat"]][int(name[0]) % 2] for name in rows}
    labels.write_text(edited := labels.read_text().replace("dog", "horse"))
    second_result = bake(get_tiny_model("llava"), tmp_path / "out", images, alpha=0.02, overwrite=True)
    assert (labels.read_text(), second_result.review.name) == (edited, "out-review-2")
