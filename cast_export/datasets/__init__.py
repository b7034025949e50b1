"""Images, questions and object labels. torch is imported only when the detector runs."""

from cast_export.datasets.builtin import add_builtin_samples
from cast_export.datasets.controls import ControlQuestion, make_control_questions
from cast_export.datasets.detector import label_objects, list_detected_labels
from cast_export.datasets.images import ImageFile
from cast_export.datasets.inflection import add_article
from cast_export.datasets.loading import read_dataset
from cast_export.datasets.questions import ObjectQuestion, make_object_questions
from cast_export.datasets.samples import Dataset, Sample
from cast_export.datasets.vocabulary import Mention, Vocabulary

__all__ = [
    "ControlQuestion",
    "Dataset",
    "ImageFile",
    "Mention",
    "ObjectQuestion",
    "Sample",
    "Vocabulary",
    "add_article",
    "add_builtin_samples",
    "label_objects",
    "list_detected_labels",
    "make_control_questions",
    "make_object_questions",
    "read_dataset",
]
