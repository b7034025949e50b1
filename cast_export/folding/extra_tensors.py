"""Decide what becomes of the tensors that the base model's config does not describe."""

import logging

from cast_export.architectures.config import Config
from cast_export.checkpoints.mtp import disable_mtp_layers
from cast_export.checkpoints.tying import has_untied_head, untie_head
from cast_export.folding.checkpoint import Checkpoint
from cast_export.folding.mtp import convert_mtp_layers
from cast_export.folding.routes.base import Route

logger = logging.getLogger(__name__)


def reconcile_extra_tensors(checkpoint: Checkpoint, route: Route) -> Config:
    """Return the baked config.json, after making it and the unedited `checkpoint` agree."""
    config, name = route.config, checkpoint.name
    if unused_keys := checkpoint.extra_keys.unused:
        logger.warning(
            f"{name} has {len(unused_keys)} tensors that transformers does not load, such as "
            f"{unused_keys[0]}. The baked model omits them."
        )
    if has_untied_head(route.base.model, checkpoint.shards):
        logger.info(f"{name}'s head differs from its embedding, so the baked config unties them.")
        config = untie_head(config)
    mtp_keys = checkpoint.extra_keys.mtp
    if mtp_keys and convert_mtp_layers(checkpoint.shards, mtp_keys, route):
        return config
    if mtp_keys:
        logger.warning(
            f"route={route.name} cannot convert {name}'s multi-token prediction layers, so the baked model "
            "omits them. route=weight keeps them."
        )
        checkpoint.remove_keys(mtp_keys)
    return disable_mtp_layers(config)
