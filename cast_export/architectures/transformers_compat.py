"""Every private name of transformers that this package uses. Test each before widening the version range.

Names are imported on first use, because most need torch and the ONNX runtime must work without it.
"""

from importlib import import_module
from typing import Any

_MODULES = {
    "DynamicSlidingWindowLayer": "cache_utils",
    "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES": "models.auto.modeling_auto",
    "VideoProcessorMixin": "video_processing_utils",
    "WeightRenaming": "core_model_loading",
    "generate_merges": "tokenization_utils_base",
    "get_model_conversion_mapping": "conversion_mapping",
    "get_relative_import_files": "dynamic_module_utils",
    "rename_source_key": "core_model_loading",
    "sdpa_attention_forward": "integrations.sdpa_attention",
    "sdpa_mask": "masking_utils",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"transformers.{_MODULES[name]}"), name)


def decode_special_floats(config: dict[str, Any]) -> dict[str, Any]:
    """Return a parsed config.json with its encoded infinities and NaNs restored."""
    from transformers import PreTrainedConfig

    return PreTrainedConfig._decode_special_floats(config)


def load_meta_tensors(model: Any, tensors: dict[str, Any]) -> Any:
    """Load meta-device `tensors`, by on-disk key, into the meta-device `model` as `from_pretrained` would.

    Returns:
        transformers' `LoadStateDictInfo`. Its `missing_keys` include tied parameters.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import convert_and_load_state_dict_in_model
    from transformers.modeling_utils import LoadStateDictConfig
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    options = LoadStateDictConfig(device_map={"": "meta"}, weight_mapping=get_model_conversion_mapping(model))
    loading_info, _ = convert_and_load_state_dict_in_model(model, tensors, options)
    model._adjust_missing_and_unexpected_keys(loading_info)
    return loading_info


def swap_attention_implementation(config: Any, name: str) -> str:
    """Select the attention function `name` on `config` alone, and return the previous name."""
    previous, config._attn_implementation = config._attn_implementation, name
    return previous
