"""Generate POPE-style yes/no questions from object lists."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple, get_args

from cast_export.datasets.builtin import (
    has_only_builtin_samples,
    infer_label_space,
    is_mosaic,
    list_distractors,
)
from cast_export.datasets.readers import read_text
from cast_export.datasets.resources import RESOURCE_DIRECTORY
from cast_export.datasets.samples import Sample
from cast_export.datasets.vocabulary import Vocabulary
from cast_export.dialogue import ImageSource

NegativeSampling = Literal["random", "popular", "adversarial"]
NEGATIVE_SAMPLINGS: tuple[NegativeSampling, ...] = get_args(NegativeSampling)


class ObjectQuestion(NamedTuple):
    image: ImageSource
    name: str
    present: bool


def make_object_questions(
    samples: Sequence[Sample],
    sampling: NegativeSampling,
    seed: int = 0,
    pairs_per_image: int = 3,
    statistics_from: Sequence[Sample] | None = None,
    vocabulary: Vocabulary | None = None,
) -> list[ObjectQuestion]:
    """Return pairs of questions, about a present and then an absent class, for each labeled image.

    Args:
        samples: Samples to query. Those without an object list are skipped.
        sampling: Selects the absent class: any (random), the most frequent (popular), or the one that
            co-occurs most with the present class (adversarial). For a mosaic, adversarial selects one of
            the distractors of its source images.
        seed: Seed of the selection.
        pairs_per_image: Maximum pair count. An image with an empty list gets only the absent classes.
        statistics_from: Samples that supply the absent classes and their frequencies; None for `samples`.
            A co-occurrence prior is added if their labels are exhaustive or all empty.
        vocabulary: Maps labels to class names; None for the built-in one.
    """
    reference_samples = samples if statistics_from is None else statistics_from
    vocabulary = infer_label_space([*reference_samples, *samples], vocabulary).vocabulary
    weighted_lists = [
        (1.0, sorted(vocabulary.canonicalize_labels(sample.objects or ())))
        for sample in merge_labeled_samples(reference_samples)
    ]
    is_exhaustive = _has_exhaustive_labels(reference_samples)
    uses_prior = is_exhaustive or not any(names for _, names in weighted_lists)
    if uses_prior:
        for weight, names in _load_cooccurrence_prior(total_weight=3 * max(len(weighted_lists), 1)):
            classes = dict.fromkeys(map(vocabulary.get_class_name, names))
            weighted_lists.append(
                (weight, [name for name in classes if is_exhaustive or name in vocabulary.coco_classes])
            )
    frequency: defaultdict[str, float] = defaultdict(float)
    cooccurrence: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    for weight, names in weighted_lists:
        for name in names:
            frequency[name] += weight
            for other_name in names:
                cooccurrence[name][other_name] += weight
    candidates = sorted(frequency)

    questions = []
    shared_rng = random.Random(seed)
    for merged_sample in merge_labeled_samples(samples):
        sample = merged_sample.canonicalize_labels(vocabulary)
        # A mosaic's questions do not depend on the order of `samples`.
        rng = random.Random(f"{seed} {sample.image.name}") if is_mosaic(sample) else shared_rng
        distractors = list_distractors(sample) if sampling == "adversarial" else []
        objects = sorted(sample.objects or ())
        excluded = {*objects, *sample.unsure, *(sample.detected or ())}
        present_names: list[str | None] = [*rng.sample(objects, min(pairs_per_image, len(objects)))]
        for present_name in present_names or [None] * pairs_per_image:
            absent_names = [name for name in candidates if name not in excluded]
            if not absent_names:
                break
            scores = cooccurrence[present_name] if sampling == "adversarial" and present_name else frequency
            if absent_distractors := [
                name for name in distractors if vocabulary.get_class_name(name) not in excluded
            ]:
                absent_name = rng.choice(absent_distractors)
            elif sampling == "random":
                absent_name = rng.choice(absent_names)
            elif uses_prior:  # the argmax of a fixed prior would give the same negatives for every image
                weights = [scores[name] + frequency[name] / 100 for name in absent_names]
                absent_name = rng.choices(absent_names, weights)[0]
            else:
                absent_name = max((scores[name], frequency[name], name) for name in absent_names)[2]
            excluded |= {absent_name, vocabulary.get_class_name(absent_name)}
            if present_name:
                questions.append(ObjectQuestion(sample.image, present_name, True))
            questions.append(ObjectQuestion(sample.image, absent_name, False))
    return questions


def merge_labeled_samples(samples: Sequence[Sample]) -> list[Sample]:
    """Return one sample per labeled image, with the union of the labels of its `samples`."""
    merged: dict[str, Sample] = {}
    for sample in samples:
        if sample.objects is not None:
            previous = merged.get(sample.image.key, sample)
            objects = sample.objects.union(previous.objects or ())
            merged[sample.image.key] = replace(
                previous,
                objects=objects,
                unsure=(previous.unsure | sample.unsure) - objects,
                detected=previous.detected
                if sample.detected is None
                else sample.detected.union(previous.detected or ()),
            )
    return list(merged.values())


def _has_exhaustive_labels(samples: Sequence[Sample]) -> bool:
    """Return whether the labels establish the absence of every class in the prior that they omit.

    The prior covers all COCO classes. Only the built-in labels are known to be exhaustive for it.
    """
    return has_only_builtin_samples(samples)


def _load_cooccurrence_prior(total_weight: float) -> Iterator[tuple[float, list[str]]]:
    """Return the model-written (weight, co-occurring object names), scaled to sum to `total_weight`."""
    entries = [line.split(": ") for line in read_text(RESOURCE_DIRECTORY / "scenes.txt").splitlines()]
    scale = total_weight / sum(int(weight) for weight, _ in entries)
    return ((int(weight) * scale, names.split(", ")) for weight, names in entries)
