"""`cast-export generate`."""

from typing import Any

import click

from cast_export.cli import options
from cast_export.cli.onnx import precision_option
from cast_export.dialogue import Decoding
from cast_export.options import RuntimeOptions, SourceOptions


@click.command()
@click.argument("model")
@click.option("--image", type=options.FILE, multiple=True, help="Repeatable. Omit it for a text-only prompt.")
@click.option("--prompt", default="Describe this image.", show_default=True)
@click.option("--system", metavar="TEXT", help="The system prompt.")
@click.option("--compare", is_flag=True, help="Print the base model's answer too.")
@options.base
@click.option("--max-new-tokens", type=options.COUNT, default=128, show_default=True, metavar="N")
@options.sampling
@options.runtime
@precision_option
@options.source
@options.as_json
def generate(model: str, compare: bool, base: str | None, as_json: bool, **arguments: Any) -> None:
    """Generate one completion from a checkpoint, an ONNX export or a Hub model."""
    from cast_export.api.generation import make_conversation, stream_completions

    def select_arguments(*names: str) -> dict[str, Any]:
        return {name: arguments[name] for name in names}

    streams = stream_completions(
        model,
        make_conversation(**select_arguments("prompt", "image", "system")),
        Decoding(**select_arguments("max_new_tokens", "temperature", "top_p", "seed")),
        SourceOptions(**select_arguments("revision", "adapter", "trust_remote_code")),
        RuntimeOptions(**select_arguments("device", "dtype", "processor_args", "precision")),
        compare=compare,
        base=base,
    )
    if as_json or compare:
        texts = {label: "".join(chunks).strip() for label, chunks in streams.items()}
        text = "\n\n".join(f"{label.capitalize()}:\n{text}" for label, text in texts.items())
        options.print_result({"text": texts["steered"]} | (texts if compare else {}), text, as_json)
        return
    for chunk in streams["steered"]:
        click.echo(chunk, nl=False)
    click.echo()
