"""Options and output common to several commands."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click

from cast_export.utils import distributed

type Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)
COUNT = click.IntRange(min=1)


def combine_options(*options: Decorator) -> Decorator:
    """Return one decorator that adds `options` to a command, in this order."""

    def apply_options(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            command = option(command)
        return command

    return apply_options


def _parse_processor_args(
    _context: click.Context, _option: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, Any]:
    processor_args = {}
    for pair in pairs:
        key, separator, text = pair.partition("=")
        if not (key and separator):
            raise click.BadParameter(f"{pair!r} is not KEY=VALUE.")
        try:
            processor_args[key] = json.loads(text.lower() if text.lower() in ("true", "false") else text)
        except ValueError:
            processor_args[key] = text
    return processor_args


def _parse_layers(
    _context: click.Context, _option: click.Parameter, text: str | None
) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d+)(?:[-:](\d+))?", text)):
        raise click.BadParameter(f"{text!r} is not a range like 8-15.")
    return int(match[1]), int(match[2] or match[1])


def make_output_options(help: str, *, required: bool = True) -> Decorator:
    """Return the --out and --overwrite options. `help` describes --out."""
    return combine_options(
        click.option("--out", type=click.Path(path_type=Path), required=required, help=help),
        click.option("--overwrite", is_flag=True, help="Replace an earlier output of this tool."),
    )


as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
images = click.option(
    "--images",
    type=DIRECTORY,
    help="Directory that the data's image names refer to.  [default: beside the data]",
)
data = combine_options(
    click.option(
        "--data", metavar="PATH", help="A file, a directory or a Hub dataset.  [default: the built-in set]"
    ),
    images,
    click.option("--samples", type=COUNT, metavar="N", help="Only the first N rows."),
)
top_heads = combine_options(
    click.option("--alpha", type=float, help="The paper's recipe: the strength of a shift.  [default: 1.5]"),
    click.option(
        "--top-k",
        type=float,
        metavar="K",
        help="The paper's recipe: a count of heads, or a fraction.  [default: 100/1024]",
    ),
    click.option(
        "--layers", metavar="A-B", callback=_parse_layers, help="Steer only these layers, counted from 0."
    ),
)
scale = click.option(
    "--scale", type=float, default=1.0, metavar="X", help="Multiply the plan's steering by X.  [default: 1]"
)
route = click.option("--route", help="Fold route.  [default: the first exact one in the adapter]")
base = click.option("--base", metavar="MODEL", help="The base model, if it has moved since the bake.")
seed = click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True, help="Random seed.")
device = click.option(
    "--device", default="auto", show_default=True, help="cpu, cuda, cuda:N, mps, or auto (every GPU)."
)
dtype = click.option(
    "--dtype",
    type=click.Choice(["auto", "float32", "bfloat16", "float16"]),
    default="auto",
    show_default=True,
    help="Precision to compute in.",
)
processor_args = click.option(
    "--processor-arg",
    "processor_args",
    multiple=True,
    metavar="KEY=VALUE",
    callback=_parse_processor_args,
    help="A processor setting or chat template variable, such as do_image_splitting=false. Repeatable.",
)
runtime = combine_options(device, dtype, processor_args)
adapter_and_remote_code = combine_options(
    click.option("--adapter", type=FILE, help="Your own family adapter (TOML)."),
    click.option("--trust-remote-code", is_flag=True, help="Let the model's own code run."),
)
source = combine_options(
    click.option("--revision", help="Hub branch, tag or commit."), adapter_and_remote_code
)
sampling = combine_options(
    click.option(
        "--temperature",
        type=click.FloatRange(min=0),
        default=0.0,
        help="Sample at this temperature.  [default: greedy]",
    ),
    click.option(
        "--top-p", type=click.FloatRange(0, 1, min_open=True), default=1.0, help="Nucleus size when sampling."
    ),
    seed,
)


def print_result(result: Mapping[str, Any], text: str, as_json: bool) -> None:
    """On the main process, print `result` as JSON if `as_json`, and `text` otherwise."""
    if distributed.is_main_process():
        click.echo(json.dumps(result, indent=2, default=str, allow_nan=False) if as_json else text)
