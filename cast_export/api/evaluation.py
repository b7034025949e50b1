"""Run a benchmark on models, or score saved answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cast_export.benchmarks import Comparison
from cast_export.benchmarks.inputs import BenchmarkInputs
from cast_export.benchmarks.judge import Judge, validate_judge
from cast_export.benchmarks.registry import find_benchmark, read_benchmark, validate_options
from cast_export.benchmarks.results import save_run
from cast_export.benchmarks.scoring import score_answer_files
from cast_export.datasets.questions import NegativeSampling
from cast_export.errors import InputError
from cast_export.options import RuntimeOptions, SourceOptions

if TYPE_CHECKING:
    from cast_export.plan import Plan

type Paths = str | Path | Sequence[str | Path]


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`. `folder` is the output directory."""

    comparison: Comparison
    folder: Path

    def as_dict(self) -> dict[str, Any]:
        """Return the JSON object that `eval` prints."""
        return self.comparison.as_dict() | {"folder": str(self.folder)}


def evaluate(
    benchmark: str,
    models: Paths,
    data: Paths = (),
    *,
    images: str | Path | None = None,
    samples: int | None = None,
    prompt: str | None = None,
    splits: Sequence[NegativeSampling] = (),
    category: str | None = None,
    synonyms: str | Path | None = None,
    judge: Judge | None = None,
    plans: "Sequence[Plan | str | Path]" = (),
    compare: Sequence[str] = (),
    vti_data: str | Path | None = None,
    threshold_data: str | Path | None = None,
    max_new_tokens: int | None = None,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
    perplexity: bool | None = None,
    latency: bool = False,
    device: str = "auto",
    dtype: str = "auto",
    precision: str | None = None,
    processor_args: Mapping[str, Any] | None = None,
    revision: str | None = None,
    adapter: str | Path | None = None,
    trust_remote_code: bool = False,
    out: str | Path | None = None,
    overwrite: bool = False,
) -> Evaluation:
    """Run a benchmark on every model, and compare each with the first.

    Args:
        benchmark: The benchmark's name, such as "pope" or "chair".
        models: Hub ids, checkpoint directories or ONNX directories. The first is the baseline.
        data: The benchmark's files, directories or Hub datasets. "controls" takes none.
        images: The directory that image names refer to; by default, the data's directory.
        samples: The maximum image count for each entry of `data`.
        prompt: CHAIR's prompt, or POPE's template with `{object}` or `{an object}`. For any benchmark, a
            text with `{question}` wraps each question.
        splits: POPE only: the splits to generate, or to keep of a `category` column; by default, all three.
        category: Multiple choice only: the one category to keep.
        synonyms: CHAIR and POPE only: a synonyms.txt that replaces the built-in vocabulary.
        judge: The judge of a judged benchmark. Without one, the answers are saved for `score`.
        plans: Plans or plan files. Each adds the first model, steered through hooks.
        compare: Baselines and controls. "vcd", "pai", "vti" and "on-the-fly" add the first model with that
            method, and enable `latency`; "pai:ALPHA" and "vti:VISUAL,TEXTUAL" set strengths. "random" and
            "truncated" add a control for each plan or baked model.
        vti_data: VTI's labeled demonstration images, none of them in `data`; by default, the built-in set.
        threshold_data: POPE only: adds the first model with a yes/no threshold tuned on these other images.
        max_new_tokens: The maximum token count of an answer; by default, the benchmark's.
        temperature: The sampling temperature; 0 decodes greedily.
        top_p: The nucleus probability mass. A value below 1 needs a `temperature`.
        seed: The seed for question generation, sampling and the random control.
        perplexity: Report each model's perplexity under the first; by default, for long answers only.
        latency: Report the time to the first token and per later token.
        device: "cpu", "cuda", "cuda:N", "mps", or "auto".
        dtype: "float32", "bfloat16", "float16", or "auto".
        precision: Which precision of every ONNX export to run; by default, the first that suits `device`.
        processor_args: Processor settings for every model. They override those stored in the plans.
        revision: The first model's Hub branch, tag or commit.
        adapter: A family adapter file (TOML) for every model.
        trust_remote_code: Allow the models' own code to run.
        out: The output directory; by default, exported/BENCHMARK-TIME.
        overwrite: Replace an earlier output in `out`.
    """
    from cast_export.evaluation.methods import read_methods
    from cast_export.evaluation.pipeline import evaluate_variants
    from cast_export.evaluation.threshold import read_tuning_set
    from cast_export.staging import stage_directory
    from cast_export.utils import distributed

    benchmark_class = find_benchmark(benchmark)
    validate_options(
        benchmark_class,
        splits=splits,
        category=category,
        synonyms=synonyms,
        judge=judge,
        threshold_data=threshold_data,
    )
    if top_p < 1 and not temperature:
        raise InputError(f"top_p={top_p} has no effect on greedy decoding. Also give temperature=T.")
    source_options = SourceOptions(revision, adapter, trust_remote_code)
    runtime_options = RuntimeOptions(device, dtype, processor_args or {}, precision)
    inputs = BenchmarkInputs(
        _normalize_paths(data), images, samples, seed, prompt, synonyms, tuple(splits), category, device
    )
    test_set = read_benchmark(benchmark_class, inputs).with_token_limit(max_new_tokens)
    decoding = replace(test_set.decoding, temperature=temperature, top_p=top_p, seed=seed)
    test_set = test_set.with_decoding(decoding)
    tuning_set = None if threshold_data is None else read_tuning_set(test_set, inputs, threshold_data)
    methods = read_methods(compare, test_set, inputs, vti_data)
    validate_judge(judge, test_set)
    output_directory = Path(out or f"exported/{benchmark.lower()}-{datetime.now():%Y%m%d-%H%M%S}")

    from cast_export.evaluation.variants import create_variants  # imports torch, so it follows validation

    models = _normalize_paths(models)
    input_paths = [
        *models,
        *inputs.data,
        *plans,
        images,
        vti_data,
        threshold_data,
        synonyms,
        adapter,
        judge and judge.prompt,
    ]
    with distributed.enter_on_main_process(
        stage_directory(output_directory, kind="answers", overwrite=overwrite, inputs=input_paths)
    ) as staging_directory:
        answers, comparison = evaluate_variants(
            create_variants(models, plans, methods, source_options, runtime_options),
            test_set,
            tuning_set=tuning_set,
            add_truncated=any(method.name == "truncated" for method in methods),
            judge=judge,
            perplexity=perplexity,
            latency=latency or not all(method.is_control for method in methods),
        )
        if staging_directory:
            save_run(staging_directory, test_set, inputs, answers, comparison)
    return Evaluation(comparison, output_directory)


