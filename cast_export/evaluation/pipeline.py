"""Run a benchmark on model variants, judge their answers and compare them."""

from collections.abc import Sequence

from cast_export.benchmarks import Benchmark, Comparison, Pope, compare_answers
from cast_export.benchmarks.base import AnswersByVariant
from cast_export.benchmarks.judge import Judge, apply_judge
from cast_export.evaluation.runner import ModelVariant, run_variants
from cast_export.evaluation.threshold import THRESHOLD_VARIANT_NAME, shift_threshold
from cast_export.evaluation.truncation import truncate_to_recall
from cast_export.utils import distributed


def evaluate_variants(
    variants: Sequence[ModelVariant],
    benchmark: Benchmark,
    *,
    tuning_set: Pope | None,
    add_truncated: bool,
    judge: Judge | None,
    perplexity: bool | None,
    latency: bool,
) -> tuple[AnswersByVariant, Comparison]:
    """Return each variant's answers, and their comparison with those of `variants[0]`.

    Args:
        variants: The variants, with distinct names.
        benchmark: The benchmark to run.
        tuning_set: If set, add the threshold-shift baseline, tuned on these questions.
        add_truncated: Whether to add the truncation control of each later variant that has a plan.
        judge: The judge of a judged benchmark. Only the main process calls it.
        perplexity: Whether to compute perplexity; None for `benchmark.is_long_form`.
        latency: Whether to measure latency.
    """
    if perplexity is None:
        perplexity = benchmark.is_long_form
    completions, model_metrics = run_variants(variants, benchmark, perplexity=perplexity, latency=latency)
    answers = {name: benchmark.collect_answers(completions[name]) for name in completions}
    notes = [variant.note for variant in variants if variant.note]
    for steered_name in [variant.name for variant in variants[1:] if add_truncated and variant.plan]:
        truncated_answers, note = truncate_to_recall(benchmark, answers, steered_name)
        if truncated_answers:
            answers[f"truncated ({steered_name})"] = truncated_answers
        notes.append(note)
    if tuning_set:
        baseline = variants[0]
        answers[THRESHOLD_VARIANT_NAME], note = shift_threshold(baseline, answers[baseline.name], tuning_set)
        notes.append(note)
    judged_answers, judge_notes = apply_judge(
        judge if distributed.is_main_process() else None, benchmark, answers
    )
    comparison = compare_answers(benchmark, judged_answers, [*notes, *judge_notes])
    return judged_answers, comparison.with_metrics(model_metrics)
