"""Check, from the shards' headers, that transformers would load a checkpoint as it was trained."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from cast_export.architectures.config import make_quantized_error
from cast_export.architectures.layout import build_meta_model
from cast_export.architectures.transformers_compat import load_meta_tensors
from cast_export.checkpoints.fingerprint import are_tensors_equal
from cast_export.checkpoints.keys import make_key_resolver
from cast_export.checkpoints.mtp import is_mtp_key
from cast_export.checkpoints.shards import EXPORT_REMEDY, Shard, merge_shards
from cast_export.checkpoints.tensors import FLOAT_DTYPES
from cast_export.errors import InputError

_ADAPTER_KEY = re.compile(r"\.(lora_(embedding_)?[AB]|base_layer|modules_to_save)(\.|$)")
_SAVE_WARNING = "Do not load and save it with transformers, which stores random values for missing tensors."


class IncompleteLoadError(InputError):
    """The checkpoint's tensors do not match the architecture in its config."""


@dataclass(frozen=True)
class ExtraKeys:
    """The on-disk keys that transformers does not load. Those that the class declares are in neither list."""

    unused: tuple[str, ...] = ()  # such as a value head, rotary buffers, or a second key of one tensor
    mtp: tuple[str, ...] = ()


def validate_tensors(model_name: str, model: Any, shards: list[Shard]) -> ExtraKeys:
    """Raise `InputError` unless `shards` hold every parameter of `model`, and no weight that it would lose.

    Args:
        model_name: The model's name, for error messages.
        model: The model that the checkpoint's config builds, usually on the meta device. It is not modified.
        shards: The checkpoint's tensors.
    """
    if not isinstance(model, PreTrainedModel):
        return ExtraKeys()
    tensors, resolve_key, state = merge_shards(shards), make_key_resolver(model), model.state_dict()
    resolved = {key: resolve_key(key) for key in tensors}
    unmatched = {key: name for key, (name, _) in resolved.items() if name not in state}
    mtp_keys = [key for key in unmatched if is_mtp_key(key, model.config)]
    for key in mtp_keys:
        del unmatched[key]
    _require_merged(model_name, unmatched)
    for key, (name, _) in resolved.items():
        if name in state and state[name].is_floating_point() and tensors[key].dtype not in FLOAT_DTYPES:
            raise make_quantized_error(model_name, f"{key} is {tensors[key].dtype}")

    loading_info = load_meta_tensors(
        build_meta_model(model.config, model.is_custom_code()),
        {
            key: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            for key, tensor in tensors.items()
        },
    )
    keys_by_name = {name: key for key, (name, _) in resolved.items()}
    shape_errors = [
        f"{keys_by_name.get(name, name)} has the shape {list(stored)}, and {list(expected)} is expected"
        for name, stored, expected in sorted(loading_info.mismatched_keys)
    ] + [f"the stored parts of {name} do not fit together" for name in sorted(loading_info.conversion_errors)]
    if shape_errors:
        raise _make_shape_error(model_name, shape_errors[0])
    _require_complete(model_name, model, loading_info.missing_keys, unmatched)
    unexpected = {key: name for key, name in unmatched.items() if name in loading_info.unexpected_keys}
    _require_declared_layers(model_name, model, unexpected)
    buffer_keys = [key for key in unmatched if key.endswith((".inv_freq", ".position_ids"))]
    loaded = {key: name for key, (name, is_unchanged) in resolved.items() if is_unchanged and name in state}
    unused_keys = {*unexpected, *buffer_keys, *_list_duplicate_keys(model_name, loaded, tensors)}
    return ExtraKeys(tuple(sorted(unused_keys)), tuple(mtp_keys))


def _require_merged(model_name: str, unmatched_keys: Collection[str]) -> None:
    if adapter_key := next(filter(_ADAPTER_KEY.search, sorted(unmatched_keys)), None):
        raise IncompleteLoadError(
            f"{model_name} holds an unmerged PEFT adapter, such as {adapter_key}, which transformers would "
            "ignore. Give the adapter's own directory, or merge it with the tool that trained it. "
            f"{_SAVE_WARNING}"
        )


