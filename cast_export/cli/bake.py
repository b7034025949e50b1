"""`bake` and `calibrate`."""

from pathlib import Path
from typing import Any

import click

import cast_export
from cast_export.cli import options
from cast_export.onnx.layout import PRECISIONS

_OMITTED_METADATA_KEYS = ("weight_signature", "weight_fingerprint", "learnt_from", "stopped")
_calibration_options = options.combine_options(
    options.data,
    click.option(
        "--synonyms", type=options.FILE, help="Other words for your labels: one class on each line."
    ),
    click.option(
        "--recipe",
        type=click.Choice(["paper", "fitted"]),
        help="The paper's top K heads at α, or a learned vector for each head.  [default: fitted]",
    ),
    options.top_heads,
    click.option("--grid", is_flag=True, help="The paper's recipe, with α and K chosen on held-out images."),
    click.option(
        "--caution",
        type=click.FloatRange(min=0),
        help="Fitted recipe: a higher value lowers both hallucinated objects and recall in captions. "
        "By default 0.9, and the steering is scaled down if recall or length drops.",
    ),
    click.option(
        "--prompt",
        multiple=True,
        help="A caption prompt to fit and check; repeatable.  [default: several prompts]",
    ),
    click.option(
        "--max-new-tokens",
        type=click.IntRange(min=1),
        help="The token limit of those captions.  [default: 384 in fitting, 512 in the check]",
    ),
    click.option(
        "--query",
        type=click.Choice(["fixed", "search", "ensemble"]),
        help="The family's caption query, the best of a pool, or the whole pool.  [default: fixed]",
    ),
    click.option("--queries", type=options.FILE, help="Your own pool, one query on each line."),
    click.option("--probe", type=click.Choice(["svm", "logistic"]), default="svm", show_default=True),
    click.option(
        "--no-check", "check", flag_value=False, default=True, help="Hold no image out, and measure nothing."
    ),
    click.option("--require-gain", is_flag=True, help="Exit with 1 unless the verdict is better."),
    options.seed,
    options.runtime,
    options.source,
    options.as_json,
)


@click.command()
@click.argument("model")
@options.make_output_options("Output directory.")
@click.option("--onnx", is_flag=True, help="Also export to ONNX, in the directory OUT-onnx.")
@click.option(
    "--precision",
    type=click.Choice(PRECISIONS),
    multiple=True,
    help="Of the ONNX export; repeatable.  [default: fp32]",
)
@click.option("--plan", type=options.FILE, help="Check and bake this plan, instead of calibrating.")
@options.scale
@options.route
@click.option(
    "--report-photographs", is_flag=True, help="Put example images and captions in the model's own report."
)
@_calibration_options
def bake(as_json: bool, **keywords: Any) -> None:
    """Calibrate, check, fold and verify: the main command.

    MODEL is a Hub id or a directory. A plan that makes it worse is kept, and no checkpoint is written.
    """
    if result := cast_export.bake(**keywords):
        options.print_result(result.as_dict(), result.summary(), as_json)


@click.command()
@click.argument("model")
@options.make_output_options("Plan file to write.")
@_calibration_options
def calibrate(out: Path, as_json: bool, **keywords: Any) -> None:
    """Make a steering plan for MODEL, and measure its effect."""
    from cast_export.calibration.verdict import compute_verdict
    from cast_export.report.context import format_effect

    plan = cast_export.calibrate(out=out, **keywords)
    message = f"Wrote {out}, with {plan.steered_head_count} of {plan.strengths.size} heads steered."
    metadata = plan.without_metadata(*_OMITTED_METADATA_KEYS).metadata
    options.print_result(
        {
            **compute_verdict(plan).as_dict(),
            "plan": str(out),
            "steered_heads": plan.steered_head_count,
            **metadata,
        },
        f"{format_effect(plan)}\n\n{message} `cast-export fold` makes a checkpoint of it.",
        as_json,
    )
