"""Multiple choice, in MMBench's columns or with a list of options."""

import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from string import ascii_uppercase
from typing import Self

import numpy as np

from cast_export.benchmarks.base import Answer, Benchmark, Item, MetricEstimate, estimate_count
from cast_export.benchmarks.inputs import BenchmarkInputs
from cast_export.benchmarks.statistics import ClusterBootstrap
from cast_export.datasets.rows import Row, normalize_column_name
from cast_export.dialogue import Decoding
from cast_export.errors import InputError

_ROTATION_STEP = 10**6  # MMBench adds this to a question's index each time it rotates the options
_MISSING_VALUES = (None, "nan")  # lmms-eval's copies hold the empty cells of pandas as text
_LETTER_PATTERNS = (
    r"^\W*([A-Za-z])\W*$",
    r"^\W*([A-Z])[.):,\n]",
    r"(?i:answer|option|choice)(?: is)?\W+([A-Z])\b(?! [a-z])",
)


def parse_choice(text: str, options: Mapping[str, str]) -> str | None:
    """Return the option letter in `text`, or else the letter of the only option that `text` quotes."""
    for pattern in _LETTER_PATTERNS:
        if (match := re.search(pattern, text)) and match[1].upper() in options:
            return match[1].upper()
    quoted_letters = [
        letter
        for letter, option in options.items()
        if re.search(rf"(?<!\w){re.escape(option.rstrip('.'))}(?!\w)", text, re.IGNORECASE)
    ]
    return quoted_letters[0] if len(quoted_letters) == 1 else None


class Choice(Benchmark):
    name = "Multiple choice"
    decoding = Decoding(max_new_tokens=16)
    supported_options = frozenset({"category"})
    answer_columns = ("prediction", "model_answer", "response", "text", "answer")

    def __init__(self, items: Sequence[Item], rows: Sequence[Row]) -> None:
        super().__init__(items)
        self._options = [_parse_options(row) for row in rows]
        self._references = [
            _parse_reference_letter(row, options) for row, options in zip(rows, self._options, strict=True)
        ]
        self._categories = np.array([_get_cell(row, "category") or "" for row in rows])
        self._question_ids = [
            (
                item.image.key if item.image else None,
                int(item.id) % _ROTATION_STEP if item.id.isdigit() else item.id,
            )
            for item in items
        ]

    @classmethod
    def from_inputs(cls, inputs: BenchmarkInputs) -> Self:
        items: list[Item] = []
        selected_rows = []
        for source, _, rows in inputs.read_sources():
            for row, image, origin in inputs.resolve_questions(
                source, _filter_category(rows, inputs.category)
            ):
                option_lines = [f"{letter}. {option}" for letter, option in _parse_options(row).items()]
                lines = [
                    _get_cell(row, "hint"),
                    row.require_question(),
                    *option_lines,
                    "Answer with the option's letter.",
                ]
                items.append(
                    Item(
                        cls.get_row_id(row) or str(len(items)),
                        image,
                        "\n".join(filter(None, lines)),
                        origin=origin,
                    )
                )
                selected_rows.append(row)
        return cls(items, selected_rows)

    def get_cluster_ids(self) -> Sequence[Hashable]:
        """Return the image keys. If the images are not named, a question's rotations form one cluster."""
        return [image_key or question_id for image_key, question_id in self._question_ids]

    def estimate_metrics(
        self, answers: Sequence[Answer], bootstrap: ClusterBootstrap
    ) -> Iterator[MetricEstimate]:
        predictions = [
            parse_choice(answer.text, options) for answer, options in zip(answers, self._options, strict=True)
        ]
        is_correct = [
            letter == reference for letter, reference in zip(predictions, self._references, strict=True)
        ]
        first_indices: dict[object, int] = {}
        is_unrotated = np.array(
            [first_indices.setdefault(key, index) == index for index, key in enumerate(self._question_ids)]
        )
        yield MetricEstimate(
            "accuracy", "Accuracy", bootstrap.compute_percent(is_correct, is_unrotated), "higher"
        )
        if not is_unrotated.all():
            circular = bootstrap.compute_group_accuracy(is_correct, self._question_ids)
            yield MetricEstimate("circular_accuracy", "Right in every rotation", circular, "higher")
        if len(categories := sorted(set(self._categories.tolist()))) > 1:
            for name in filter(None, categories):
                accuracy = bootstrap.compute_percent(is_correct, is_unrotated & (self._categories == name))
                yield MetricEstimate(
                    f"{name}/accuracy", name, accuracy, "higher", mask=self._categories == name
                )
        yield estimate_count(
            "unreadable", "No option chosen", [letter is None for letter in predictions], bootstrap
        )


def _get_cell(row: Row, *columns: str) -> str | None:
    text = row.get_text(*columns)
    return None if text in _MISSING_VALUES else text


def _parse_options(row: Row) -> dict[str, str]:
    option_list = row.get("options", "choices")
    if isinstance(option_list, list):
        options = dict(zip(ascii_uppercase, map(str, option_list), strict=False))
    else:
        letters = takewhile(row.find_column, ascii_uppercase)
        options = {letter: text for letter in letters if (text := _get_cell(row, letter))}
    if len(options) < 2:
        raise row.make_error(
            "there are no options. Give columns A, B, C and so on, or a list called `options`."
        )
    return options


def _parse_reference_letter(row: Row, options: Mapping[str, str]) -> str:
    if (answer := _get_cell(row, "answer", "label")) is None:
        raise row.make_error(
            "`answer` is missing or empty. Give a split with answers, such as MMBench's dev."
        )
    if (letter := parse_choice(answer, options)) is None:
        raise row.make_error(f"the answer {answer!r} is not an option. Give one of {', '.join(options)}.")
    return letter


def _filter_category(rows: Iterable[Row], category: str | None) -> Iterable[tuple[int, Row]]:
    """Return the `rows` in `category`, each after its index; all of them for None."""
    if category is None:
        return enumerate(rows)
    matches, names = [], set()
    for index, row in enumerate(rows):
        names.add(name := _get_cell(row, "category") or "none")
        if normalize_column_name(name) == normalize_column_name(category):
            matches.append((index, row))
    if matches:
        return matches
    categories = ", ".join(sorted(names))
    raise InputError(f"category={category} matches no question. The data's categories are: {categories}.")
