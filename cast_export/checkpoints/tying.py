"""Detect an output head that was trained apart from the embedding that its config ties it to."""

from typing import Any

from cast_export.architectures.config import Config
from cast_export.checkpoints.fingerprint import are_tensors_equal
from cast_export.checkpoints.keys import map_parameter_keys
from cast_export.checkpoints.shards import Shard, merge_shards

_TIE_FIELD = "tie_word_embeddings"


def has_untied_head(model: Any, shards: list[Shard]) -> bool:
    """Whether `shards` store all tied parameters of `model`, and some pair of them differs.

    transformers then unties them. Other runtimes follow the config, and discard the stored head.
    """
    tensors, ties = merge_shards(shards), getattr(model, "all_tied_weights_keys", {})
    keys = map_parameter_keys(model, tensors) if ties else {}
    return {*ties, *ties.values()} <= keys.keys() and not all(
        are_tensors_equal(tensors[keys[target]], tensors[keys[source]]) for target, source in ties.items()
    )


def untie_head(config: Config) -> Config:
    """Return a copy of the config.json `config` that ties no embedding, in any section."""
    sections = {
        field: section | {_TIE_FIELD: False}
        for field, section in config.items()
        if isinstance(section, dict) and (field == "text_config" or _TIE_FIELD in section)
    }
    return config | sections | {_TIE_FIELD: False}
