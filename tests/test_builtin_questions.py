"""The built-in mosaics' distractors, groups and keys."""

import pytest

from cast_export.benchmarks import Chair
from cast_export.calibration.held_out import MIN_HELD_OUT_IMAGES, split_dataset
from cast_export.datasets import (
    Dataset,
    ImageFile,
    Sample,
    add_builtin_samples,
    make_object_questions,
    read_dataset,
)
from cast_export.datasets.builtin_images import IMAGE_GROUPS
from cast_export.datasets.image_lookup import ImageName


@pytest.fixture(scope="module")
def dataset():
    return read_dataset(None)


def test_distractors_are_not_labels_of_their_source_image(dataset):
    canonicalize_labels = dataset.vocabulary.canonicalize_labels
    for image in (image for images in IMAGE_GROUPS.values() for image in images):
        assert image.distractors
        assert not canonicalize_labels(image.distractors) & canonicalize_labels([*image.boxes, *image.unsure])


@pytest.mark.parametrize("pairs_per_image", [3, 5])
def test_adversarial_negatives_are_distractors_that_no_label_contradicts(dataset, pairs_per_image):
    for sample in dataset.samples:
        questions = make_object_questions([sample], "adversarial", pairs_per_image=pairs_per_image)
        negatives = {question.name for question in questions if not question.present}
        assert len(questions) == 2 * len(negatives) >= 6
        assert negatives <= {name for tile in sample.image.tiles for name in tile.source_image.distractors}
        assert not negatives & (sample.objects | sample.unsure)


def test_mosaic_questions_depend_on_seed_but_not_on_sample_order(dataset):
    questions = set(make_object_questions(dataset.samples, "adversarial"))
    assert set(make_object_questions(dataset.samples[::-1], "adversarial")) == questions
    assert set(make_object_questions(dataset.samples, "adversarial", seed=1)) != questions


def test_distractor_that_is_synonym_of_present_object_is_not_negative(dataset, tmp_path):
    (synonyms := tmp_path / "synonyms.txt").write_text("cutlery, spoon, fork, knife\n")
    merged = read_dataset(None, synonyms=synonyms)

    def collect_negatives(dataset):
        samples = [sample for sample in dataset.samples if "spoon" in sample.objects]
        questions = make_object_questions(samples, "adversarial", 0, 9, vocabulary=dataset.vocabulary)
        return {question.name for question in questions if not question.present}

    assert collect_negatives(dataset) & {"fork", "knife"}
    assert not collect_negatives(merged) & {"fork", "knife", "cutlery"}


def test_padding_gets_distractors_and_user_images_do_not(dataset):
    user_samples = tuple(
        Sample(ImageName(f"{name}.jpg", name), objects=frozenset({name})) for name in ("cup", "cat")
    )
    padded = add_builtin_samples(Dataset("user", user_samples, "none"), dataset.samples)
    questions = make_object_questions(padded.samples, "adversarial", vocabulary=padded.vocabulary)
    assert {question.name for question in questions[:4]} <= padded.vocabulary.coco_classes
    assert questions[4:] == make_object_questions(dataset.samples, "adversarial")


@pytest.mark.parametrize(("sample_count", "expected"), [(50, MIN_HELD_OUT_IMAGES), (100, 30), (None, 40)])
def test_held_out_mosaics_are_the_second_group(sample_count, expected):
    _, held_out = split_dataset(read_dataset(None, samples=sample_count), seed=0)
    assert {sample.group_id for sample in held_out.samples} == {"built-in B"}
    assert len({sample.image.key for sample in held_out.samples}) == expected


def test_saved_mosaic_has_same_key_and_pixels(dataset, tmp_path):
    mosaic = dataset.samples[0].image
    (path := tmp_path / "mosaic.png").write_bytes(mosaic.encode_png())
    assert ImageFile(path).key == mosaic.key != dataset.samples[1].image.key
    assert ImageFile(path).open().tobytes() == mosaic.open().tobytes()


@pytest.mark.parametrize("seed", range(10))
def test_default_mosaics_have_distinct_crops(seed):
    mosaics = [sample.image for sample in read_dataset(None, seed=seed).samples]
    assert len({tuple((tile.source_image, tile.crop) for tile in mosaic.tiles) for mosaic in mosaics}) == 150


def test_color_word_in_mosaic_caption_is_not_hallucination(dataset):
    chair = Chair.from_dataset(dataset)
    for index in range(len(chair.items)):
        _, hallucinated = chair.find_mentions(index, "The petals are orange, and there is a zebra.")
        assert [mention.name for mention in hallucinated] == ["zebra"]
