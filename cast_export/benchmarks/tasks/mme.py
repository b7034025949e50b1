"""MME: two yes/no questions per image, in 14 tasks."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from cast_export.benchmarks.base import Answer, Benchmark, Item, MetricEstimate, estimate_unparsed_count
from cast_export.benchmarks.inputs import BenchmarkInputs
from cast_export.benchmarks.logs import is_log_row
from cast_export.benchmarks.statistics import ClusterBootstrap
from cast_export.datasets.image_lookup import get_image_reference, list_visible_files, normalize_image_id
from cast_export.datasets.images import ImageBytes
from cast_export.datasets.readers import read_text
from cast_export.datasets.rows import IMAGE_COLUMNS, Row, normalize_column_name
from cast_export.dialogue import Decoding
from cast_export.errors import InputError
from cast_export.utils.cache import compute_digest

PERCEPTION_TASKS = (
    "existence",
    "count",
    "position",
    "color",
    "posters",
    "celebrity",
    "scene",
    "landmark",
    "artwork",
    "OCR",
)
COGNITION_TASKS = ("commonsense_reasoning", "numerical_calculation", "text_translation", "code_reasoning")
_INSTRUCTION = "Please answer yes or no."
_TASKS = {normalize_column_name(task): task for task in PERCEPTION_TASKS + COGNITION_TASKS}


def parse_yes_no(text: str) -> bool | None:
    """Apply the official rule to the first four characters of `text`. None is scored as incorrect."""
    prefix = text.lower()[:4]
    return True if "yes" in prefix else False if "no" in prefix else None


class Mme(Benchmark):
    name = "MME"
    decoding = Decoding(max_new_tokens=8, stop=".")
    answers_include_questions = True
    answer_columns = ("model_answer", "prediction", "response", "text")

    def __init__(self, items: Sequence[Item], labels: Sequence[bool], tasks: Sequence[str]) -> None:
        super().__init__(items)
        self._labels, self._tasks = labels, np.array(tasks)
        self._pair_ids = [item.id.rpartition("/")[0] for item in items]

    @classmethod
    def from_inputs(cls, inputs: BenchmarkInputs) -> Self:
        items, labels, tasks = [], [], []
        for source in inputs.data:
            rows_by_task: dict[str, list[tuple[int, Row]]] = {}
            for index, row in enumerate(cls.read_answer_rows(Path(source))):
                rows_by_task.setdefault(_parse_task(row), []).append((index, row))
            for task, indexed_rows in rows_by_task.items():
                for row, image, origin in inputs.resolve_questions(source, indexed_rows):
                    items.append(Item(cls.get_row_id(row), image, origin.question, origin=origin))
                    labels.append(row.parse_boolean("answer", "label"))
                    tasks.append(task)
        return cls(items, labels, tasks)

    @classmethod
    def read_answer_rows(cls, path: Path) -> Iterator[Row]:
        """Read the evaluation tool's TASK.txt files, the release's TASK directories, or a table."""
        files = [file for file in list_visible_files(path) or [path] if file.suffix.lower() == ".txt"]
        task_counts = Counter(file.stem for file in files if normalize_column_name(file.stem) in _TASKS)
        if duplicates := [task for task, count in task_counts.items() if count > 1]:
            raise InputError(
                f"{path} contains more than one {duplicates[0]}.txt. Give the directory of a single run."
            )
        rows = [row for file in files for row in _read_text_rows(file)]
        return iter(rows) if rows else map(_restore_logged_question, super().read_answer_rows(path))

    @classmethod
    def get_row_id(cls, row: Row) -> str:
        question = re.sub(r"\W", "", row.require_question().lower())
        question_id = row.get_text("question_id") or ""  # on the Hub, this is TASK/IMAGE
        image = question_id if "/" in question_id else get_image_reference(row)
        if isinstance(image, bytes):  # VLMEvalKit's results keep `image_path` and drop `image`
            image = row.get_text("image_path") or ImageBytes(image).name
        return f"{_parse_task(row)}/{normalize_image_id(image)}/{compute_digest(question)[:8]}"

    def get_cluster_ids(self) -> Sequence[str]:
        return self._pair_ids

    def estimate_metrics(
        self, answers: Sequence[Answer], bootstrap: ClusterBootstrap
    ) -> Iterator[MetricEstimate]:
        predictions = [parse_yes_no(answer.text) for answer in answers]
        is_correct = [
            prediction == label for prediction, label in zip(predictions, self._labels, strict=True)
        ]
        scores = {
            task: bootstrap.compute_percent(is_correct, mask)
            + bootstrap.compute_group_accuracy(is_correct, self._pair_ids, mask)
            for task in _TASKS.values()
            if (mask := self._tasks == task).any()
        }
        for label, tasks in (("Perception", PERCEPTION_TASKS), ("Cognition", COGNITION_TASKS)):
            if scores.keys() >= set(tasks):
                yield MetricEstimate(
                    label.lower(),
                    label,
                    np.sum([scores[task] for task in tasks], axis=0),
                    "higher",
                    2,
                    np.isin(self._tasks, tasks),
                )
        for task, score in scores.items():
            yield MetricEstimate(
                task.lower(), task.replace("_", " "), score, "higher", 2, self._tasks == task
            )
        yield estimate_unparsed_count([prediction is None for prediction in predictions], bootstrap)


def _restore_logged_question(row: Row) -> Row:
    """Return a row of an lmms-eval log with MME's own instruction and image name; any other `row` as is."""
    if not is_log_row(row):
        return row
    question = row.get_question()
    if question and _INSTRUCTION not in question:
        question = f"{question.splitlines()[0]} {_INSTRUCTION}"
    return row.replace(question=question, image=row.get(*IMAGE_COLUMNS, "question_id"))


def _parse_task(row: Row) -> str:
    name = row.require_text("category", "task")
    if normalize_column_name(name) not in _TASKS:
        raise row.make_error(f"{name} is not a task of MME. Use one of {', '.join(_TASKS.values())}.")
    return _TASKS[normalize_column_name(name)]


def _read_text_rows(file: Path) -> Iterator[Row]:
    is_task_file = normalize_column_name(file.stem) in _TASKS
    task = (
        file.stem
        if is_task_file
        else next((p.name for p in file.parents[:2] if normalize_column_name(p.name) in _TASKS), None)
    )
    if task is None:  # a README or a license
        return
    if not (text := read_text(file)).strip():
        raise InputError(f"{file} is empty. Write it again, or remove it.")
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        if line.strip():
            cells = line.split("\t", 3) if is_task_file else [file.stem, *line.split("\t", 2)]
            fields = dict(zip(("image", "question", "answer", "model_answer"), cells, strict=False))
            row = Row(
                fields | {"category": task, "image": f"{task}/{cells[0].strip()}"}, f"{file}, line {number}"
            )
            if len(cells) < 3:
                raise row.make_error(
                    "MME's fields are missing. Separate them with tabs, and keep each answer on one line."
                )
            yield row
