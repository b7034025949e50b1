"""Load a PEFT adapter through peft, and refuse one whose tensors do not all reach the model."""

import re
import warnings
from pathlib import Path
from textwrap import shorten
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from peft.utils.other import get_pattern_key

from cast_export.architectures.config import read_json
from cast_export.architectures.peft_config import PEFT_CONFIG_FILE, PEFT_WEIGHT_FILES
from cast_export.checkpoints.keys import make_key_resolver
from cast_export.checkpoints.shards import Shard, read_shard
from cast_export.errors import InputError

PEFT_PREFIX = "base_model.model."
_PEFT_ERRORS = (OSError, ValueError, TypeError, KeyError, AttributeError, RuntimeError, ImportError, re.error)
_ADAPTER_SUFFIX = re.compile(r"\.(lora_\w+|base_layer|token_adapter)(\..*)?$")


def read_adapter_tensors(directory: Path) -> Shard:
    """Return the lazy tensors of the adapter in `directory`."""
    for file_name in PEFT_WEIGHT_FILES:
        if (directory / file_name).is_file():
            return read_shard(directory / file_name)
    raise InputError(
        f"{directory} has {PEFT_CONFIG_FILE} but no {PEFT_WEIGHT_FILES[0]}. Copy the adapter's weights there."
    )


def attach_peft_adapter(network: Any, directory: Path) -> PeftModel:
    """Return `network` with the adapter in `directory`. peft only warns of tensors that it cannot match."""
    tensors = read_adapter_tensors(directory)
    for key, tensor in tensors.items():
        if not tensor.nbytes or not tensor.load().isfinite().all():
            raise InputError(
                f"{key} of the adapter {directory.name} is empty or not finite. Give an earlier checkpoint "
                "or, after DeepSpeed ZeRO-3, one with gathered weights."
            )
    renamings = _map_renamed_modules(network, tensors)
    key_mapping = {rf"^{re.escape(old)}\.": f"{new}." for old, new in renamings.items() if old != new}
    try:
        # Some initializations, such as PiSSA's, draw random numbers and modify the base weights.
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
            torch.default_generator.manual_seed(0)
            config = PeftConfig.from_peft_type(**read_json(directory / PEFT_CONFIG_FILE))
            if config.is_prompt_learning or getattr(config, "layer_replication", None):
                raise InputError(
                    f"The adapter {directory.name} adds prompt tokens or layers (see `peft_type` and "
                    f"`layer_replication` in its {PEFT_CONFIG_FILE}), which its base model cannot hold. "
                    "Give a LoRA of the base model's own layers."
                )
            if key_mapping:
                _retarget_config(config, renamings, tensors)
            model = PeftModel(network, config)
            result = model.load_adapter(
                str(directory), "default", torch_device="cpu", key_mapping=key_mapping
            )
    except _PEFT_ERRORS as error:
        raise InputError(
            f"peft cannot load the adapter {directory.name} on its base model ({type(error).__name__}: "
            f"{shorten(str(error), 400)}). Check `base_model_name_or_path` in its {PEFT_CONFIG_FILE}, or "
            "merge it with the tool that trained it."
        ) from error
    if keys := [*result.unexpected_keys, *result.missing_keys]:
        raise InputError(
            f"{len(keys)} tensors of the adapter {directory.name} are missing or match no module, such as "
            f"{keys[0]}. Check its {PEFT_CONFIG_FILE}, or merge it with the tool that trained it."
        )
    return model


def get_module_path(key: str) -> str:
    """Return the path, in the base model, of the module that the adapter's tensor `key` belongs to."""
    key = key.removeprefix(PEFT_PREFIX)
    return _ADAPTER_SUFFIX.sub("", key) if _ADAPTER_SUFFIX.search(key) else key.rpartition(".")[0]


def _map_renamed_modules(network: Any, tensors: Shard) -> dict[str, str]:
    """Return each adapted module's path in `network`, by the path that it had when the adapter was saved."""
    resolve_key, state = make_key_resolver(network), network.state_dict()
    renamings = {}
    for path in dict.fromkeys(map(get_module_path, tensors)):
        name, is_unchanged = resolve_key(f"{path}.weight")
        renamings[path] = name.removesuffix(".weight") if is_unchanged and name in state else path
    return renamings


def _retarget_config(config: Any, renamings: dict[str, str], tensors: Shard) -> None:
    """Replace the module patterns of `config`, which match the old paths, by the new paths."""
    lora_paths = sorted({get_module_path(key) for key in tensors if ".lora_" in key})
    config.target_modules = {renamings[path] for path in lora_paths}
    config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
    for field in ("rank_pattern", "alpha_pattern"):
        values = getattr(config, field, None) or {}
        patterns = {path: get_pattern_key(list(values), path) for path in lora_paths}
        renamed = {
            renamings[path]: values[pattern] for path, pattern in patterns.items() if pattern in values
        }
        setattr(config, field, renamed)
    if config.modules_to_save:
        saved_paths = [
            path for path in renamings if any(f".{name}." in f".{path}." for name in config.modules_to_save)
        ]
        config.modules_to_save = [renamings[path] for path in saved_paths]
