"""Match each benchmark item with a row of an answer file, from this tool or another."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from cast_export.benchmarks.base import Answer, Benchmark
from cast_export.benchmarks.comparison import format_count
from cast_export.benchmarks.logs import RESPONSE_COLUMN, get_document_index, is_log_row
from cast_export.datasets.rows import Row
from cast_export.errors import InputError

_FAILED_REQUEST = re.compile(r"Fail(ed)? to obtain answer\b")  # VLMEvalKit saves this as the prediction


def get_answer_id(benchmark_class: type[Benchmark], row: Row) -> str:
    """Return the id of the item that `row` answers, or "" if it has none."""
    try:
        return row.get_text("item") or benchmark_class.get_row_id(row)
    except InputError:
        if is_log_row(row):  # matched by `doc_id` instead
            return ""
        raise


def find_answer_column(benchmark_class: type[Benchmark], row: Row) -> str | None:
    """Return the column of `row` that holds the model's answer."""
    return row.find_column(RESPONSE_COLUMN, *benchmark_class.answer_columns)


def match_answers(benchmark: Benchmark, path: Path, rows: Sequence[Row]) -> list[Answer]:
    """Return one answer per item from the `rows` of `path`. A failed request is an empty answer."""
    matched_rows = _match_rows(benchmark, path, rows)
    for index, row in enumerate(matched_rows):
        if not benchmark.is_matching_row(index, row):
            item = benchmark.items[index]
            raise row.make_error(
                f"this answers another question than {item.prompt!r} ({item.id}). "
                "Give the data that the model was run on."
            )
    answers = [_parse_answer(benchmark, row) for row in matched_rows]
    is_blank = (
        answer.raw_text in ("", item.prompt) for answer, item in zip(answers, benchmark.items, strict=True)
    )
    # In this tool's files, an empty text is a valid answer.
    if all(is_blank) and not rows[0].find_column("item"):
        raise InputError(
            f"{path} contains questions, but no answers. Give the file that the model's run wrote."
        )
    return [replace(a, raw_text="") if _FAILED_REQUEST.match(a.raw_text) else a for a in answers]


def describe_unscored_rows(benchmark: Benchmark, path: Path, rows: Sequence[Row]) -> Iterator[str]:
    """Yield notes on the `rows` of `path` that match no item, or that record a failed request."""
    matched_rows = set(_match_rows(benchmark, path, rows))
    if extra_count := len(rows) - len(matched_rows):
        yield f"Not in the data, so not scored: {extra_count:,} of {path.name}'s answers."
    texts = (_parse_answer(benchmark, row).raw_text for row in matched_rows)
    if failed_count := sum(bool(_FAILED_REQUEST.match(text)) for text in texts):
        yield f"Scored as empty answers: {format_count(failed_count, 'failed request')} in {path.name}."


def _match_rows(benchmark: Benchmark, path: Path, rows: Sequence[Row]) -> list[Row]:
    """Return one row per item: by id, by a log's `doc_id` if its ids do not suffice, or else in order."""
    row_ids = [get_answer_id(type(benchmark), row) for row in rows]
    origins = [item.origin for item in benchmark.items if item.origin]
    is_single_source = len(origins) == len(benchmark.items) and len({o.source for o in origins}) == 1
    has_unique_ids = len(set(row_ids)) == len(rows) and {item.id for item in benchmark.items} <= set(row_ids)
    if is_single_source and is_log_row(rows[0]) and not has_unique_ids:
        row_indices = list(dict.fromkeys(origin.row_index for origin in origins))
        row_keys = [(("", f"doc_id {get_document_index(row)}"), row) for row in rows]
        rows = _match_keys(path, [("", f"doc_id {index}") for index in row_indices], row_keys)
        rows_by_index = dict(zip(row_indices, rows, strict=True))
        return [rows_by_index[origin.row_index] for origin in origins]
    if any(row_ids):
        item_splits = {item.split for item in benchmark.items}
        splits_by_row = [
            (row.get_text("split") or "",) if row.find_column("item") else benchmark.get_row_splits(row)
            for row in rows
        ]
        row_splits = {split for splits in splits_by_row for split in splits}
        needs_splits = len(item_splits) > 1 and not is_single_source
        if needs_splits and not any(row_splits):
            raise InputError(f"{path} does not name the split of each answer. Score one data=PATH at a time.")
        if needs_splits or item_splits <= row_splits:
            row_keys = [
                ((split, row_id), row)
                for splits, row_id, row in zip(splits_by_row, row_ids, rows, strict=True)
                for split in splits
            ]
            return _match_keys(path, [(item.split, item.id) for item in benchmark.items], row_keys)
    # A data row in several splits has an item in each, and one answer.
    question_keys = [item.origin or index for index, item in enumerate(benchmark.items)]
    question_ids = {key: item.id for key, item in zip(question_keys, benchmark.items, strict=True)}
    if any(row_ids):
        row_keys = [(("", row_id), row) for row_id, row in zip(row_ids, rows, strict=True)]
        rows = _match_keys(path, [("", item_id) for item_id in question_ids.values()], row_keys)
    elif len(rows) != len(question_ids):
        raise InputError(
            f"{path} has {format_count(len(rows), 'answer')} without ids, not {len(question_ids):,}. "
            "Give each answer its question_id, or give one answer for each question, in order."
        )
    rows_by_question = dict(zip(question_ids, rows, strict=True))
    return [rows_by_question[key] for key in question_keys]


def _match_keys(
    path: Path, keys: Sequence[tuple[str, str]], row_keys: Sequence[tuple[tuple[str, str], Row]]
) -> list[Row]:
    """Return the row of `path` for each (split, id) in `keys`. Rows with the same key match in order."""
    rows_by_key: defaultdict[tuple[str, str], list[Row]] = defaultdict(list)
    for key, row in row_keys:
        rows_by_key[key].append(row)
    key_counts = Counter(keys)
    if missing_keys := [key for key, count in key_counts.items() if len(rows_by_key[key]) < count]:
        raise InputError(
            f"{path} has no answer to {len(missing_keys):,} of the {len(keys):,} questions, such as "
            f"{' '.join(filter(None, missing_keys[0]))}. "
            "Finish the run, or score the first images with samples=N."
        )
    for key, count in key_counts.items():
        if len(rows_by_key[key]) > count:
            raise rows_by_key[key][count].make_error(
                f"{key[1]} is answered twice. Keep one run in each file."
            )
    return [rows_by_key[key].pop(0) for key in keys]


def _parse_answer(benchmark: Benchmark, row: Row) -> Answer:
    column = find_answer_column(type(benchmark), row)
    if column is None:
        raise row.make_missing_error(benchmark.answer_columns[-1])
    margin_text = row.get_text("yes_margin")
    try:
        yes_margin = None if margin_text is None else float(margin_text)
    except ValueError:
        raise row.make_error(
            f"`yes_margin` is {margin_text!r}. Give a number with a decimal point, or omit it."
        ) from None
    verdict = (row.get_text("verdict") or "") if row.find_column("verdict") else None
    return Answer(row.get_text(column) or "", yes_margin, verdict, _parse_truncation(row))


def _parse_truncation(row: Row) -> bool | None:
    if row.get("truncated") is not None:
        return row.parse_boolean("truncated")
    finish_reason = row.get_text("finish_reason")
    return None if finish_reason is None else finish_reason.lower() in ("length", "max_tokens")
