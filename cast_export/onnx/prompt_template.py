"""The prompt template of an ONNX export whose adapter defines one."""

from pathlib import Path

from cast_export.architectures.adapter import select_adapter
from cast_export.architectures.config import read_json
from cast_export.errors import InputError
from cast_export.record import RECORD_FILE, Record

# In the record's `details`. It is read without `ExportSummary`, so that the runtime does not need pydantic.
PROMPT_TEMPLATE_KEY = "prompt_template"


def read_prompt_template(directory: Path) -> str | None:
    """Return the prompt template in the record of `directory`, or None if it has none."""
    record = read_json(directory / RECORD_FILE) if Record.exists(directory) else {}
    template = record.get("details", {}).get(PROMPT_TEMPLATE_KEY)
    if template is not None and not (isinstance(template, str) and "{prompt}" in template):
        raise InputError(
            f"In {directory / RECORD_FILE}, `{PROMPT_TEMPLATE_KEY}` is {template!r}, which has no "
            "{prompt} field. Export the model again."
        )
    return template


def resolve_prompt_template(directory: Path, adapter: str | Path | None) -> str | None:
    """Return the template of `adapter`, else that of the export in `directory`, else None."""
    if adapter:
        model_type = read_json(directory / "config.json")["model_type"]
        if template := select_adapter(model_type, Path(adapter)).prompt_template:
            return template
    return read_prompt_template(directory)
