"""CHAIR and object questions on the user's own labels, with a mocked detector."""

import json
from dataclasses import replace

import pytest
from PIL import Image

from cast_export.api.evaluation import score
from cast_export.benchmarks import Answer, Chair, Pope, compare_answers
from cast_export.benchmarks.inputs import BenchmarkInputs
from cast_export.benchmarks.matching import match_answers
from cast_export.benchmarks.registry import read_benchmark
from cast_export.benchmarks.results import load_saved_answers, restore_run_inputs, save_run
from cast_export.datasets import (
    Vocabulary,
    add_builtin_samples,
    detector,
    label_objects,
    list_detected_labels,
    make_object_questions,
    read_dataset,
)
from cast_export.datasets.questions import NEGATIVE_SAMPLINGS
from cast_export.dialogue import Completion


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def get_chair_values(comparison, variant_name="a"):
    return tuple(comparison.value(metric, variant_name) for metric in ("chair_s", "chair_i", "recall"))


def score_caption(dataset, caption):
    chair = Chair.from_dataset(dataset)
    return compare_answers(chair, {"a": [Answer(caption)] * len(chair.items)})


@pytest.fixture
def write_data(tmp_path):
    def write_rows(*label_lists, names=None):
        names = names or [f"{index}.png" for index in range(len(label_lists))]
        for index, name in enumerate(names):
            (tmp_path / name).parent.mkdir(exist_ok=True)
            Image.new("RGB", (8, 8), (index, 0, 0)).save(tmp_path / name)
        rows = [{"image": name, "objects": labels} for name, labels in zip(names, label_lists, strict=True)]
        return write_jsonl(tmp_path / "data.jsonl", rows)

    return write_rows


