"""Split a dataset into a plan's train set and its held-out validation set."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from cast_export.benchmarks import Pope
from cast_export.benchmarks.comparison import MIN_INTERVAL_CLUSTERS
from cast_export.calibration.train_set import select_unseen_samples
from cast_export.datasets import Dataset, Sample, make_object_questions
from cast_export.datasets.builtin import make_builtin_dataset
from cast_export.datasets.duplicates import merge_duplicate_groups
from cast_export.errors import InputError
from cast_export.plan import Plan
from cast_export.utils.cache import compute_digest

HELD_OUT_FRACTION = 0.2
MAX_HELD_OUT_IMAGES = 100
MIN_HELD_OUT_IMAGES = MIN_INTERVAL_CLUSTERS


def split_dataset(dataset: Dataset, seed: int) -> tuple[Dataset, Dataset]:
    """Return the train set and the held-out set. No group, and no near-duplicate image, is in both."""
    groups = [sample.group_id for sample in merge_duplicate_groups(dataset).samples]
    group_by_key = {sample.image.key: group for sample, group in zip(dataset.samples, groups, strict=True)}
    image_counts = Counter(group_by_key.values())
    if len(image_counts) < 2:
        raise InputError(
            f"{dataset.name} has too few distinct images to hold any out; a group or a set of "
            "near-duplicates counts as one. Give more images, or raise samples=COUNT."
        )
    shuffled_groups = list(image_counts)
    random.Random(seed).shuffle(shuffled_groups)
    remaining_count = min(HELD_OUT_FRACTION * len(group_by_key), MAX_HELD_OUT_IMAGES)
    held_out_groups: set[str] = set()
    for group in shuffled_groups:
        if image_counts[group] < 2 * remaining_count and len(held_out_groups) < len(image_counts) - 1:
            held_out_groups.add(group)
            remaining_count -= image_counts[group]
    held_out_groups = held_out_groups or {min(shuffled_groups, key=image_counts.__getitem__)}
    splits: tuple[list[Sample], list[Sample]] = [], []
    for sample, group in zip(dataset.samples, groups, strict=True):
        splits[group in held_out_groups].append(sample)
    return replace(dataset, samples=tuple(splits[0])), replace(dataset, samples=tuple(splits[1]))


def select_validation_set(plan: Plan, dataset: Dataset) -> Dataset:
    """Return up to `MAX_HELD_OUT_IMAGES` images of `dataset` that `plan` was not trained on."""
    unseen_set = select_unseen_samples(plan, dataset)
    if not unseen_set.samples:
        raise InputError(
            f"The plan was calibrated on every image of {dataset.name}, so none is left to check it on. "
            "Give other images as data=PATH."
        )
    return take_images(unseen_set, MAX_HELD_OUT_IMAGES)


def take_images(dataset: Dataset, image_count: int) -> Dataset:
    """Return the samples of the first `image_count` distinct images of `dataset`."""
    keys = set(list(dict.fromkeys(sample.image.key for sample in dataset.samples))[:image_count])
    return replace(dataset, samples=tuple(sample for sample in dataset.samples if sample.image.key in keys))


def shuffle_images(dataset: Dataset, seed: int) -> Dataset:
    """Return `dataset` in an image order from `seed`, so that a prefix of a sorted file is representative."""
    samples = sorted(dataset.samples, key=lambda sample: compute_digest([seed, sample.image.key]))
    return replace(dataset, samples=tuple(samples))


def select_builtin_padding(plan: Plan, held_out: Dataset, seed: int) -> list[Sample]:
    """Return the built-in samples that bring `held_out` to `MIN_HELD_OUT_IMAGES`, unseen ones first."""
    keys = {sample.image.key for sample in held_out.samples}
    if (missing_count := MIN_HELD_OUT_IMAGES - len(keys)) <= 0:
        return []
    builtin = make_builtin_dataset(8 * MIN_HELD_OUT_IMAGES, seed)
    candidates = {
        sample.image.key: sample
        for sample in (*select_unseen_samples(plan, builtin).samples, *builtin.samples)
    }
    return [sample for key, sample in candidates.items() if key not in keys][:missing_count]


def make_adversarial_pope(dataset: Dataset, other_samples: Sequence[Sample], seed: int) -> Pope:
    """Return POPE's adversarial questions on `dataset`.

    Args:
        dataset: The labeled images to ask about.
        other_samples: Their labels count too in the statistics from which absent objects are selected.
        seed: Seeds the selection of objects.
    """
    samples = dataset.samples
    questions = make_object_questions(
        samples,
        "adversarial",
        seed,
        statistics_from=[*other_samples, *samples],
        vocabulary=dataset.vocabulary,
    )
    if not questions:
        raise InputError(
            "No held-out image has one listed object and lacks another, so nothing can be asked about it. "
            "Give more images, or their `objects`."
        )
    return Pope.from_objects(questions)
