"""The settings that transformers.js needs to load an export with no options."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from cast_export.architectures.config import read_json, write_json
from cast_export.architectures.source import ModelSource
from cast_export.checkpoints.auxiliary_files import scrub_local_paths
from cast_export.generation.processors import load_processor
from cast_export.onnx.layout import FLOAT16_PRECISIONS, JAVASCRIPT_PROCESSOR_ARGUMENTS, GraphSet

_SIZE_NAMES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")


def write_javascript_settings(directory: Path, graph_sets: Sequence[GraphSet]) -> None:
    """Complete the config and processor files in `directory`, an export with `graph_sets`."""
    # Its default device is the CPU, or WebAssembly in a browser.
    default = min(graph_sets, key=lambda graph_set: graph_set.precision in FLOAT16_PRECISIONS)
    settings = {"dtype": default.javascript_dtype, "use_external_data_format": True}
    config = _update_json(directory / "config.json", {"transformers.js_config": settings})
    if config["model_type"] in JAVASCRIPT_PROCESSOR_ARGUMENTS:
        _write_decoder_settings(directory, config)
        _write_processor_settings(directory)


def _write_decoder_settings(directory: Path, config: dict[str, Any]) -> None:
    """Spell out the decoder's sizes. transformers.js applies no defaults, and reads one location per type."""
    text_config = AutoConfig.from_pretrained(directory).text_config
    sizes = {name: getattr(text_config, name) for name in _SIZE_NAMES}
    stored = config.get("text_config") or json.loads(text_config.to_json_string(use_diff=False))
    fields = {"text_config": {"model_type": text_config.model_type, **sizes, **scrub_local_paths(stored)}}
    _update_json(directory / "config.json", fields | (sizes if config["model_type"] == "qwen2_vl" else {}))


def _write_processor_settings(directory: Path) -> None:
    """Copy the processor's settings to the files that transformers.js reads, and fill in its defaults.

    transformers 5 nests the image settings in processor_config.json, and keeps the chat template in a file.
    """
    processor = load_processor(ModelSource(directory.name, directory), {})
    settings = scrub_local_paths(json.loads(processor.to_json_string()))
    image_settings = settings["image_processor"] | {"processor_class": type(processor).__name__}
    image_settings.pop("auto_map", None)
    _update_json(directory / "preprocessor_config.json", image_settings)
    names = ("image_seq_len", "image_token", "patch_size", "num_additional_image_tokens")
    token_settings = {name: settings[name] for name in names if name in settings}
    if settings.get("vision_feature_select_strategy") == "default":
        # This strategy only subtracts one image token, which transformers.js omits. The count is the same.
        token_settings["vision_feature_select_strategy"] = "full"
        token_settings["num_additional_image_tokens"] -= 1
    _update_json(directory / "processor_config.json", token_settings)
    if isinstance(processor.chat_template, str):
        _update_json(directory / "tokenizer_config.json", {"chat_template": processor.chat_template})


def _update_json(path: Path, fields: dict[str, Any]) -> dict[str, Any]:
    content = (read_json(path) if path.is_file() else {}) | fields
    write_json(path, content)
    return content
