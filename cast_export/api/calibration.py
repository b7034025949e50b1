"""`calibrate`: make a plan for a model, and measure it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cast_export.calibration.options import CalibrationOptions, CaptionOptions, Probe, QueryMode, Recipe
from cast_export.errors import InputError
from cast_export.options import CheckOptions, DataOptions, RuntimeOptions, SourceOptions
from cast_export.pipelines.calibration import PlanOptions, calibrate_model
from cast_export.plan import Plan

if TYPE_CHECKING:
    from cast_export.inference.model import Model


def calibrate(
    model: "str | Path | Model",
    data: str | Path | None = None,
    *,
    out: str | Path | None = None,
    overwrite: bool = False,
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
    device: str = "auto",
    dtype: str = "auto",
    processor_args: Mapping[str, Any] | None = None,
    revision: str | None = None,
    adapter: str | Path | None = None,
    trust_remote_code: bool = False,
) -> Plan:
    """Return a steering plan for `model`, with its measured effect on held-out images.

    Args:
        model: A Hub id, a model directory, or the result of `load`.
        data: A file, a directory or a Hub dataset. By default the built-in set.
        out: A file to save the plan to, even if it is rejected.
        overwrite: Whether to replace an earlier plan at `out`.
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
        device: "cpu", "cuda", "cuda:N", "mps", or "auto" for every GPU.
        dtype: The dtype to compute in: "float32", "bfloat16", "float16" or "auto".
        processor_args: Keywords for the model's processor, such as `{"do_image_splitting": False}`.
        revision: The Hub branch, tag or commit of `model`.
        adapter: A TOML file that describes the model's family, instead of the built-in adapter.
        trust_remote_code: Whether the model's own Python code may run.

    Raises:
        CheckFailed: The plan was rejected. The exception holds it as `plan`.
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
    plan_options = PlanOptions(
        SourceOptions(revision, adapter, trust_remote_code),
        RuntimeOptions(device, dtype, processor_args or {}),
        DataOptions(data, images, samples, synonyms),
        calibration_options,
        CheckOptions(check, require_gain),
    )
    if (
        not isinstance(model, str | Path)
        and model.processor_args | dict(processor_args or {}) != model.processor_args
    ):
        raise InputError("This model is loaded already. Give `processor_args` to `load`.")
    return calibrate_model(model, plan_options, out, overwrite=overwrite)
