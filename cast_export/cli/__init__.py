"""The `cast-export` command. Each subcommand parses, calls the API and prints."""

import io
import sys
import traceback
from typing import Any

import click

from cast_export.cli import options
from cast_export.cli.analyze import analyze
from cast_export.cli.bake import bake, calibrate
from cast_export.cli.evaluate import eval, score
from cast_export.cli.fold import fold
from cast_export.cli.generate import generate
from cast_export.cli.inspect import inspect
from cast_export.cli.messages import log_to_stderr, replace_keywords
from cast_export.cli.onnx import onnx
from cast_export.cli.verify import verify
from cast_export.errors import CastError, CheckFailed, find_resource_error

_INTERNAL_ERROR_EXIT_CODE = 3  # Python's default of 1 would read as a failed check
_INTERRUPTED_EXIT_CODE = 130


class _CommandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        as_json = "--json" in ctx.args
        try:
            with log_to_stderr(lambda: self.commands[ctx.invoked_subcommand or ""]):
                return super().invoke(ctx)
        except KeyboardInterrupt:
            click.echo("\nInterrupted. Run the same command to resume.", err=True)
            ctx.exit(_INTERRUPTED_EXIT_CODE)
        except click.UsageError as usage_error:
            if as_json:
                options.print_result({"error": usage_error.format_message()}, "", as_json)
            raise
        except Exception as raised:
            error = find_resource_error(raised) or raised
            if not isinstance(error, CastError):
                raise
            message = replace_keywords(str(error), self.commands[ctx.invoked_subcommand or ""])
            details, report = (error.details, error.report) if isinstance(error, CheckFailed) else ({}, "")
            if as_json or report:
                options.print_result({"error": message, **details}, report, as_json)
            click.echo(f"Error: {message}", err=True)
            ctx.exit(error.exit_code)


@click.group(
    cls=_CommandGroup,
    commands=[bake, inspect, calibrate, fold, onnx, verify, generate, eval, score, analyze],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="cast-export", prog_name="cast-export")
def command() -> None:
    """Make a vision-language model hallucinate less, and save it as a plain checkpoint.

    Exit codes: 0 done, 1 a check failed, 2 bad usage, bad input, or out of memory or disk space,
    3 an internal error.
    """


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # tables hold α and ↑, which some consoles cannot encode
    try:
        command(prog_name="cast-export")
    except Exception:
        traceback.print_exc()
        sys.exit(_INTERNAL_ERROR_EXIT_CODE)
