"""Samples, datasets and their label spaces."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

from cast_export.datasets.vocabulary import Vocabulary
from cast_export.dialogue import ImageSource
from cast_export.utils.cache import compute_digest


@dataclass(frozen=True)
class Sample:
    """An image with its optional question and object labels."""

    image: ImageSource
    question: str | None = None
    objects: frozenset[str] | None = None  # None: unlabeled. Empty: labeled, with no objects
    unsure: frozenset[str] = frozenset()  # neither present nor absent
    group_id: str = ""  # samples of one group stay in the same split; defaults to the image key
    # COCO classes that the detector found beyond `objects`. None: the detector was not applied.
    detected: frozenset[str] | None = None
    image_reference: str = field(default="", compare=False)  # the image name exactly as in the data

    def __post_init__(self) -> None:
        if not self.group_id:
            object.__setattr__(self, "group_id", self.image.key)

    def canonicalize_labels(self, vocabulary: Vocabulary) -> Sample:
        """Return a copy with class names for labels, and each class in one of the three sets at most."""
        objects = vocabulary.canonicalize_labels(self.objects or ())
        detected = vocabulary.canonicalize_labels(self.detected or ()) - objects
        return replace(
            self,
            objects=None if self.objects is None else objects,
            detected=None if self.detected is None else detected,
            unsure=vocabulary.canonicalize_labels(self.unsure) - objects - detected,
        )


@dataclass(frozen=True)
class LabelSpace:
    """The classes of a whole dataset, which every subset of its samples shares."""

    vocabulary: Vocabulary
    classes: frozenset[str]  # absent from each labeled image that does not list them
    is_mostly_coco: bool  # at least half of the label occurrences are COCO classes

    @classmethod
    def from_labels(
        cls,
        label_sets: Iterable[Iterable[str]],
        vocabulary: Vocabulary | None = None,
        declared_classes: Iterable[str] = (),
    ) -> LabelSpace:
        """Infer the label space of a dataset.

        Args:
            label_sets: The labels of each image.
            vocabulary: Vocabulary to extend with unknown labels; None for the built-in one.
            declared_classes: Classes that may have no occurrence, such as COCO's `categories`.
        """
        label_lists = [list(labels) for labels in label_sets]
        names = set(declared_classes).union(*label_lists)
        vocabulary = (vocabulary or Vocabulary.load_builtin()).with_labels(names)
        class_by_label = {name: vocabulary.get_class_name(name) for name in names}
        counts = Counter(
            name for labels in label_lists for name in {class_by_label[label] for label in labels}
        )
        classes = frozenset(class_by_label.values())
        if classes <= vocabulary.coco_classes:
            classes = vocabulary.coco_classes
        elif classes <= vocabulary.file_classes:
            classes |= vocabulary.file_classes - vocabulary.coco_classes
        coco_count = sum(counts[name] for name in vocabulary.coco_classes)
        return cls(vocabulary, classes, 2 * coco_count >= counts.total())

    @property
    def unlisted_coco_classes(self) -> frozenset[str]:
        """COCO classes whose absence the labels do not establish."""
        return self.vocabulary.coco_classes - self.classes


@dataclass(frozen=True)
class Dataset:
    name: str  # never a path: it is published in model cards
    samples: tuple[Sample, ...]
    label_source: str  # provenance of the object lists
    # Derived from `samples` if omitted. `dataclasses.replace` keeps it.
    label_space: LabelSpace = field(default=None, compare=False, repr=False)  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if self.label_space is None:
            label_space = LabelSpace.from_labels(sample.objects or () for sample in self.samples)
            object.__setattr__(self, "label_space", label_space)

    @property
    def vocabulary(self) -> Vocabulary:
        return self.label_space.vocabulary

    @property
    def image_count(self) -> int:
        return len({sample.image.key for sample in self.samples})

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the images, questions and labels. It is independent of file names and formats."""
        return compute_digest(
            [
                (
                    sample.image.key,
                    sample.question,
                    None if sample.objects is None else sorted(sample.objects),
                    sorted(sample.unsure),
                    *([sorted(sample.detected)] if sample.detected else []),
                )
                for sample in self.samples
            ]
        )
