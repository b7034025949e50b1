"""`cast-export fold`."""

from typing import Any

import click

import cast_export
from cast_export.cli import options


@click.command()
@click.argument("model")
@click.argument("plan", type=options.FILE)
@options.make_output_options("Output directory.")
@options.scale
@click.option(
    "--recipe", type=click.Choice(["paper"]), help="Replace the plan's strengths by the paper's recipe."
)
@options.top_heads
@click.option(
    "--no-check", "check", flag_value=False, default=True, help="Take a plan that failed its check."
)
@options.route
@click.option(
    "--format",
    type=click.Choice(["checkpoint", "lora"]),
    default="checkpoint",
    show_default=True,
    help="lora writes a PEFT adapter, and verifies it.",
)
@options.base
@options.source
@options.as_json
def fold(as_json: bool, **keywords: Any) -> None:
    """Write PLAN into MODEL's tensors without loading the model, or write it as a LoRA.

    MODEL is a base model, or an ONNX directory whose plan is to be replaced.
    """
    result = cast_export.fold(**keywords)
    options.print_result(result.as_dict(), result.summary(), as_json)
