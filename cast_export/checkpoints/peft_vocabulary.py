"""Resize a base model's vocabulary to the one that an adapter was trained with."""

import logging
from pathlib import Path
from typing import Any

import torch

from cast_export.architectures.config import read_json
from cast_export.architectures.peft_config import PEFT_CONFIG_FILE
from cast_export.checkpoints.auxiliary_files import read_added_token_ids
from cast_export.checkpoints.keys import make_key_resolver
from cast_export.checkpoints.peft_loading import get_module_path, read_adapter_tensors

logger = logging.getLogger(__name__)


@torch.no_grad()
def resize_vocabulary(network: Any, base_directory: Path, peft_directory: Path) -> bool:
    """Resize the embedding and the head of `network` for the adapter, and return whether they changed.

    New rows are the mean of the old ones until the adapter overwrites them. transformers initializes them
    close to that mean, but at random, and a plan is bound to exact weights.
    """
    old_row_count = len(network.get_input_embeddings().weight)
    row_count = _find_stored_row_count(network, peft_directory)
    if row_count is None:
        token_ids, base_token_ids = map(read_added_token_ids, (peft_directory, base_directory))
        new_ids = [index for token, index in token_ids.items() if token not in base_token_ids]
        row_count = max([old_row_count - 1, *new_ids]) + 1
        is_trained = read_json(peft_directory / PEFT_CONFIG_FILE).get("trainable_token_indices")
        if row_count > old_row_count and not is_trained:
            logger.warning(
                f"The adapter's tokenizer adds {row_count - old_row_count} tokens whose embeddings were not "
                "saved. They get the mean embedding."
            )
    if row_count == old_row_count:
        return False
    network.resize_token_embeddings(row_count, mean_resizing=False)
    for module in filter(None, (network.get_input_embeddings(), network.get_output_embeddings())):
        module.weight[old_row_count:] = module.weight[:old_row_count].mean(0, dtype=torch.float32)
    return True


def _find_stored_row_count(network: Any, peft_directory: Path) -> int | None:
    """Return the vocabulary size that the adapter's tensors imply, if any of them depends on it."""
    modules = (network.get_input_embeddings(), network.get_output_embeddings())
    names = {f"{path}.weight" for path, module in network.named_modules() if module in modules}
    resolve_key = make_key_resolver(network)
    for key, tensor in read_adapter_tensors(peft_directory).items():
        if resolve_key(f"{get_module_path(key)}.weight")[0] not in names:
            continue
        if key.endswith(".lora_embedding_A"):
            return tensor.shape[1]
        if key.endswith(".weight") and not key.endswith(".lora_A.weight"):
            return tensor.shape[0]
    return None
