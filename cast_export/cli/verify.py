"""`cast-export verify`."""

from typing import Any

import click

import cast_export
from cast_export.cli import options


@click.command()
@click.argument("directory")
@options.base
@options.device
@options.dtype
@options.source
@options.as_json
def verify(as_json: bool, **arguments: Any) -> None:
    """Compare a checkpoint, a LoRA or an ONNX export with hook steering.

    DIRECTORY is an output of this tool, or its Hub id.
    """
    result = cast_export.verify(**arguments)
    options.print_result(result.as_dict(), result.summary(), as_json)
