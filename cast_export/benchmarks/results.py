"""Write and read a run's output directory: answer files, results, and the settings to score them again."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field

from cast_export.benchmarks.base import Answer, AnswersByVariant, Benchmark
from cast_export.benchmarks.comparison import Comparison
from cast_export.benchmarks.inputs import LABELS_FILE, BenchmarkInputs
from cast_export.datasets.loading import get_dataset_name
from cast_export.datasets.rows import Row
from cast_export.errors import InputError
from cast_export.record import RECORD_FILE, Record
from cast_export.schemas import RunSummary, StoredModel

DATA_VERSION = 2


class AnswerRow(StoredModel):
    """One line of an answer file that `evaluate` writes. A field that is None is omitted."""

    variant_name: str = Field(alias="arm")
    split: str | None = None
    item_id: str = Field(alias="item")
    image_name: str | None = Field(default=None, alias="image")
    prompt: str
    text: str
    yes_margin: float | None = None
    verdict: str | None = None
    is_truncated: bool | None = Field(default=None, alias="truncated")


class AnswerFile(NamedTuple):
    """An answer file's rows. They stay untyped, because other tools and spreadsheets change the columns."""

    path: Path
    rows: list[Row]


def save_run(
    output_directory: Path,
    benchmark: Benchmark,
    inputs: BenchmarkInputs,
    answers: AnswersByVariant,
    comparison: Comparison,
) -> None:
    """Write a run's files.

    Args:
        output_directory: An existing directory.
        benchmark: The benchmark that was run.
        inputs: The options that `benchmark` was read with.
        answers: One answer per item, by variant name.
        comparison: The result, written as results.json and results.md.
    """
    file_names = {
        variant: f"{number}-{re.sub(r'[^0-9A-Za-z.]+', '-', variant)[:80]}.jsonl"
        for number, variant in enumerate(answers, 1)
    }
    for variant, file_name in file_names.items():
        _write_json_lines(output_directory / file_name, _dump_answers(benchmark, variant, answers[variant]))
    if benchmark.detected_labels:
        _write_json_lines(output_directory / LABELS_FILE, benchmark.detected_labels)
    benchmark.write_extra_files(output_directory, answers)
    results_json = json.dumps(comparison.as_dict(), indent=2)
    (output_directory / "results.json").write_text(results_json + "\n", encoding="utf-8")
    (output_directory / "results.md").write_text(comparison.table() + "\n", encoding="utf-8")
    summary = RunSummary(
        benchmark=benchmark.name,
        files=tuple(file_names.values()),
        data=tuple(map(get_dataset_name, inputs.data)),
        samples=inputs.samples,
        seed=inputs.seed,
        splits=inputs.splits,
        category=inputs.category,
        prompt=inputs.prompt,
        decoding=asdict(benchmark.decoding),
        data_version=DATA_VERSION,
    )
    Record("answers", details=summary.to_dict()).save(output_directory)


def load_saved_answers(
    benchmark_class: type[Benchmark], paths: Sequence[Path]
) -> tuple[dict[str, AnswerFile], RunSummary | None]:
    """Return the answer files by variant name, and the run that wrote `paths[0]` if `evaluate` did.

    Args:
        benchmark_class: The benchmark that the answers must belong to.
        paths: Answer files, or output directories of `evaluate`.
    """
    if not paths:
        raise InputError("`answers` is empty. Give at least one answer file.")
    runs = [_load_run_summary(benchmark_class, path) for path in paths]
    answer_files: dict[str, AnswerFile] = {}
    for path, run in zip(paths, runs, strict=True):
        for file in [path / name for name in run.files] if run and path.is_dir() else [path]:
            rows = list(benchmark_class.read_answer_rows(file))
            if not rows:
                raise InputError(f"{file} contains no answers. Give the file that the model's run wrote.")
            name = rows[0].get_text("arm") or file.resolve().stem
            unique_name = f"{name} ({len(answer_files) + 1})" if name in answer_files else name
            answer_files[unique_name] = AnswerFile(file, rows)
    return answer_files, runs[0]


def restore_run_inputs(
    inputs: BenchmarkInputs, answer_file: AnswerFile, run: RunSummary | None
) -> BenchmarkInputs:
    """Return `inputs` with the saved labels and image selection of the `run` that wrote `answer_file`.

    If `inputs.data` is empty, the saved labels become the data.
    """
    if run is None:
        return inputs
    if (labels_path := answer_file.path.with_name(LABELS_FILE)).is_file():
        inputs = replace(inputs, saved_labels_path=labels_path, data=inputs.data or (labels_path,))
    if run.data_version == 1:
        items = tuple((row.get_text("split") or "", row.get_text("item") or "") for row in answer_file.rows)
        inputs = replace(inputs, samples_in_row_order=True, saved_items=items)
    return inputs


def _load_run_summary(benchmark_class: type[Benchmark], path: Path) -> RunSummary | None:
    directory = path if path.is_dir() else path.parent
    if not Record.exists(directory) or (record := Record.load(directory)).kind != "answers":
        return None
    run = RunSummary.from_dict(record.details, str(directory / RECORD_FILE))
    if not (path.is_dir() or path.name in run.files):
        return None
    if run.benchmark != benchmark_class.name:
        raise InputError(
            f"{path} contains answers to {run.benchmark}, not {benchmark_class.name}. Name that benchmark."
        )
    return run


def _dump_answers(benchmark: Benchmark, variant: str, answers: Sequence[Answer]) -> Iterator[dict[str, Any]]:
    for item, answer in zip(benchmark.items, answers, strict=True):
        yield AnswerRow(
            variant_name=variant,
            split=item.split or None,
            item_id=item.id,
            image_name=item.image.name if item.image else None,
            prompt=item.prompt,
            text=answer.raw_text,
            yes_margin=answer.yes_margin,
            verdict=answer.verdict,
            is_truncated=answer.is_truncated,
        ).model_dump(exclude_none=True)


def _write_json_lines(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