def score(
    benchmark: str,
    answers: Paths,
    data: Paths = (),
    *,
    samples: int | None = None,
    seed: int | None = None,
    splits: Sequence[NegativeSampling] = (),
    category: str | None = None,
    synonyms: str | Path | None = None,
    judge: Judge | None = None,
    marks: Paths = (),
) -> Comparison:
    """Score saved answers, and compare each file with the first. No model or image is opened.

    `samples`, `seed`, `splits` and `category` default to those of the run that wrote the first file.

    Args:
        benchmark: The benchmark's name, such as "pope" or "chair".
        answers: Answer files from this tool or another, or output directories of `evaluate`.
        data: The benchmark's data, unless the answers include the questions or the run saved its labels.
        samples: The maximum image count for each entry of `data`.
        seed: The seed that generated the questions.
        splits: POPE only: the splits to generate, or to keep of a `category` column.
        category: Multiple choice only: the one category to keep.
        synonyms: CHAIR and POPE only: a synonyms.txt that replaces the built-in vocabulary.
        judge: The judge of a judged benchmark.
        marks: MHumanEval only: the completed sheets, one per annotator.
    """
    benchmark_class = find_benchmark(benchmark)
    validate_options(
        benchmark_class, splits=splits, category=category, synonyms=synonyms, judge=judge, marks=marks
    )
    inputs = BenchmarkInputs(
        _normalize_paths(data),
        samples=samples or None,
        synonyms=synonyms,
        splits=tuple(splits),
        category=category or None,
        open_images=False,
    )
    answer_paths, sheet_paths = (list(map(Path, _normalize_paths(paths))) for paths in (answers, marks))
    return score_answer_files(
        benchmark_class, answer_paths, inputs, seed=seed, judge=judge, sheet_paths=sheet_paths
    )


def _normalize_paths(paths: Paths) -> tuple[str | Path, ...]:
    return (paths,) if isinstance(paths, str | Path) else tuple(paths)
