"""Score answer files, without a model or an image."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

from cast_export.benchmarks.base import AnswersByVariant, Benchmark, compare_answers
from cast_export.benchmarks.comparison import Comparison, format_count
from cast_export.benchmarks.inputs import BenchmarkInputs
from cast_export.benchmarks.judge import Judge, apply_judge
from cast_export.benchmarks.logs import RESPONSE_COLUMN
from cast_export.benchmarks.matching import (
    describe_unscored_rows,
    find_answer_column,
    get_answer_id,
    match_answers,
)
from cast_export.benchmarks.registry import read_benchmark
from cast_export.benchmarks.results import (
    AnswerFile,
    load_saved_answers,
    restore_run_inputs,
)
from cast_export.benchmarks.tasks.mhumaneval import MHumanEval
from cast_export.datasets.formats.splits import ALL_SPLITS
from cast_export.datasets.questions import NegativeSampling
from cast_export.errors import InputError
from cast_export.schemas import RunSummary


def score_answer_files(
    benchmark_class: type[Benchmark],
    paths: Sequence[Path],
    inputs: BenchmarkInputs,
    *,
    seed: int | None,
    judge: Judge | None,
    sheet_paths: Sequence[Path],
) -> Comparison:
    """Compare each answer file with the first.

    Args:
        benchmark_class: The benchmark that was run.
        paths: Answer files, or output directories of `evaluate`.
        inputs: The data options. An unset one takes its value from the run that wrote `paths[0]`.
        seed: The seed that generated the questions; None for that run's.
        judge: The judge of a judged benchmark.
        sheet_paths: MHumanEval's completed sheets, one per annotator.
    """
    answer_files, run = load_saved_answers(benchmark_class, paths)
    inputs = _complete_inputs(benchmark_class, inputs, next(iter(answer_files.values())), run)
    if seed is not None:
        inputs = replace(inputs, seed=seed)
    for answer_file in answer_files.values():
        _reject_reference_answers(benchmark_class, inputs, answer_file)
    benchmark = read_benchmark(benchmark_class, inputs)
    answers: AnswersByVariant = {name: match_answers(benchmark, *file) for name, file in answer_files.items()}
    notes = [note for file in answer_files.values() for note in describe_unscored_rows(benchmark, *file)]
    if sheet_paths and isinstance(benchmark, MHumanEval):
        answers = {name: benchmark.apply_marks(answers[name], sheet_paths) for name in answers}
        notes.append(f"Marked on {format_count(len(sheet_paths), 'sheet')}.")
    answers, judge_notes = apply_judge(judge, benchmark, answers)
    return compare_answers(benchmark, answers, [*notes, *judge_notes])


def _complete_inputs(
    benchmark_class: type[Benchmark],
    inputs: BenchmarkInputs,
    answer_file: AnswerFile,
    run: RunSummary | None,
) -> BenchmarkInputs:
    """Return `inputs` with the values that `answer_file` and its `run` imply."""
    if run is not None:
        inputs = replace(
            inputs,
            samples=inputs.samples or run.sample_count,
            seed=run.seed,
            splits=inputs.splits or cast("tuple[NegativeSampling, ...]", run.splits),
            category=inputs.category or run.category,
        )
    elif not inputs.data and _includes_questions(benchmark_class, answer_file):
        inputs = replace(inputs, data=(answer_file.path,))
    if benchmark_class.skips_unanswered_items:
        answered_ids = frozenset(
            filter(None, (get_answer_id(benchmark_class, row) for row in answer_file.rows))
        )
        inputs = replace(inputs, answered_ids=answered_ids or None)
        if run is None:  # another tool may have answered any split
            inputs = replace(inputs, data_splits=ALL_SPLITS)
    return restore_run_inputs(inputs, answer_file, run)


def _includes_questions(benchmark_class: type[Benchmark], answer_file: AnswerFile) -> bool:
    """Return whether `answer_file` can serve as the data, as lmms-eval's and VLMEvalKit's results can."""
    row = answer_file.rows[0]
    has_reference = row.find_column(RESPONSE_COLUMN, "prediction") and row.get("answer", "label") is not None
    return benchmark_class.answers_include_questions or bool(benchmark_class.requires_data and has_reference)


def _reject_reference_answers(
    benchmark_class: type[Benchmark], inputs: BenchmarkInputs, answer_file: AnswerFile
) -> None:
    """Raise if `answer_file` is a data file whose reference column would be read as the model's answers."""
    path, rows = answer_file
    if (
        not benchmark_class.answers_include_questions
        and path.resolve() in [Path(source).resolve() for source in inputs.data]
        and find_answer_column(benchmark_class, rows[0]) == "answer"
    ):
        raise InputError(f"{path} is the data, and would be scored against itself. Give the model's answers.")
