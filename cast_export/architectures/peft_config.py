"""Read which base model a PEFT adapter's directory names. Nothing here imports peft or torch."""

import json
from pathlib import Path

from cast_export.errors import InputError
from cast_export.record import Record

PEFT_CONFIG_FILE = "adapter_config.json"
PEFT_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# Fully trained modules that ms-swift and LLaVA-style trainers store beside the adapter. peft ignores them.
FULL_WEIGHT_FILES = ("vit.safetensors", "non_lora_state_dict.bin", "non_lora_trainables.bin")


def read_base_reference(name: str, directory: Path) -> tuple[str | Path, str | None]:
    """Return the base model's directory or Hub id, and its Hub revision, for the adapter in `directory`.

    Args:
        name: The adapter's name, for error messages.
        directory: A directory with an adapter_config.json.
    """
    if Record.exists(directory) and Record.load(directory).kind == "lora":
        raise InputError(
            f"{name} is a steering adapter. Give its base model, with its cast/plan.safetensors "
            "where a plan is taken."
        )
    config_path = directory / PEFT_CONFIG_FILE
    try:
        config = dict(json.loads(config_path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read {config_path}: {error}. Restore that file.") from error
    if _has_model_weights(directory):  # transformers would apply an already merged adapter again
        raise InputError(
            f"{name} has both a model's weights and {PEFT_CONFIG_FILE}. Move the adapter_* files to a "
            "directory of their own. Give that directory if the adapter is not merged into these weights "
            "yet, and this one if it is."
        )
    if not (reference := str(config.get("base_model_name_or_path") or "")):
        raise InputError(
            f"{config_path} names no base model. Set its `base_model_name_or_path` to that model's "
            "directory or Hub id."
        )
    # A relative path is tried from the adapter's directory, then from the working directory.
    base = directory / reference if (directory / reference).is_dir() else reference
    return base, None if Path(base).is_dir() else config.get("revision")


def _has_model_weights(directory: Path) -> bool:
    patterns = ("model.safetensors*", "pytorch_model.bin*")
    return (directory / "config.json").is_file() and any(any(directory.glob(pattern)) for pattern in patterns)
