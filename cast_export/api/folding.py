"""`fold`: write a plan into a checkpoint, an ONNX export or a LoRA."""

from pathlib import Path

from cast_export.architectures.source import resolve_model_source
from cast_export.errors import InputError
from cast_export.options import OutputOptions, SourceOptions
from cast_export.pipelines.acceptance import require_acceptable
from cast_export.pipelines.folding import fold_plan
from cast_export.pipelines.output import Output
from cast_export.plan import Plan, apply_recipe_overrides, resolve_plan


def fold(
    model: str | Path,
    plan: Plan | str | Path,
    out: str | Path,
    *,
    overwrite: bool = False,
    scale: float = 1.0,
    recipe: str | None = None,
    alpha: float | None = None,
    top_k: float | None = None,
    layers: tuple[int, int] | None = None,
    check: bool = True,
    route: str | None = None,
    format: str = "checkpoint",
    base: str | Path | None = None,
    revision: str | None = None,
    adapter: str | Path | None = None,
    trust_remote_code: bool = False,
) -> Output:
    """Write `model` with `plan` folded in. Unless `format` is "lora", nothing is loaded or verified.

    Args:
        model: A base model's Hub id or directory, or an ONNX export whose plan is to be replaced.
        plan: A plan, or its file.
        out: The output directory.
        overwrite: Whether to replace an earlier output at `out`.
        scale: A factor on all strengths.
        recipe: "paper" replaces the plan's strengths by `alpha` on the `top_k` best heads.
        alpha: The paper recipe's strength. By default the plan's own, or 1.5.
        top_k: The paper recipe's head count or fraction. By default the plan's own, or 100/1024.
        layers: The paper recipe's first and last layer, inclusive. By default the plan's own.
        check: Whether to reject a plan that was measured to make the model worse.
        route: The fold route. By default as `inspect` shows, or an exact one if the plan has no gates.
        format: "checkpoint", or "lora" for a PEFT adapter, which is verified through peft.
        base: The base model of an ONNX export, if it has moved.
        revision: The Hub branch, tag or commit of `model`.
        adapter: A TOML file that describes the model's family, instead of the built-in adapter.
        trust_remote_code: Whether the model's own Python code may run.
    """
    if format not in ("checkpoint", "lora"):
        raise InputError(f"format={format} is unknown. Use checkpoint or lora.")
    adjusted_plan = apply_recipe_overrides(resolve_plan(plan), recipe, alpha, top_k, layers).with_scale(scale)
    if not adjusted_plan.offsets.any():
        raise InputError(
            "The plan steers no head, so the result would be the base model. Pass recipe='paper'."
        )
    if check:
        require_acceptable(adjusted_plan)
    source = resolve_model_source(model, SourceOptions(revision, adapter, trust_remote_code))
    output_options = OutputOptions(
        Path(out), overwrite, inputs=(plan, base, adapter), route=route, format=format
    )
    return fold_plan(source, adjusted_plan, output_options, base)
