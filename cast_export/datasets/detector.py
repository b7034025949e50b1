"""Model-labelled COCO classes, for images without an object list and for classes that no list covers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from cast_export.datasets.builtin import is_mosaic
from cast_export.datasets.questions import merge_labeled_samples
from cast_export.datasets.rows import DATASET_CLASSES_COLUMN
from cast_export.datasets.samples import Dataset, Sample
from cast_export.datasets.vocabulary import Vocabulary
from cast_export.dialogue import ImageSource
from cast_export.utils import distributed
from cast_export.utils.cache import Cache

DETECTOR_MODEL_ID = "facebook/detr-resnet-50"
PRESENT_THRESHOLD = 0.9
ABSENT_THRESHOLD = 0.2  # a class that scores between the thresholds is `unsure`, and is never queried


class Detection(NamedTuple):
    present: frozenset[str]
    unsure: frozenset[str]


def label_objects(dataset: Dataset, device: str = "auto") -> Dataset:
    """Return `dataset` with the detector's labels, which are cached by image and detector revision.

    Args:
        dataset: Only the samples that `select_samples_for_detection` returns are processed.
        device: A torch device, or "auto" for the available accelerator.
    """
    images = {sample.image.key: sample.image for sample in select_samples_for_detection(dataset)}
    if not images:
        return dataset
    cache = Cache("detections", [DETECTOR_MODEL_ID, _resolve_revision()])
    local_keys = distributed.shard_items(list(images))
    local_scores = {key: cache.get(key) for key in local_keys}
    uncached_images = [images[key] for key in local_keys if local_scores[key] is None]
    for image, scores in zip(uncached_images, _detect_objects(uncached_images, device), strict=False):
        local_scores[image.key] = cache.put(image.key, scores)
    detections = {
        key: Detection(
            frozenset(name for name, score in scores.items() if score >= PRESENT_THRESHOLD),
            frozenset(
                name for name, score in scores.items() if ABSENT_THRESHOLD <= score < PRESENT_THRESHOLD
            ),
        )
        for key, scores in zip(images, distributed.gather_shards(list(local_scores.values())), strict=True)
    }
    return apply_detections(dataset, detections)


def select_samples_for_detection(dataset: Dataset) -> list[Sample]:
    """Return the samples without an object list, and those with a COCO class that no label decides."""
    unlisted_classes = dataset.label_space.unlisted_coco_classes
    return [
        sample
        for sample in dataset.samples
        if sample.objects is None
        or (sample.detected is None and not is_mosaic(sample) and not unlisted_classes <= sample.unsure)
    ]


def apply_detections(dataset: Dataset, detections: Mapping[str, Detection]) -> Dataset:
    """Return `dataset` with `detections` merged in. The data's own labels take precedence.

    Args:
        dataset: Labeled or unlabeled samples.
        detections: Detector results by image key.
    """
    vocabulary = dataset.vocabulary
    unlisted_classes = dataset.label_space.unlisted_coco_classes
    undetectable_classes = dataset.label_space.classes - vocabulary.coco_classes
    # An image with an object list in one row has it in all of its rows.
    labeled_by_key = {sample.image.key: sample for sample in merge_labeled_samples(dataset.samples)}

    def update_sample(sample: Sample) -> Sample:
        key = sample.image.key
        if sample.objects is None and key in labeled_by_key:
            sample = replace(
                sample, objects=labeled_by_key[key].objects, unsure=sample.unsure | labeled_by_key[key].unsure
            )
        if key not in detections or (sample.objects is not None and sample.detected is not None):
            return sample
        present, unsure = map(vocabulary.canonicalize_labels, detections[key])
        if sample.objects is None:
            unsure |= sample.unsure | undetectable_classes
            sample = replace(sample, objects=present, unsure=unsure, detected=frozenset())
        elif unlisted_classes:
            detected = (present & unlisted_classes) - vocabulary.canonicalize_labels(sample.unsure)
            sample = replace(sample, unsure=sample.unsure | (unsure & unlisted_classes), detected=detected)
        return sample.canonicalize_labels(vocabulary)

    samples = tuple(map(update_sample, dataset.samples))
    label_source = f"model-labelled by {DETECTOR_MODEL_ID}"
    if all(
        updated.detected == original.detected
        for updated, original in zip(samples, dataset.samples, strict=True)
    ):
        label_source = dataset.label_source
    elif not all(map(is_mosaic, labeled_by_key.values())):
        label_source = f"partly {dataset.label_source}, partly {label_source}"
    return replace(dataset, samples=samples, label_source=label_source)


def list_detected_labels(dataset: Dataset) -> list[dict[str, Any]]:
    """Return the rows of a data file that reproduces `dataset`, or [] if it has no detector labels."""
    samples = [sample for sample in dataset.samples if not is_mosaic(sample)]
    if all(sample.detected is None for sample in samples):
        return []
    rows = []
    for sample in samples:
        row = {
            "image": sample.image_reference or sample.image.name,
            "question": sample.question,
            "photograph": None if sample.group_id == sample.image.key else sample.group_id,
            "objects": None if sample.objects is None else sorted(sample.objects),
            "detected_objects": None if sample.detected is None else sorted(sample.detected),
            "unsure": sorted(sample.unsure),
        }
        rows.append({column: value for column, value in row.items() if value is not None})
    classes = dataset.label_space.classes
    unnamed_classes = classes.difference(*(sample.objects or () for sample in samples))
    if unnamed_classes and classes != dataset.vocabulary.coco_classes:
        rows[0][DATASET_CLASSES_COLUMN] = sorted(unnamed_classes)
    return rows


def _resolve_revision() -> str | None:
    from cast_export.architectures.source import resolve_model_source

    return resolve_model_source(DETECTOR_MODEL_ID).revision


def _detect_objects(images: Sequence[ImageSource], device: str) -> Iterator[dict[str, float]]:
    """Yield, for each image, the maximum probability of each COCO class over all predicted boxes."""
    import torch
    from transformers import AutoImageProcessor, AutoModelForObjectDetection

    from cast_export.architectures.source import resolve_model_source
    from cast_export.utils.progress import track_progress

    model_directory = resolve_model_source(DETECTOR_MODEL_ID).download_weights().directory
    if device == "auto":
        device = str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    processor = AutoImageProcessor.from_pretrained(model_directory)
    model = AutoModelForObjectDetection.from_pretrained(model_directory).to(device).eval()
    coco_classes = Vocabulary.load_builtin().names
    classes = {index: name for index, name in model.config.id2label.items() if name in coco_classes}
    for image in track_progress(images, "Detecting objects"):
        with torch.inference_mode():
            logits = model(**processor(images=image.open(), return_tensors="pt").to(device)).logits
        max_scores = logits[0].softmax(-1).amax(0).tolist()
        yield {name: max_scores[index] for index, name in classes.items()}
