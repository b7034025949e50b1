"""`cast-export onnx`."""

from typing import Any

import click

import cast_export
from cast_export.cli import options
from cast_export.onnx.layout import PRECISIONS

precision_option = click.option(
    "--precision",
    type=click.Choice(PRECISIONS),
    help="Which of an ONNX export's precisions to run.  [default: by device]",
)


@click.command()
@click.argument("baked", metavar="MODEL")
@options.make_output_options("Output directory.")
@click.option(
    "--precision",
    type=click.Choice(PRECISIONS),
    multiple=True,
    default=["fp32"],
    show_default=True,
    help="Of the weights; repeatable. Use int8 for a CPU, and fp16 or a *-fp16 for a GPU.",
)
@click.option("--standard-ops", is_flag=True, help="Use no ONNX Runtime operator, for other runtimes.")
@options.base
@options.source
@options.as_json
def onnx(standard_ops: bool, as_json: bool, **arguments: Any) -> None:
    """Export a model to ONNX, and verify it.

    MODEL is a baked checkpoint or an unsteered model: a directory or a Hub id.
    """
    result = cast_export.export_onnx(fused=not standard_ops, **arguments)
    options.print_result(result.as_dict(), result.summary(), as_json)
