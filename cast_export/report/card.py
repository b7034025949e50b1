"""README.md: a model card for the Hub, rendered from card.md."""

import json
from pathlib import Path

from huggingface_hub import ModelCardData
from jinja2 import Environment, PackageLoader, StrictUndefined

from cast_export.onnx.layout import JAVASCRIPT_PROCESSOR_ARGUMENTS, make_graph_sets
from cast_export.onnx.prompt_template import PROMPT_TEMPLATE_KEY
from cast_export.plan import Plan
from cast_export.record import PLAN_FILE, Record
from cast_export.report.context import LabeledValues, ReportContext
from cast_export.utils.text import escape_markdown, format_table


def write_card(directory: Path, record: Record, plan: Plan) -> None:
    """Write README.md to the model directory `directory`, which must already hold the model's config."""
    context = ReportContext(record, plan)
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        finalize=_escape_value,
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["escaped_table"] = _format_escaped_table
    text = environment.get_template("card.md").render(
        context=context,
        front_matter=_make_card_data(context).to_yaml(),
        kind=record.kind,
        has_standard_chat_api=record.kind == "checkpoint" and _has_standard_chat_api(directory),
        base_id=context.base.name if context.base.revision else "path/to/the/base/model",
        graph_sets=make_graph_sets(context.onnx_precisions),
        javascript_model_type=_get_javascript_model_type(directory, record),
        processor_arguments=JAVASCRIPT_PROCESSOR_ARGUMENTS,
        plan_file=PLAN_FILE.as_posix(),
    )
    (directory / "README.md").write_text(text, encoding="utf-8")


def _make_card_data(context: ReportContext) -> ModelCardData:
    return ModelCardData(
        base_model=context.base.name if context.base.revision else None,  # the Hub rejects a local name
        library_name={"onnx": "onnx", "lora": "peft"}.get(context.record.kind, "transformers"),
        pipeline_tag="image-text-to-text",
        tags=["cast-export", "attention-steering"] if context.record.is_steered else ["cast-export"],
        **context.license_fields,
    )


def _has_standard_chat_api(directory: Path) -> bool:
    has_remote_code = "auto_map" in json.loads((directory / "config.json").read_bytes())
    return any(directory.glob("chat_template.*")) and not has_remote_code


def _get_javascript_model_type(directory: Path, record: Record) -> str | None:
    """Return the model type in `directory`, or None if the card's transformers.js example would not run."""
    if (
        record.kind != "onnx"
        or PROMPT_TEMPLATE_KEY in record.details
        or not _has_standard_chat_api(directory)
    ):
        return None
    model_type = json.loads((directory / "config.json").read_bytes())["model_type"]
    return model_type if model_type in JAVASCRIPT_PROCESSOR_ARGUMENTS else None


def _escape_value(value: object) -> object:
    """Escape a template expression as Markdown text, unless the `safe` filter has given it `__html__`."""
    return value if hasattr(value, "__html__") else escape_markdown(value)


def _format_escaped_table(rows: LabeledValues, *header: str) -> str:
    return format_table([header, *([escape_markdown(cell) for cell in row] for row in rows)], numeric=False)