def _make_shape_error(model_name: str, description: str) -> IncompleteLoadError:
    remedy = "Restore the config.json that was saved with these weights."
    if " shape [0]" in description:
        remedy = "DeepSpeed ZeRO-3 saves such placeholders: gather the weights with its zero_to_fp32.py."
    elif re.search("embed_tokens|lm_head", description):
        remedy = (
            "If tokens were added, set the decoder's `vocab_size` in config.json to the stored row count."
        )
    return IncompleteLoadError(
        f"{model_name}'s weights do not match its config.json: {description}. {remedy}"
    )


def _require_complete(
    model_name: str, model: Any, missing_names: set[str], unmatched: Mapping[str, str]
) -> None:
    """Reject `missing_names`, except those tied to a stored tensor. `unmatched` maps keys to loaded names."""
    ties = model.all_tied_weights_keys
    stored_sources = {ties.get(name, name) for name in {*ties, *ties.values()} - missing_names}
    names = sorted(name for name in missing_names if ties.get(name, name) not in stored_sources)
    if not names:
        return
    remedy = EXPORT_REMEDY
    head = model.get_output_embeddings()
    if renaming := _find_renaming(names, unmatched):
        key, name = renaming
        remedy = f"It stores {key} where {name} is expected: rename that key and those with the same prefix."
    elif len(names) == 1 and head is not None and model.get_submodule(names[0].rpartition(".")[0]) is head:
        remedy = (
            "If the head was trained tied to the embedding, set `tie_word_embeddings` to true at the top "
            "level of config.json. Otherwise export the model again from the tool that trained it."
        )
    raise IncompleteLoadError(
        f"{model_name}'s weights have no tensor for {names[0]} ({len(names)} missing tensors). "
        f"{remedy} {_SAVE_WARNING}"
    )


def _find_renaming(missing_names: list[str], unmatched: Mapping[str, str]) -> tuple[str, str] | None:
    """Return an unmatched key, and the missing name that ends in the same module and parameter."""
    for key in sorted(unmatched):
        suffix_lengths = {name: _count_common_suffix(key, name) for name in missing_names}
        name = max(suffix_lengths, key=suffix_lengths.__getitem__)
        if suffix_lengths[name] >= 2:
            return key, name
    return None


def _count_common_suffix(key: str, name: str) -> int:
    """Return how many trailing dot-separated components `key` and `name` share."""
    matches = map(str.__eq__, reversed(key.split(".")), reversed(name.split(".")), strict=False)
    return sum(takewhile(bool, matches))


def _require_declared_layers(model_name: str, model: Any, unexpected: Mapping[str, str]) -> None:
    """transformers runs only as many layers as the config declares, whatever the checkpoint holds."""
    layer_lists = {
        path: module for path, module in model.named_modules() if isinstance(module, nn.ModuleList)
    }
    for key, name in sorted(unexpected.items()):
        for match in re.finditer(r"\.(\d+)\.", name):
            path = name[: match.start()]
            if path in layer_lists and int(match[1]) >= len(layer_lists[path]):
                raise IncompleteLoadError(
                    f"{model_name} stores {key}, but its config.json builds only {len(layer_lists[path])} "
                    f"entries of {path}. Correct `num_hidden_layers` or its equivalent there or, if the "
                    "model was pruned on purpose, delete the unused tensors."
                )


def _list_duplicate_keys(model_name: str, names_by_key: Mapping[str, str], tensors: Shard) -> list[str]:
    """Return each key that loads into the same parameter as an earlier one. Their values must be equal."""
    first_keys: dict[str, str] = {}
    duplicate_keys = []
    for key, name in sorted(names_by_key.items()):
        if (first_key := first_keys.setdefault(name, key)) == key:
            continue
        if not are_tensors_equal(tensors[first_key], tensors[key]):
            raise IncompleteLoadError(
                f"{model_name} stores {first_key} and {key} with different values, and both load as {name}. "
                "Delete the outdated one of each such pair."
            )
        duplicate_keys.append(key)
    return duplicate_keys