@pytest.fixture(autouse=True)
def detected_images(monkeypatch, tmp_path_factory):
    """Names of the images passed to the mock detector: person is present and truck is unsure in all."""
    names = []

    def detect_objects(images, device):
        for image in images:
            names.append(image.name)
            yield {"person": 0.99, "truck": 0.5, "chair": 0.01}

    monkeypatch.setenv("CAST_EXPORT_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr(detector, "_detect_objects", detect_objects)
    monkeypatch.setattr(detector, "_resolve_revision", lambda: "first")
    return names


@pytest.mark.parametrize(
    ("label", "variant"),
    [
        ("person", "man"),
        ("person", "People"),
        ("coat", "jackets"),
        ("shoe", "sneakers"),
        ("pallet", "pallets"),
        ("battery", "batteries"),
        ("gearbox", "gearboxes"),
        ("lens", "lenses"),
        ("cactus", "cacti"),
        ("scarf", "scarves"),
        ("hose", "hoses"),
    ],
)
def test_labels_synonyms_and_plurals_give_same_results(write_data, label, variant):
    def evaluate_labels(first, second):
        dataset = read_dataset(write_data([first], [second, "dog"], ["cat"]))
        questions = [make_object_questions(dataset.samples, sampling) for sampling in NEGATIVE_SAMPLINGS]
        return score_caption(dataset, f"A {label} and a zebra."), questions

    assert (
        evaluate_labels(label, label) == evaluate_labels(label, variant) == evaluate_labels(variant, variant)
    )


def test_vocabulary_synonym_group_without_label_is_not_scored(write_data):
    assert get_chair_values(score_caption(read_dataset(write_data(["coat"])), "A jacket, shoes.")) == (
        0,
        0,
        100,
    )


def test_chair_one_non_coco_label_keeps_unlisted_coco_classes_scored(write_data, tmp_path):
    captions = write_jsonl(
        tmp_path / "a.jsonl", [{"image_id": index, "caption": "A zebra."} for index in range(2)]
    )
    comparison = score("chair", captions, write_data(["person", "sneaker"], ["person"]))
    assert comparison.value("chair_s", "a") == 100
    assert "count as absent" in comparison.summary()


def test_chair_subset_uses_classes_of_whole_dataset(write_data):
    data = write_data(["forklift"], ["pallet"])
    dataset = read_dataset(data)
    for subset in (replace(dataset, samples=dataset.samples[:1]), read_dataset(data, samples=1)):
        assert get_chair_values(score_caption(subset, "A forklift and a pallet.")) == (100, 50, 100)
    chair = read_benchmark(Chair, BenchmarkInputs((data,), answered_ids=frozenset({"0"}), open_images=False))
    assert [mention.name for mention in chair.find_mentions(0, "A pallet.")[1]] == ["pallet"]


def test_chair_coco_categories_without_annotations_are_scored(write_data, tmp_path):
    write_data([])
    document = {
        "images": [{"id": 0, "file_name": "0.png"}],
        "annotations": [{"image_id": 0, "category_id": 1}],
        "categories": [{"id": 1, "name": "forklift"}, {"id": 2, "name": "pallet"}],
    }
    dataset = read_dataset(write_jsonl(tmp_path / "coco.json", [document]))
    assert get_chair_values(score_caption(dataset, "A pallet.")) == (100, 100, 0)


def test_detector_unlisted_coco_classes_are_excluded_from_recall(write_data):
    dataset = label_objects(read_dataset(write_data(["coat"])))
    comparison = score_caption(dataset, "A man in a jacket, on a chair, by a truck.")
    assert get_chair_values(comparison) == pytest.approx((100, 100 / 3, 100))
    assert score_caption(dataset, "A man.").value("recall", "a") == 0
    assert "model-labelled" in dataset.label_source and "model-labelled" in comparison.summary()
    (example,) = Chair.from_dataset(dataset).select_examples({"a": [[Completion("A chair.", (), None)]]})
    assert (example["name"], example["labels"]) == ("0.png", ["coat", "person"])


def test_detector_does_not_override_listed_classes(write_data):
    dataset = label_objects(read_dataset(write_data(["coat"], ["men"])))
    assert score_caption(dataset, "A man.").value("chair_s", "a") == 50


def test_detector_is_skipped_for_coco_synonyms(write_data, detected_images):
    assert list_detected_labels(label_objects(read_dataset(write_data(["men"], ["sofa"])))) == []
    assert detected_images == []


def test_detector_cache_is_keyed_by_revision(write_data, detected_images, monkeypatch):
    dataset = read_dataset(write_data(None))
    for revision, expected_call_count in (("first", 1), ("first", 1), ("second", 2)):
        monkeypatch.setattr(detector, "_resolve_revision", lambda revision=revision: revision)
        label_objects(dataset)
        assert len(detected_images) == expected_call_count


def test_detected_labels_round_trip_as_data(write_data, tmp_path, detected_images):
    data = write_data(["coat"], None, ["pallet"], names=["a/0.png", "a/1.png", "a/2.png"])
    dataset = label_objects(read_dataset(data, samples=2))
    rows = list_detected_labels(dataset)
    assert [row["image"] for row in rows] == ["a/0.png", "a/1.png"]
    restored = label_objects(read_dataset(write_jsonl(tmp_path / "labels.jsonl", rows)))
    caption = "A man, a pallet, a chair and a truck."
    assert restored.samples == dataset.samples and len(detected_images) == 2
    assert score_caption(restored, caption).metrics == score_caption(dataset, caption).metrics


def rescore_run(benchmark_class, run_directory, data):
    saved, settings = load_saved_answers(benchmark_class, [run_directory])
    inputs = restore_run_inputs(
        BenchmarkInputs(data, samples=settings.sample_count, open_images=False), saved["a"], settings
    )
    benchmark = read_benchmark(benchmark_class, inputs)
    return compare_answers(benchmark, {"a": match_answers(benchmark, *saved["a"])})


@pytest.mark.parametrize("benchmark_class", [Chair, Pope])
def test_saved_run_rescored_gives_same_metrics(write_data, tmp_path, benchmark_class):
    data = write_data(["coat"], None, ["pallet"], [], ["ladder"])
    inputs = BenchmarkInputs((data,), samples=4, device="cpu")
    benchmark = read_benchmark(benchmark_class, inputs)
    answers = {"a": [Answer("A man on a chair, a ladder and a coat.")] * len(benchmark.items)}
    expected = compare_answers(benchmark, answers)
    (run_directory := tmp_path / "run").mkdir()
    save_run(run_directory, benchmark, inputs, answers, expected)
    for sources in ((), (data,), (run_directory / "labels.jsonl",)):
        assert rescore_run(benchmark_class, run_directory, sources).metrics == expected.metrics


def test_saved_run_version_1_pope_keeps_questions(write_data, tmp_path):
    from cast_export.record import Record

    data = write_data(["man"], ["dogs"], [], ["cat"], names=["a/0.png", "a/1.png", "a/2.png", "b/3.png"])
    items = {"0/man": "Yes", "0/dogs": "No", "1/dogs": "Yes", "1/man": "Yes"}
    rows = [
        {"arm": "a", "split": split, "item": item, "text": text}
        for split in NEGATIVE_SAMPLINGS
        for item, text in items.items()
    ]
    (run_directory := tmp_path / "run").mkdir()
    write_jsonl(run_directory / "1-a.jsonl", rows)
    Record("answers", details={"benchmark": "POPE", "files": ["1-a.jsonl"], "samples": 3}).save(run_directory)
    comparison = rescore_run(Pope, run_directory, (data,))
    assert (comparison.question_count, comparison.value("accuracy", "a")) == (12, 75)


@pytest.mark.parametrize("labels", [["Hund", "Katze", "Pizza"], ["perro"], ["犬", "猫"], ["собака"]])
def test_chair_unmatchable_labels_are_not_measurable(write_data, labels):
    comparison = score_caption(label_objects(read_dataset(write_data(labels))), "A dog and a cat.")
    assert get_chair_values(comparison) == (None, None, None)
    assert comparison.as_dict()["metrics"]["recall"]["values"] == {"a": None}
    assert comparison.metrics["chair_s"].format_value("a") == "not measurable"
    assert comparison.value("length", "a") == 5


def test_chair_image_with_non_latin_label_is_excluded(write_data):
    dataset = read_dataset(write_data(["dog"], ["dog"], ["犬"]))
    assert get_chair_values(score_caption(dataset, "A dog.")) == (0, 0, 100)


def test_chair_unmentioned_matchable_labels_give_zero_recall(write_data):
    assert score_caption(read_dataset(write_data(["forklift", "pallet"])), "Nice.").value("recall", "a") == 0
    chair = Chair.from_dataset(read_dataset(write_data(["theodolite"])))
    comparison = compare_answers(chair, {"a": [Answer("A theodolite.")], "b": [Answer("Nice.")]})
    assert comparison.metrics["recall"].values == {"a": 100, "b": 0}


def test_vocabulary_synonyms_file_extends_builtin_classes(write_data, tmp_path):
    (synonyms := tmp_path / "synonyms.txt").write_text("Hund, dog\ncat, moggy\n")
    dataset = read_dataset(write_data(["Hund", "man"]), synonyms=synonyms)
    assert get_chair_values(score_caption(dataset, "A dog, a woman, a moggy and a zebra.")) == (100, 50, 100)
    assert not Vocabulary.from_file(synonyms).has_word("kitten")


@pytest.mark.parametrize("sampling", NEGATIVE_SAMPLINGS)
@pytest.mark.parametrize("other_labels", [[], ["cat", "dog", "bed"]])
def test_object_questions_empty_label_list_gives_only_negatives(write_data, sampling, other_labels):
    samples = read_dataset(write_data([], other_labels)).samples
    questions = [
        question
        for question in make_object_questions(samples, sampling)
        if question.image == samples[0].image
    ]
    assert len({question.name for question in questions if not question.present}) == len(questions) == 3


def test_add_builtin_samples_keeps_classes_of_each_source(write_data):
    mosaics = read_dataset(None, samples=12).samples
    user_dataset = label_objects(read_dataset(write_data(["forklift"], ["pallet"])))
    dataset = add_builtin_samples(user_dataset, mosaics)
    chair = Chair.from_dataset(dataset)
    caption = "A forklift, a pallet, a flag and a zebra."
    assert {mention.name for mention in chair.find_mentions(0, caption)[1]} == {"pallet", "zebra"}
    for index, mosaic in enumerate(mosaics, 2):
        expected = {"flag", "zebra"} - mosaic.objects - mosaic.unsure
        assert {mention.name for mention in chair.find_mentions(index, caption)[1]} == expected
    for question in make_object_questions(dataset.samples, "random", vocabulary=dataset.vocabulary):
        is_user_image = question.image.name.endswith(".png")
        if question.name not in dataset.vocabulary.coco_classes:
            assert (question.name in ("forklift", "pallet")) == is_user_image
        assert not (is_user_image and question.name in ("person", "truck"))
    assert len(list_detected_labels(label_objects(dataset))) == 2


@pytest.mark.parametrize("metadata_file", [None, "metadata.jsonl", "metadata.csv"])
def test_read_dataset_sample_limit_selects_across_subdirectories(write_data, tmp_path, metadata_file):
    names = [f"{directory}/{index}.png" for directory in ("bird", "cat", "dog") for index in range(4)]
    write_data(*[None] * len(names), names=names).unlink()
    if metadata_file == "metadata.csv":
        (tmp_path / metadata_file).write_text("\n".join(["file_name", *names]))
    elif metadata_file:
        write_jsonl(tmp_path / metadata_file, [{"file_name": name} for name in names])
    expected = ["bird/0.png", "bird/1.png", "cat/0.png", "dog/0.png"]
    assert [sample.image_reference for sample in read_dataset(tmp_path, samples=4).samples] == expected
    items = read_benchmark(Chair, BenchmarkInputs((tmp_path,), samples=4, device="cpu")).items
    assert [item.image.path for item in items] == [tmp_path / name for name in expected]
