"""`cast-export inspect`."""

from typing import Any

import click

import cast_export
from cast_export.cli import options

_RUNTIME_LABELS = {
    "keeps": "Keep it",
    "limited": "Limited",
    "drops": "Lose it",
    "fails": "Load fails",
    "unchecked": "Unchecked",
}
_EXACTNESS = {
    True: "exact: equal to constant hooks",
    False: "approximate: `bake` and `verify` measure its distance from constant hooks",
}


@click.command()
@click.argument("model")
@options.route
@options.source
@options.as_json
def inspect(model: str, as_json: bool, **keywords: Any) -> None:
    """Show MODEL's family, fold route, cost and runtimes. Reads no weights."""
    result = cast_export.inspect(model, **keywords)
    options.print_result(
        result, "\n".join(f"{label:<11} {text}" for label, text in _make_rows(result)), as_json
    )


def _make_rows(result: dict[str, Any]) -> list[tuple[str, str]]:
    rows = [("Model", result["model"]), ("Family", f"{result['family']} ({result['model_type']})")]
    if result["steered"]:
        return [*rows, ("Steered", f"already, by the {result['route']} route; it cannot be baked again")]
    rows += [
        ("Heads", f"{result['layers']} layers of {result['heads']}, of size {result['head_dim']}"),
        ("Route", f"{result['route']}: {result['method']}"),
        ("Fidelity", _EXACTNESS[result["exact"]]),
        ("Cost", result["cost"]),
    ]
    for status, label in _RUNTIME_LABELS.items():
        if runtimes := [
            name for name, runtime_status in result["runtimes"].items() if runtime_status == status
        ]:
            rows.append((label, ", ".join(runtimes)))
    rows += [("Note", f"{name}: {note}") for name, note in result["runtime_notes"].items()]
    if not result["calibrates"]:
        rows.append(("Limit", "transformers cannot run this model, so only `fold` works, with a given plan"))
    return rows
