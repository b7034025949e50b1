"""Multi-token prediction (MTP) layers: tensors that transformers skips and that servers draft tokens with."""

import re
from typing import Any

from cast_export.architectures.config import Config

_LAYER_COUNT_FIELDS = ("mtp_num_hidden_layers", "num_nextn_predict_layers", "num_mtp_layers")
_MTP_MODULE = re.compile(r"(^|\.)mtp[._]")


def is_mtp_key(key: str, config: Any) -> bool:
    """Whether `key`, which matches no parameter of the transformers config `config`, is of an MTP layer.

    These layers are stored under `mtp`, or numbered after the decoder's last layer.
    """
    if _MTP_MODULE.search(key):
        return True
    text_config = config.get_text_config(decoder=True)
    mtp_layer_count = max(
        getattr(section, field, None) or 0
        for section in (config, text_config)
        for field in _LAYER_COUNT_FIELDS
    )
    match = re.search(r"(?:^|\.)layers\.(\d+)\.", key)
    layer_count = getattr(text_config, "num_hidden_layers", 0)
    return match is not None and 0 <= int(match[1]) - layer_count < mtp_layer_count


def disable_mtp_layers(config: Config) -> Config:
    """Return a copy of the config.json `config` with every MTP layer count set to 0."""
    config = {
        field: disable_mtp_layers(value) if isinstance(value, dict) else value
        for field, value in config.items()
    }
    for count_field in filter(config.get, _LAYER_COUNT_FIELDS):
        # Per-layer lists, such as `layer_types`, may have trailing entries for the MTP layers.
        layer_count = config.get("num_hidden_layers", 0)
        for field, value in config.items():
            is_per_layer = layer_count and isinstance(value, list) and not field.endswith("_token_id")
            if is_per_layer and len(value) == layer_count + config[count_field]:
                config[field] = value[:layer_count]
        config[count_field] = 0
    return config
