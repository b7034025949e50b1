"""Map the keys in a checkpoint file to the parameter names of its transformers model."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from transformers import PreTrainedModel, WeightConverter

from cast_export.architectures.transformers_compat import (
    WeightRenaming,
    get_model_conversion_mapping,
    rename_source_key,
)


def make_key_resolver(model: Any) -> Callable[[str], tuple[str, bool]]:
    """Return a function from an on-disk key to its parameter's name, and whether it loads unchanged."""
    if not isinstance(model, PreTrainedModel):
        return lambda key: (key, True)
    transforms = get_model_conversion_mapping(model)
    renamings = [entry for entry in transforms if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in transforms if isinstance(entry, WeightConverter)]
    state = dict.fromkeys(model.state_dict(), True)

    def resolve_key(key: str) -> tuple[str, bool]:
        name, converter = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        return (key, True) if name not in state and key in state else (name, converter is None)

    return resolve_key


def map_parameter_keys(model: Any, keys: Iterable[str]) -> dict[str, str]:
    """Return, by parameter name of `model`, each of `keys` that loads without conversion."""
    resolve_key = make_key_resolver(model)
    return {name: key for key in keys for name, is_unchanged in [resolve_key(key)] if is_unchanged}


def make_conversion_filter(model: Any) -> Callable[[str], bool]:
    """Return a predicate: whether `from_pretrained` may fuse, split or permute the named parameter."""
    transforms = get_model_conversion_mapping(model) if isinstance(model, PreTrainedModel) else []
    patterns = [
        pattern.replace(".*.", r"\.\d+\.")
        for entry in transforms
        if isinstance(entry, WeightConverter)
        for pattern in entry.target_patterns
    ]
    return lambda name: any(re.search(pattern, name) for pattern in patterns)
