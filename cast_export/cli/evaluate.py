"""`eval` and `score`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import cast_export
from cast_export.cli import options
from cast_export.cli.onnx import precision_option

if TYPE_CHECKING:
    from cast_export.benchmarks.judge import Judge

_BENCHMARK_EPILOG = (
    "BENCHMARK is pope, chair, amber, controls, mme, mmhal, hallusionbench, gavie, mhumaneval, vqa-rad, "
    "mmbench, closed or choice."
)

_data_options = options.combine_options(
    click.option(
        "--data",
        multiple=True,
        metavar="PATH",
        help="The benchmark's file, directory or Hub dataset. Repeatable.",
    ),
    click.option("--samples", type=options.COUNT, metavar="N", help="Only the first N images of each file."),
    click.option(
        "--split",
        "splits",
        multiple=True,
        type=click.Choice(["random", "popular", "adversarial"]),
        help="POPE: the splits to generate, or to keep of a `category` column.  [default: all three]",
    ),
    click.option("--category", help="Multiple choice: only this category, such as ocr."),
    click.option(
        "--synonyms", type=options.FILE, help="CHAIR's synonyms.txt.  [default: the built-in vocabulary]"
    ),
)
_judge_options = options.combine_options(
    click.option(
        "--judge-url",
        "url",  # the keyword of `Judge`, so that messages spell it as this flag
        metavar="URL",
        help="An OpenAI-compatible endpoint. Its key goes in CAST_JUDGE_API_KEY.",
    ),
    click.option("--judge-model", metavar="NAME", help="The judge's name at that endpoint."),
    click.option("--judge-prompt", type=options.FILE, help="Your own prompt for the judge."),
    click.option(
        "--judge-max-tokens", type=options.COUNT, metavar="N", help="Maximum token count of a verdict."
    ),
)


@click.command("eval", epilog=_BENCHMARK_EPILOG)
@click.argument("benchmark")
@click.argument("models", nargs=-1, required=True, metavar="MODEL...")
@_data_options
@options.images
@click.option(
    "--plan",
    "plans",
    multiple=True,
    type=options.FILE,
    help="Add the first model under this plan. Repeatable.",
)
@click.option(
    "--compare",
    multiple=True,
    metavar="METHOD",
    help="Add a baseline, and time every model: vcd, pai[:ALPHA], vti[:VISUAL,TEXTUAL] or on-the-fly. "
    "Or add a control for each plan: random or truncated. Repeatable.",
)
@click.option(
    "--vti-data",
    metavar="PATH",
    help="Other labeled images, for VTI's directions.  [default: the built-in set]",
)
@click.option(
    "--threshold-data",
    metavar="PATH",
    help="POPE: add a yes/no threshold shift, tuned on these other images.",
)
@click.option(
    "--prompt",
    "--question",
    help="CHAIR's prompt; POPE's template, like 'Do you see {an object}?'; "
    "or '{question} Be brief.' for any.",
)
@click.option("--max-new-tokens", type=options.COUNT, metavar="N", help="[default: the benchmark's own]")
@options.sampling
@click.option(
    "--perplexity/--no-perplexity",
    default=None,
    help="Perplexity of each model's text under the first.  [default: for long answers]",
)
@click.option("--latency", is_flag=True, help="Time the first token and each later one.")
@_judge_options
@options.runtime
@precision_option
@options.source
@options.make_output_options("Output directory.  [default: exported/BENCHMARK-TIME]", required=False)
@options.as_json
def eval(
    as_json: bool,
    url: str | None,
    judge_model: str | None,
    judge_prompt: Path | None,
    judge_max_tokens: int | None,
    **keywords: Any,
) -> None:
    """Run a benchmark, and compare each model with the first.

    A MODEL is a Hub id, a checkpoint directory or an ONNX directory. An interrupted run resumes.
    """
    judge = _create_judge(url, judge_model, judge_prompt, judge_max_tokens)
    result = cast_export.evaluate(judge=judge, **keywords)
    options.print_result(
        result.as_dict(), f"{result.comparison.table()}\nThe answers are in {result.folder}", as_json
    )


@click.command("score", epilog=_BENCHMARK_EPILOG)
@click.argument("benchmark")
@click.argument("answers", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@_data_options
@click.option(
    "--seed",
    type=click.IntRange(min=0),
    help="The seed that generated the questions.  [default: the run's own]",
)
@click.option(
    "--marks",
    multiple=True,
    type=options.FILE,
    help="MHumanEval: one annotator's completed sheet. Repeatable.",
)
@_judge_options
@options.as_json
def score(
    as_json: bool,
    url: str | None,
    judge_model: str | None,
    judge_prompt: Path | None,
    judge_max_tokens: int | None,
    **keywords: Any,
) -> None:
    """Score saved answers, with no model.

    ANSWERS are files from this tool or another, or directories that `eval` wrote.
    """
    judge = _create_judge(url, judge_model, judge_prompt, judge_max_tokens)
    comparison = cast_export.score(judge=judge, **keywords)
    options.print_result(comparison.as_dict(), comparison.table(), as_json)


def _create_judge(
    url: str | None, model: str | None, prompt: Path | None, max_tokens: int | None
) -> Judge | None:
    from cast_export.benchmarks.judge import Judge

    if not (url or model or prompt or max_tokens):
        return None
    if not (url and model):
        raise click.UsageError("A judge needs both --judge-url and --judge-model.")
    return Judge(url, model, prompt, max_tokens)
