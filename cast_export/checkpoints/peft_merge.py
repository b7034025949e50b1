"""Merge a PEFT adapter into its base model through peft, and save a plain checkpoint."""

import logging
import re
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForImageTextToText, GenerationConfig

from cast_export.architectures import identify_family
from cast_export.architectures.config import read_config, read_json, write_json
from cast_export.architectures.internvl2 import ORIGINAL_INTERNVL
from cast_export.architectures.peft_config import FULL_WEIGHT_FILES
from cast_export.architectures.source import ModelSource
from cast_export.checkpoints.auxiliary_files import (
    LICENSE_PATTERNS,
    copy_matching_files,
    copy_processor_files,
)
from cast_export.checkpoints.keys import make_key_resolver
from cast_export.checkpoints.peft_loading import PEFT_PREFIX, attach_peft_adapter
from cast_export.checkpoints.peft_vocabulary import resize_vocabulary
from cast_export.checkpoints.shards import merge_shards, read_shard, read_shards
from cast_export.checkpoints.tying import untie_head
from cast_export.checkpoints.validation import validate_tensors
from cast_export.errors import InputError

logger = logging.getLogger(__name__)


def merge_peft_adapter(source: ModelSource, directory: Path) -> None:
    """Write the base model of `source`, with `source.peft_directory` merged in, to `directory`."""
    base, peft_directory = source.peft_base, source.peft_directory
    assert base is not None and peft_directory is not None
    family = identify_family(source)
    if not family.loadable or read_config(source)["model_type"] == ORIGINAL_INTERNVL:
        raise InputError(
            f"The adapter {source.name} is for {base.name}'s own code, which transformers cannot run. "
            "Merge it with the tool that trained it, and give the result."
        )
    logger.info(f"Merging the adapter {source.name} into {base.name}.")
    shards = read_shards(base.directory)
    mtp_keys = validate_tensors(base.name, family.layout.model, shards).mtp
    network = AutoModelForImageTextToText.from_pretrained(
        base.directory, dtype="auto", trust_remote_code=source.trust_remote_code
    )
    is_tied = _is_head_tied(network)
    is_resized = resize_vocabulary(network, base.directory, peft_directory)
    _load_full_weights(network, peft_directory)
    _merge_into_network(network, peft_directory)
    if is_tied and torch.equal(network.get_output_embeddings().weight, network.get_input_embeddings().weight):
        network.get_output_embeddings().weight = network.get_input_embeddings().weight

    network.generation_config = GenerationConfig()  # saving rejects settings that loading accepts
    base_tensors = merge_shards(shards)
    network.save_pretrained(
        directory, state_dict=network.state_dict() | {key: base_tensors[key].load() for key in mtp_keys}
    )
    (directory / "generation_config.json").unlink()
    # Older releases and other runtimes read the base model's own config layout.
    config = read_json((directory if is_resized else base.directory) / "config.json")
    config.pop("transformers_weights", None)
    write_json(
        directory / "config.json", config if _is_head_tied(network) or not is_tied else untie_head(config)
    )
    code_patterns = ("*.py",) if source.trust_remote_code else ()
    copy_matching_files(base.directory, directory, (*LICENSE_PATTERNS, "README.md", *code_patterns))
    copy_processor_files(base.directory, peft_directory, directory)


def _is_head_tied(network: Any) -> bool:
    head = network.get_output_embeddings()
    return head is not None and head.weight is network.get_input_embeddings().weight


def _load_full_weights(network: Any, peft_directory: Path) -> None:
    """Copy into `network` the fully trained modules that are stored beside the adapter."""
    resolve_key, state = make_key_resolver(network), network.state_dict()
    for path in filter(Path.is_file, (peft_directory / name for name in FULL_WEIGHT_FILES)):
        for key, tensor in read_shard(path).items():
            name, is_unchanged = resolve_key(re.sub(r"\.base_layer\b", "", key.removeprefix(PEFT_PREFIX)))
            if not is_unchanged or name not in state or state[name].shape != tensor.shape:
                raise InputError(
                    f"{key} in {path} matches no parameter of the base model. "
                    "Merge the adapter with the tool that trained it, and give the result."
                )
            state[name].copy_(tensor.load())


def _merge_into_network(network: Any, peft_directory: Path) -> None:
    """Merge the adapter in place. Tied weights are separated first, since an update to one is not to both."""
    model = attach_peft_adapter(network, peft_directory)
    visited_ids = set()
    for module in network.modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            if id(module.weight) in visited_ids:
                module.weight = nn.Parameter(module.weight.detach().clone())
            visited_ids.add(id(module.weight))
    config_ties_head = getattr(network.config, "tie_word_embeddings", False)
    try:
        with warnings.catch_warnings(action="ignore"):  # of tied weights
            model.merge_and_unload(safe_merge=True)
    except (ValueError, AttributeError, NotImplementedError) as error:
        raise InputError(
            f"peft cannot merge the adapter {peft_directory.name} ({error}). Give a LoRA or DoRA adapter."
        ) from error
    network.config.tie_word_embeddings = config_ties_head  # peft clears it, even if the values are equal
