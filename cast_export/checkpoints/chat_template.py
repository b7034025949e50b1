"""Give a chat template's variables default values, inside the template's own text.

The defaults then reach every client that renders the template, and every cache key that hashes it.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jinja2 import Environment, TemplateError, meta

from cast_export.errors import InputError

_THINKING_SWITCHES = ("enable_thinking", "thinking")
# transformers sets these when it renders a template.
_RESERVED_VARIABLES = re.compile(
    r"messages|tools|documents|add_generation_prompt|raise_exception|strftime_now|\w+_token"
)
_GENERATION_TAG = re.compile(r"{%[-+]?\s*(?:end)?generation\s*[-+]?%}")  # an extension of transformers


def get_chat_template(processor: Any) -> str:
    """Return the default chat template of `processor`, or an empty string."""
    template = getattr(processor, "chat_template", None) or ""
    return template.get("default", "") if isinstance(template, dict) else template


def list_template_variables(template: str) -> set[str]:
    """Return the variables that `template` reads and that a user may set."""
    environment = Environment(extensions=["jinja2.ext.loopcontrols"])
    environment.filters["fromjson"] = None  # only its name is needed
    try:
        names = meta.find_undeclared_variables(environment.parse(_GENERATION_TAG.sub("", template)))
    except TemplateError as error:
        raise InputError(
            f"The model's chat template is not valid Jinja: {error} Correct chat_template.jinja."
        ) from error
    return {name for name in names if not _RESERVED_VARIABLES.fullmatch(name)}


def apply_template_args(processor: Any, processor_args: Mapping[str, Any]) -> None:
    """Set the template variables among `processor_args` in `processor`. Thinking is off unless it is set."""
    if not (template := get_chat_template(processor)):
        return
    # A value that `save_template_args` stored takes precedence over the built-in default.
    defaults = {name: False for name in _THINKING_SWITCHES if _format_assignment(name) not in template}
    template = _prepend_defaults(template, defaults | dict(processor_args))
    templates = processor.chat_template
    processor.chat_template = templates | {"default": template} if isinstance(templates, dict) else template


def save_template_args(directory: Path, processor: Any, processor_args: Mapping[str, Any]) -> None:
    """Store the template variables among `processor_args` in `directory`, the source of `processor`."""
    template = get_chat_template(processor)
    if (updated := _prepend_defaults(template, processor_args)) != template:
        (directory / "chat_template.jinja").write_text(updated, encoding="utf-8", newline="")
        (directory / "chat_template.json").unlink(missing_ok=True)  # transformers would read it first


def _prepend_defaults(template: str, values: Mapping[str, Any]) -> str:
    """Return `template`, preceded by an assignment of each of `values` that it reads."""
    names = sorted(list_template_variables(template) & values.keys())
    return "".join(f"{_format_assignment(name)}{values[name]!r} %}}\n" for name in names) + template


def _format_assignment(name: str) -> str:
    return f"{{% set {name} = {name} if {name} is defined else "
