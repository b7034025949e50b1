"""`bake`: calibrate, check, fold and verify."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cast_export.calibration.options import CalibrationOptions, CaptionOptions, Probe, QueryMode, Recipe
from cast_export.onnx.layout import parse_precisions
from cast_export.options import CheckOptions, DataOptions, OutputOptions, RuntimeOptions, SourceOptions
from cast_export.pipelines.baking import adjust_input_plan, bake_model
from cast_export.pipelines.calibration import PlanOptions
from cast_export.pipelines.output import Output
from cast_export.plan import Plan, resolve_plan


def bake(
    model: str | Path,
    out: str | Path,
    data: str | Path | None = None,
    *,
    overwrite: bool = False,
    plan: Plan | str | Path | None = None,
    images: str | Path | None = None,
    samples: int | None = None,
    synonyms: str | Path | None = None,
    recipe: Recipe | None = None,
    alpha: float | None = None,
    top_k: float | None = None,
    grid: bool = False,
    layers: tuple[int, int] | None = None,
    probe: Probe = "svm",
    query: QueryMode | None = None,
    queries: str | Path | Sequence[str] | None = None,
    caution: float | None = None,
    prompt: str | Sequence[str] | None = None,
    max_new_tokens: int | None = None,
    scale: float = 1.0,
    seed: int = 0,
    check: bool = True,
    require_gain: bool = False,
    onnx: bool = False,
    precision: str | Sequence[str] | None = None,
    route: str | None = None,
    report_photographs: bool = False,
    device: str = "auto",
    dtype: str = "auto",
    processor_args: Mapping[str, Any] | None = None,
    revision: str | None = None,
    adapter: str | Path | None = None,
    trust_remote_code: bool = False,
) -> Output | None:
    """Calibrate and check a plan, then write a verified, steered checkpoint.

    Args:
        model: A Hub id or a model directory.
        out: The output directory.
        data: A file, a directory or a Hub dataset. By default the built-in set.
        overwrite: Whether to replace an earlier output at `out`.
        plan: A plan, or its file, to check and fold instead of calibrating. Of the calibration keywords,
            `recipe`, `alpha`, `top_k`, `layers`, `scale` and `seed` apply to it.
        images: The directory that image names in `data` are relative to. By default that of `data`.
        samples: The number of rows of `data` to use. By default all.
        synonyms: A file of other words for the labels, with one class on each line.
        recipe: "fitted" learns a vector for each head, and "paper" puts `alpha` on the `top_k` best heads.
            By default "fitted", unless `alpha`, `top_k` or `grid` is set.
        alpha: The paper recipe's strength. By default 1.5.
        top_k: The paper recipe's head count or, if below 1, fraction of all heads. By default 100/1024.
        grid: Whether to select `alpha` and `top_k` by grid search.
        layers: The first and last layer to steer, inclusive and counted from 0. By default all.
        probe: The classifier that ranks the heads: "svm" or "logistic".
        query: The caption query: "fixed" for the family's own, "search" for the best of a pool, or
            "ensemble" for the whole pool.
        queries: A custom pool of caption queries, or a file with one on each line.
        caution: For the fitted recipe. A higher value lowers both hallucination and recall in captions.
        prompt: The caption prompt or prompts to fit and check. By default several prompts.
        max_new_tokens: Their token limit. By default 384 in fitting, and 512 in the check.
        scale: A factor on all strengths.
        seed: The seed of every random choice.
        check: Whether to measure the plan on held-out images, and reject it if it makes the model worse.
        require_gain: Whether to also reject a plan whose verdict is inconclusive.
        onnx: Whether to also export to ONNX, in the directory `out` + "-onnx".
        precision: The export's precisions, as for `export_onnx`. It implies `onnx`.
        route: The fold route. By default a free exact one, or else the weight route.
        report_photographs: Whether to embed held-out images and captions in the model's own report.
        device: "cpu", "cuda", "cuda:N", "mps", or "auto" for every GPU.
        dtype: The dtype to compute in: "float32", "bfloat16", "float16" or "auto".
        processor_args: Keywords for the model's processor, such as `{"do_image_splitting": False}`.
        revision: The Hub branch, tag or commit of `model`.
        adapter: A TOML file that describes the model's family, instead of the built-in adapter.
        trust_remote_code: Whether the model's own Python code may run.

    Returns:
        The written model. Under torchrun, None on every process but the first.

    Raises:
        CheckFailed: The plan was rejected, or a written model failed verification.
    """
    calibration_options = CalibrationOptions(
        recipe=recipe,
        alpha=alpha,
        top_k=top_k,
        grid=grid,
        layers=layers,
        probe=probe,
        query=query,
        queries=queries,
        caution=caution,
        scale=scale,
        seed=seed,
        captions=CaptionOptions(prompt, max_new_tokens),
    )
    input_plan = None
    if plan is not None:
        input_plan = adjust_input_plan(resolve_plan(plan), calibration_options, processor_args or {})
    plan_options = PlanOptions(
        SourceOptions(revision, adapter, trust_remote_code),
        RuntimeOptions(device, dtype, processor_args or {}),
        DataOptions(data, images, samples, synonyms),
        calibration_options,
        CheckOptions(check, require_gain),
    )
    output_options = OutputOptions(
        Path(out),
        overwrite,
        inputs=(data, images, plan, synonyms, adapter, queries),
        route=route,
        export_onnx=onnx or bool(precision),
        onnx_precisions=parse_precisions(precision or "fp32"),
        embed_examples=report_photographs,
    )
    return bake_model(model, input_plan, plan_options, output_options)
