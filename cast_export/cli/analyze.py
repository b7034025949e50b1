"""`cast-export analyze`."""

from typing import Any

import click

import cast_export
from cast_export.cli import options


@click.command()
@click.argument("model")
@options.make_output_options("Directory for the figures and analysis.json.")
@options.data
@click.option("--plan", type=options.FILE, help="The steering for attention.png.  [default: the paper's]")
@click.option(
    "--no-ablations", "ablations", flag_value=False, default=True, help="Skip the layer ranges and the grid."
)
@options.seed
@options.runtime
@options.source
@options.as_json
def analyze(as_json: bool, **arguments: Any) -> None:
    """Run the paper's attention analysis and ablations for MODEL."""
    result = cast_export.analyze(**arguments)
    options.print_result(result.as_dict(), result.summary(), as_json)
