"""A model family's description, read from TOML."""

import tomllib
from dataclasses import dataclass, fields, replace
from functools import cache
from pathlib import Path

from cast_export.errors import InputError

_PACKAGE = Path(__file__).parents[1]
# A wheel holds the adapters inside the package; a checkout holds them beside it.
ADAPTER_DIRECTORY = (
    _PACKAGE / "adapters" if (_PACKAGE / "adapters").is_dir() else _PACKAGE.parent / "adapters"
)
DEFAULT_ROUTES = ("spare_heads", "attention_bias", "redeclare", "value_bias", "replicate")


@dataclass(frozen=True)
class Adapter:
    """The fields are explained in adapters/README.md."""

    model_type: str
    name: str
    routes: tuple[str, ...] = DEFAULT_ROUTES
    shares_prefix: bool = False
    prompt_template: str | None = None
    caption_query: str = "Please describe this image in detail."
    decoder: str | None = None
    projection: str | None = None
    fused_qkv: str | None = None
    is_custom: bool = False  # from the user's file; not a TOML field


def read_adapter(path: Path) -> Adapter:
    """Parse and validate the TOML file `path`."""
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the adapter {path}: {error}. Give a TOML file.") from error
    field_types = {field.name: str for field in fields(Adapter) if field.name != "is_custom"} | {
        "routes": list,
        "shares_prefix": bool,
    }
    for key, value in values.items():
        if key not in field_types:
            raise InputError(f"{path} has an unknown field `{key}`. Use these: {', '.join(field_types)}.")
        if not isinstance(value, field_types[key]) or value == "":
            raise InputError(f"In {path}, `{key}` is {value!r}. Give a {field_types[key].__name__}.")
    if missing := [key for key in ("model_type", "name", "routes") if not values.get(key)]:
        raise InputError(f"{path} has no `{missing[0]}`. An adapter needs model_type, name and routes.")
    for key, placeholder in (("prompt_template", "{prompt}"), ("projection", "{layer}")):
        if placeholder not in values.get(key, placeholder):
            raise InputError(
                f"In {path}, `{key}` has no {placeholder}. Put it where the {placeholder[1:-1]} goes."
            )
    if "fused_qkv" in values and not {"decoder", "projection"} <= values.keys():
        raise InputError(f"{path} has `fused_qkv`, which needs `decoder` and `projection` too. Add them.")
    values["routes"] = tuple(map(str, values["routes"]))
    return Adapter(**values)


@cache
def load_builtin_adapters() -> dict[str, Adapter]:
    adapters = map(read_adapter, sorted(ADAPTER_DIRECTORY.glob("*.toml")))
    return {adapter.model_type: adapter for adapter in adapters}


def select_adapter(model_type: str, path: Path | None = None) -> Adapter:
    """Return the adapter in the file `path`, else the built-in one, else one with the default routes."""
    if path is None:
        return load_builtin_adapters().get(model_type, Adapter(model_type, model_type))
    adapter = read_adapter(path)
    if adapter.model_type != model_type:
        raise InputError(
            f"{path} describes the model type {adapter.model_type}, and this model is {model_type}. "
            "Correct its `model_type`."
        )
    return replace(adapter, is_custom=True)
