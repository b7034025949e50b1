"""Build a model's decoder layout from its config, on the meta device."""

import copy
import json
import re
from contextlib import suppress
from textwrap import shorten
from typing import Any

import transformers
from huggingface_hub.errors import StrictDataclassError

from cast_export.architectures import Rebuild
from cast_export.architectures.adapter import Adapter
from cast_export.architectures.config import Config, apply_config_changes, find_section_path
from cast_export.architectures.layout import (
    DecoderLayout,
    build_attention_skeleton,
    build_meta_model,
    find_decoder_layout,
)
from cast_export.architectures.source import ModelSource
from cast_export.architectures.transformers_compat import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    decode_special_floats,
)
from cast_export.errors import InputError

# How transformers' config and model classes fail on values that they do not expect.
_CONFIG_ERRORS = (
    *(ValueError, TypeError, KeyError, AttributeError, AssertionError, ZeroDivisionError),
    *(ImportError, OSError, StrictDataclassError),
)


def is_native(model_type: str) -> bool:
    """Whether transformers has an image-text-to-text class for `model_type`."""
    return model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def inspect_architecture(
    source: ModelSource, config: Config, adapter: Adapter
) -> tuple[DecoderLayout, Rebuild]:
    """Return the layout that `config` builds, and a function that rebuilds it with config changes."""
    _require_vision_model(source, config, adapter)
    base = find_decoder_layout(_build_model(source, config, adapter), adapter)
    path = find_section_path(base.model.config, base.config) or ()
    layouts = {json.dumps(config): base}

    def rebuild(changes: Config) -> tuple[Config, DecoderLayout]:
        changed = apply_config_changes(config, path, changes)
        if "hidden_size" in changes:  # the vision tower outputs tokens of the decoder's width
            field = "hidden_size" if config["model_type"] == "qwen2_vl" else "out_hidden_size"
            changed.setdefault("vision_config", {})[field] = changes["hidden_size"]
        if (key := json.dumps(changed)) not in layouts:
            layouts[key] = find_decoder_layout(_build_model(source, changed, adapter), adapter)
        return changed, layouts[key]

    return base, rebuild


def _require_vision_model(source: ModelSource, config: Config, adapter: Adapter) -> None:
    model_type = config["model_type"]
    if is_native(model_type):
        return
    is_known = model_type in transformers.CONFIG_MAPPING
    if not any(re.search("vision|visual|image|img", field) for field in config):
        raise _make_text_only_error(source, model_type)
    if adapter.fused_qkv or ("auto_map" in config and source.trust_remote_code):
        return
    if "auto_map" in config:
        raise InputError(
            f"{source.name} needs its own code to run. Read that code, then pass trust_remote_code=True."
        )
    if is_known:
        raise _make_text_only_error(source, model_type)
    raise InputError(
        f"transformers {transformers.__version__} does not know the model type {model_type}. "
        "Upgrade transformers, or use a conversion of the model that it supports."
    )


def _make_text_only_error(source: ModelSource, model_type: str) -> InputError:
    return InputError(
        f"{source.name} ({model_type}) does not answer questions about images. "
        "CAST steers attention to an image: give a vision-language model."
    )


def _build_model(source: ModelSource, config: Config, adapter: Adapter) -> Any:
    try:
        if is_native(config["model_type"]):
            model = _build_native_model(config)
            if "image" not in model.input_modalities and "video" not in model.input_modalities:
                raise _make_text_only_error(source, config["model_type"])
            return model
        if adapter.fused_qkv:
            return build_attention_skeleton(config, adapter)
        config_class = type(transformers.AutoConfig.from_pretrained(source.directory, trust_remote_code=True))
        fields = decode_special_floats(copy.deepcopy(config))
        return build_meta_model(config_class.from_dict(fields, name_or_path=str(source.directory)), True)
    except _CONFIG_ERRORS as error:
        invalid_fields = _find_invalid_fields(config) if is_native(config["model_type"]) else []
        location = " or ".join(f"`{field}`" for field in invalid_fields)
        raise InputError(
            f"transformers {transformers.__version__} cannot build {source.name} from its config.json "
            f"({type(error).__name__}: {shorten(str(error), 200)}). "
            f"Correct {f'{location} in ' if location else ''}that file, or upgrade transformers."
        ) from error


def _build_native_model(config: Config) -> Any:
    fields = decode_special_floats(copy.deepcopy(config))
    return build_meta_model(transformers.CONFIG_MAPPING[config["model_type"]].from_dict(fields))


def _find_invalid_fields(config: Config) -> list[str]:
    """Return each field without which `config` builds. transformers' own errors seldom name it."""
    sections = {
        name: value for name, value in config.items() if name.endswith("_config") and isinstance(value, dict)
    }
    invalid_fields = []
    for field in sorted(set(config).union(*sections.values()) - {"model_type", *sections}):
        candidate = copy.deepcopy(config)
        for section in (candidate, *(candidate[name] for name in sections)):
            section.pop(field, None)
        with suppress(*_CONFIG_ERRORS):
            _build_native_model(candidate)
            invalid_fields.append(field)
    return invalid_fields
