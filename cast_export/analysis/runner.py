"""Run every analysis on one model, and write the output directory."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cast_export.analysis.result import AnalysisResult
from cast_export.architectures import identify_family
from cast_export.architectures.source import ModelSource, register_base_model
from cast_export.calibration.held_out import make_adversarial_pope
from cast_export.datasets import Dataset
from cast_export.datasets.detector import label_objects
from cast_export.options import RuntimeOptions
from cast_export.plan import Plan
from cast_export.record import Record
from cast_export.staging import stage_directory
from cast_export.utils import distributed

_ATTENTION_EXAMPLE_COUNT = 3


@dataclass(frozen=True)
class AnalysisOptions:
    """What to analyze, and where to write it."""

    output_directory: Path
    overwrite: bool
    input_paths: Sequence[Plan | str | Path | None]  # never replaced by the output
    plan: Plan | None  # steers the attention maps; None selects the paper's recipe
    include_ablations: bool
    seed: int


def run_analysis(
    source: ModelSource,
    train_set: Dataset,
    held_out: Dataset,
    runtime: RuntimeOptions,
    options: AnalysisOptions,
) -> AnalysisResult:
    """Write analysis.json, the figures and the record, on the main process only.

    Args:
        source: The base model.
        train_set: Samples for the change rates, shifts and probes.
        held_out: Samples for the ablations and the attention maps.
        runtime: Device, dtype and processor settings.
        options: The output directory, plan and seed.
    """
    plan, seed = options.plan, options.seed
    staging = stage_directory(
        options.output_directory, kind="analysis", overwrite=options.overwrite, inputs=options.input_paths
    )
    with distributed.enter_on_main_process(staging) as staging_directory:
        family = identify_family(source)
        # These import torch and matplotlib, so an invalid model or output directory is reported first.
        from cast_export.analysis import attention, figures, heads
        from cast_export.calibration.shifts import measure_shifts
        from cast_export.inference.model import load_model

        if plan:
            plan.require_shape(len(family.projections), family.head_count, family.head_dim)
        pope = None
        if options.include_ablations:
            pope = make_adversarial_pope(label_objects(held_out, runtime.device), train_set.samples, seed)
        model = load_model(source, runtime, family, plan_args=plan.processor_args if plan else None)
        query, samples = family.caption_query, train_set.samples
        examples = held_out.samples[:_ATTENTION_EXAMPLE_COUNT]
        change_rates = attention.compute_change_rates(model, samples, query, seed)
        paper_plan = measure_shifts(model, samples, [query], seed=seed).with_top_heads()
        results = {
            "model": source.name,
            "data": train_set.name,
            "samples": len(samples),
            "caption_query": query,
            "change_rate": change_rates,
            "probes": heads.describe_probes(paper_plan),
            "overlap": heads.compute_head_overlaps(model, paper_plan, samples, query, seed),
            "attention": [
                attention.compute_attention_maps(model, plan or paper_plan, sample, query, seed)
                for sample in examples
            ],
            "ablations": heads.run_ablations(model, paper_plan, pope) if pope else None,
        }
        if staging_directory:
            text = json.dumps(results, indent=1) + "\n"
            (staging_directory / "analysis.json").write_text(text, encoding="utf-8")
            figures.write_figures(results, [sample.image for sample in examples], staging_directory)
            Record("analysis", register_base_model(source)).save(staging_directory)
    return AnalysisResult(options.output_directory, results)
