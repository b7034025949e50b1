"""Read a model's config.json, refuse what cannot be baked, and edit the decoder's section of it."""

import copy
import json
from pathlib import Path
from typing import Any

from cast_export.architectures.source import ModelSource
from cast_export.errors import InputError

MARKER = "cast_export"  # a config field, so that it survives save_pretrained
REMOVE = object()  # as a change's value: remove the field
type Config = dict[str, Any]


def read_json(path: Path) -> Config:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read {path}: {error}. Restore the file, or download it again.") from error


def write_json(path: Path, content: Config) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def read_config(source: ModelSource) -> Config:
    """Return the config.json of `source`, after rejecting quantized models."""
    config = read_json(source.directory / "config.json")
    if not isinstance(config.get("model_type"), str):
        raise InputError(f"{source.name}'s config.json has no model_type. Give a transformers model.")
    for section_fields in (config, *(value for value in config.values() if isinstance(value, dict))):
        for field in ("quantization_config", "quantization"):  # the second is MLX's
            if isinstance(section_fields.get(field), dict):
                raise _make_quantized_config_error(source, field)
    if False in (config.get("return_dict"), (config.get("text_config") or {}).get("return_dict")):
        raise InputError(
            f"{source.name}'s config.json sets `return_dict` to false, with which transformers cannot "
            "generate. Delete that field."
        )
    return config


def require_unbaked(source: ModelSource) -> None:
    config = read_config(source.original or source)  # a converted copy may be deleted already
    if config.get(MARKER) == {"route": "onnx"}:  # which may be unsteered
        raise InputError(f"{source.name} is an ONNX export. Give its base model.")
    if MARKER in config:
        raise InputError(
            f"{source.name} is already steered, and a plan would add to that. Give its base model."
        )


def make_quantized_error(name: str, evidence: str) -> InputError:
    return InputError(
        f"{name} has quantized weights ({evidence}), which cannot take the steering exactly. "
        "Bake the float model, then quantize the result."
    )


def _make_quantized_config_error(source: ModelSource, field: str) -> InputError:
    if source.peft_base is not None:
        return InputError(
            f"The base of the adapter {source.name}, {source.peft_base.name}, is quantized (its config.json "
            f"has `{field}`). Set `base_model_name_or_path` in adapter_config.json to the float model that "
            "it was quantized from."
        )
    error = make_quantized_error(source.name, f"its config.json has `{field}`")
    return InputError(f"{error} If a merge has already dequantized the weights, delete that field.")


def find_section_path(config: Any, decoder: Any) -> tuple[str, ...] | None:
    """Return the field names that lead from the transformers config `config` to its sub-config `decoder`."""
    if type(config) is type(decoder):
        return ()
    for field, value in vars(config).items():
        if hasattr(value, "to_dict") and (subpath := find_section_path(value, decoder)) is not None:
            return (field, *subpath)
    return None


def apply_config_changes(config: Config, path: tuple[str, ...], changes: Config) -> Config:
    """Return a copy of `config` with `changes` applied to the section at `path`.

    The file's own layout is kept, since older releases and other runtimes read that one.
    """
    section = config = copy.deepcopy(config)
    for field in path:
        section = section.get(field) or section
    # Some files keep the decoder's fields at the top level, or both there and in their section.
    is_duplicated = config.get("num_attention_heads", REMOVE) == section.get("num_attention_heads")
    for field, value in changes.items():
        # Trainers also copy single fields, such as `hidden_size`, to the top level.
        is_shared = is_duplicated or config.get(field, REMOVE) == section.get(field)
        for section_fields in (section, config) if is_shared and "model_type" not in changes else (section,):
            if value is REMOVE:
                section_fields.pop(field, None)
            else:
                section_fields[field] = copy.deepcopy(value)
    return config
