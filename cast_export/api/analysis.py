"""`analyze`: the paper's attention analysis and ablations for one model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cast_export.analysis.result import AnalysisResult
from cast_export.analysis.runner import AnalysisOptions, run_analysis
from cast_export.architectures.config import require_unbaked
from cast_export.architectures.source import resolve_model_source
from cast_export.calibration.held_out import split_dataset
from cast_export.datasets import read_dataset
from cast_export.options import RuntimeOptions, SourceOptions
from cast_export.plan import Plan, resolve_plan


def analyze(
    model: str | Path,
    out: str | Path,
    data: str | Path | None = None,
    *,
    overwrite: bool = False,
    images: str | Path | None = None,
    samples: int | None = None,
    plan: Plan | str | Path | None = None,
    ablations: bool = True,
    seed: int = 0,
    device: str = "auto",
    dtype: str = "auto",
    processor_args: Mapping[str, Any] | None = None,
    revision: str | None = None,
    adapter: str | Path | None = None,
    trust_remote_code: bool = False,
) -> AnalysisResult:
    """Write the figures and analysis.json. Ablations are scored on images held out from the probes.

    Args:
        model: Hub id or directory of an unsteered model.
        out: Output directory.
        data: File, directory or Hub dataset. None selects the built-in set.
        overwrite: Replace an earlier analysis in `out`.
        images: Directory that the image names in `data` are relative to.
        samples: Maximum row count.
        plan: Steering for attention.png, whose processor settings apply too. None selects the paper's recipe.
        ablations: Also score the layer ranges and the α × K grid.
        seed: Seeds the split, the questions and the probes.
        device: "cpu", "cuda", "cuda:N", "mps", or "auto" for every GPU.
        dtype: Compute dtype.
        processor_args: Processor settings. They override the plan's.
        revision: Hub branch, tag or commit.
        adapter: Family adapter (TOML) to use instead of the built-in one.
        trust_remote_code: Allow the model's own code to run.
    """
    input_plan = None if plan is None else resolve_plan(plan)
    train_set, held_out = split_dataset(read_dataset(data, images, samples, seed), seed)
    source = resolve_model_source(model, SourceOptions(revision, adapter, trust_remote_code))
    require_unbaked(source)
    runtime = RuntimeOptions(device, dtype, processor_args or {})
    options = AnalysisOptions(
        output_directory=Path(out),
        overwrite=overwrite,
        input_paths=(*source.input_directories, data, images, plan, adapter),
        plan=input_plan,
        include_ablations=ablations,
        seed=seed,
    )
    return run_analysis(source, train_set, held_out, runtime, options)
