"""Read Label Studio's JSON, JSON-MIN and CSV exports."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from cast_export.datasets.cells import parse_serialized
from cast_export.datasets.image_lookup import is_image_name
from cast_export.datasets.rows import IMAGE_COLUMNS, LABEL_COLUMNS, OBJECT_COLUMNS, QUESTION_COLUMNS, Row

logger = logging.getLogger(__name__)

_CHOICE_COLUMNS = (*OBJECT_COLUMNS, "choice", "choices", *LABEL_COLUMNS)


class _Annotation(NamedTuple):
    """One person's labels for one image."""

    region_labels: set[str]
    choices: set[str]


def is_label_studio_row(row: Row) -> bool:
    """Return whether `row` is a task of the JSON export, or an annotation of a flat export."""
    return _is_task(row) or bool(row.find_column("annotation_id") and row.find_column("annotator"))


def read_label_studio_rows(rows: Iterable[Row]) -> Iterator[Row]:
    """Yield one row per image. A label that only some of the image's annotations have is `unsure`.

    Choices are the labels only if no annotation has a region: beside boxes, they are attributes.
    """
    row_by_key: dict[tuple[str | None, str | None], Row] = {}
    annotations_by_key: defaultdict[tuple[str | None, str | None], list[_Annotation]] = defaultdict(list)
    for row in rows:
        data = Row(row.get("data"), row.location) if _is_task(row) else row
        fields = {"image": _find_image(data), "question": data.get_text(*QUESTION_COLUMNS)}
        key = (fields["image"], fields["question"])
        row_by_key.setdefault(key, Row(fields, row.location))
        annotations_by_key[key] += _parse_task(row) if _is_task(row) else _parse_flat_row(row)
    annotations = [annotation for group in annotations_by_key.values() for annotation in group]
    has_regions = any(annotation.region_labels for annotation in annotations)
    choices = set().union(*(annotation.choices for annotation in annotations))
    if has_regions and choices:
        logger.warning(f"Region labels are the object lists; the choices {sorted(choices)[:5]} are not read.")
    elif not has_regions and not choices:
        logger.warning(
            f"{row.location}: no task has region labels or choices, so there are no object lists. "
            f"The columns are {', '.join(row.column_names)}."
        )
    for key, row in row_by_key.items():
        label_sets = [item.region_labels if has_regions else item.choices for item in annotations_by_key[key]]
        if label_sets and (has_regions or choices):
            objects = set.intersection(*label_sets)
            yield row.replace(objects=sorted(objects), unsure=sorted(set.union(*label_sets) - objects))
        else:
            yield row


def _is_task(row: Row) -> bool:
    return isinstance(row.get("data"), dict) and bool(
        row.find_column("annotations", "completions", "predictions")
    )


def _find_image(data: Row) -> str:
    """Return the image of a task, whose key the labeling configuration defines."""
    texts = (str(data.get(column)) for column in data.column_names)
    image = data.get_text(*IMAGE_COLUMNS) or next(
        (text for text in texts if is_image_name(text) or is_image_name(text.partition("?")[0])), None
    )
    if image is None:
        raise data.make_missing_error("image")
    return image


def _parse_task(task: Row) -> list[_Annotation]:
    """Return the submitted annotations, or only the ground truth if there is one. Predictions are ignored."""
    records = task.get("annotations", "completions") or []
    if not isinstance(records, list):
        raise task.make_error("`annotations` must be a list. Export the project again as JSON.")
    submitted = [row for record in records if not (row := Row(record, task.location)).get("was_cancelled")]
    return [
        _parse_values(Row(result, task.location).get("value") for result in row.get("result") or ())
        for row in [row for row in submitted if row.get("ground_truth")] or submitted
    ]


def _parse_flat_row(row: Row) -> list[_Annotation]:
    """Return the annotation of a JSON-MIN or CSV row, which has a column for each labeling control."""
    if row.get("annotation_id") is None:
        return []
    cells = [parse_serialized(row.get(column)) for column in row.column_names]
    annotation = _parse_values(
        value for cell in cells for value in (cell if isinstance(cell, list) else [cell])
    )
    choice = parse_serialized(row.get(*_CHOICE_COLUMNS))
    if isinstance(choice, str):  # a single choice is exported as bare text
        annotation.choices.add(choice)
    return [annotation]


def _parse_values(values: Iterable[Any]) -> _Annotation:
    annotation = _Annotation(set(), set())
    for value in values:
        for key, names in value.items() if isinstance(value, dict) else ():
            if not isinstance(names, list):
                continue
            if key.endswith("labels"):  # rectanglelabels, polygonlabels, brushlabels and the like
                annotation.region_labels.update(map(str, names))
            elif key == "choices":
                annotation.choices.update(map(str, names))
            elif key == "taxonomy":  # each item is a path from the root of the taxonomy
                annotation.choices.update(str(path[-1]) for path in names if path)
    return annotation
