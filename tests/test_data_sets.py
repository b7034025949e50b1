"""The built-in dataset, splits, questions and the vocabulary."""

from dataclasses import replace

import pytest

from cast_export.calibration.held_out import split_dataset
from cast_export.datasets import (
    Dataset,
    Sample,
    Vocabulary,
    make_control_questions,
    make_object_questions,
    read_dataset,
)
from cast_export.datasets.image_lookup import ImageName
from cast_export.datasets.questions import NEGATIVE_SAMPLINGS
from cast_export.errors import InputError


def make_labeled_samples(*label_lists):
    return [
        Sample(ImageName(f"{index}.jpg", str(index)), objects=frozenset(names.split()))
        for index, names in enumerate(label_lists)
    ]


def test_builtin_dataset_is_seeded_and_splits_by_source_image():
    dataset = read_dataset(None)
    assert dataset.fingerprint == read_dataset(None).fingerprint != read_dataset(None, seed=1).fingerprint
    assert dataset.label_source == "model-labelled"
    assert all(
        sample.objects and sample.question and not sample.objects & sample.unsure
        for sample in dataset.samples
    )
    for seed in range(4):
        splits = split_dataset(dataset, seed)
        assert [len(split.samples) for split in splits] == [110, 40]
        train_set, held_out = (
            {tile.source_image for sample in split.samples for tile in sample.image.tiles} for split in splits
        )
        assert not train_set & held_out
    assert max(dataset.samples[0].image.open().size) == 510


def test_object_questions_builtin_negatives_cover_coco_classes_except_orange():
    samples = read_dataset(None).samples
    absent = {
        q.name for seed in range(12) for q in make_object_questions(samples, "random", seed) if not q.present
    }
    assert set(Vocabulary.load_builtin().names) - absent == {"orange"}


def test_split_dataset_repeated_image_stays_in_one_split():
    dataset = Dataset("twice", tuple(make_labeled_samples(*"abcdefgh") * 2), "none")
    train_set, held_out = split_dataset(dataset, seed=3)
    assert len(held_out.samples) == 4
    assert not {sample.image.key for sample in train_set.samples} & {
        sample.image.key for sample in held_out.samples
    }
    with pytest.raises(InputError, match="too few"):
        split_dataset(replace(dataset, samples=dataset.samples[:1]), seed=0)


@pytest.mark.parametrize("sampling", NEGATIVE_SAMPLINGS)
def test_object_questions_are_balanced_correct_and_exclude_unsure(sampling):
    for sample in read_dataset(None, samples=30).samples:
        questions = make_object_questions([sample], sampling)
        assert [q.present for q in questions] == [True, False] * min(3, len(sample.objects))
        assert all(q.present == (q.name in sample.objects) and q.name not in sample.unsure for q in questions)
        assert len({q.name for q in questions}) == len(questions)


def test_object_questions_popular_uses_frequency_and_adversarial_uses_cooccurrence():
    reference_samples = make_labeled_samples("fork knife", "fork knife", "car", "car", "car")
    for sampling, absent in (("popular", "car"), ("adversarial", "knife")):
        assert (
            make_object_questions(make_labeled_samples("fork"), sampling, statistics_from=reference_samples)[
                1
            ].name
            == absent
        )


def test_object_questions_synonym_of_present_object_is_not_negative():
    questions = make_object_questions(
        make_labeled_samples("man"),
        "popular",
        statistics_from=make_labeled_samples("person", "person", "pallet"),
    )
    assert [q.name for q in questions] == ["person", "pallet"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Two Women and their puppies", [("Women", "person"), ("puppies", "dog")]),
        ("hot dogs, and the dog's knives", [("hot dogs", "hot dog"), ("dog", "dog"), ("knives", "knife")]),
        ("It is hot. Dogs rest.", [("Dogs", "dog")]),
        ("a baby elephant by the train tracks", [("baby elephant", "elephant")]),
        ("a toilet with its seat up", [("toilet", "toilet")]),
        ("a cattle-like catalogue of Forklifts", [("Forklifts", "forklift")]),
    ],
)
def test_find_mentions_returns_spans_and_classes(text, expected):
    mentions = Vocabulary.load_builtin().with_labels(["forklift"]).find_mentions(text)
    assert [(text[start:end], name) for start, end, name in mentions] == expected


def test_builtin_vocabulary_word_forms_map_to_their_class():
    vocabulary = Vocabulary.load_builtin()
    assert len(vocabulary.names) == 80
    assert all(
        vocabulary.get_class_name(word) == name
        for name in vocabulary.names
        for word in vocabulary.list_word_forms(name)
    )
    assert vocabulary.list_word_forms("pallet") == ("pallet", "pallets")


def test_control_questions_counting_answer_matches_image():
    from scipy.ndimage import label

    questions = make_control_questions(8, seed=1)
    assert questions == make_control_questions(8, seed=1) != make_control_questions(8, seed=2)
    for question in (q for q in questions if q.skill == "counting"):
        saturation = question.image.open().convert("HSV").getchannel("S")
        assert str(label(saturation)[1]) in question.answers


@pytest.mark.download
def test_label_objects_detects_unlabeled_images_and_unlisted_coco_classes():
    from cast_export.datasets.builtin_images import IMAGE_GROUPS
    from cast_export.datasets.detector import label_objects
    from cast_export.datasets.images import ImageBytes

    cat = next(image.get_image_file() for image in IMAGE_GROUPS["built-in A"] if "cat" in image.boxes)
    cat_copy = ImageBytes(cat.read_bytes() + b"\0")
    labeled_sample = Sample(cat_copy, objects=frozenset({"pallet"}))
    dataset = label_objects(Dataset("mixed", (Sample(cat), labeled_sample), "supplied with the data"), "cpu")
    assert dataset.samples[0].objects == {"cat"} and "pallet" in dataset.samples[0].unsure
    assert (dataset.samples[1].objects, dataset.samples[1].detected) == ({"pallet"}, {"cat"})
    assert "model-labelled" in dataset.label_source
