"""A checkpoint's tensors, addressed by parameter name and stored under their on-disk keys."""

from collections.abc import Iterable

import torch
from transformers import PreTrainedModel

from cast_export.architectures.config import Config, make_quantized_error
from cast_export.architectures.layout import DecoderLayout
from cast_export.checkpoints.keys import make_key_resolver, map_parameter_keys
from cast_export.checkpoints.shards import EXPORT_REMEDY, Shard
from cast_export.checkpoints.tensors import FLOAT_DTYPES, LazyTensor
from cast_export.checkpoints.validation import validate_tensors
from cast_export.errors import InputError

# Safe only because `validate_tensors` has shown that transformers loads every parameter.
_RESAVE_REMEDY = "Load the model in transformers, save it with `save_original_format=False`, and bake that."


class Checkpoint:
    """An editable view of `shards`. Other runtimes need the on-disk keys, so new keys follow their pattern.

    Args:
        name: The model's name, for error messages.
        shards: The base model's tensors. They are validated, then edited in place. Unused ones are removed.
        base: The base model's layout.
        baked: The baked model's layout.
        config: The baked config.json.
    """

    def __init__(
        self, name: str, shards: list[Shard], base: DecoderLayout, baked: DecoderLayout, config: Config
    ) -> None:
        self.name, self.shards, self.base, self.baked = name, shards, base, baked
        self._shard_by_key = {key: shard for shard in shards for key in shard}
        self.extra_keys = validate_tensors(name, base.model, shards)
        self.remove_keys(self.extra_keys.unused)
        self._shapes = {key: tuple(tensor.shape) for key, tensor in base.model.state_dict().items()}
        self._keys = map_parameter_keys(base.model, self._shard_by_key)
        self._resolve_baked_key = make_key_resolver(baked.model)
        self._missing_remedy = _RESAVE_REMEDY if isinstance(base.model, PreTrainedModel) else EXPORT_REMEDY
        self._first_projection = f"{base.projections[0]}.weight"
        declared_dtype = config.get("dtype") or config.get("torch_dtype")
        # The dtype with the smallest range that the baked model is stored in or, by default, loaded in.
        self.dtype = torch.float16 if declared_dtype == "float16" else self[self._first_projection].dtype

    def __contains__(self, name: str) -> bool:
        return name in self._keys

    def __getitem__(self, name: str) -> LazyTensor:
        if name not in self._keys:
            raise InputError(f"{self.name}'s weights have no tensor for {name}. {self._missing_remedy}")
        tensor = self._shard_by_key[self._keys[name]][self._keys[name]]
        if tensor.dtype not in FLOAT_DTYPES:
            raise make_quantized_error(self.name, f"{name} is {tensor.dtype}")
        if tensor.shape != self._shapes.get(name):
            raise InputError(
                f"{self.name}'s weights do not match its config.json: {name} is {list(tensor.shape)} "
                f"and should be {list(self._shapes.get(name, ()))}. {EXPORT_REMEDY}"
            )
        return tensor

    def __setitem__(self, name: str, tensor: LazyTensor) -> None:
        if name not in self._keys:
            self._add_key(name)
        self._shard_by_key[self._keys[name]][self._keys[name]] = tensor
        self._shapes[name] = tensor.shape

    def pop(self, name: str) -> LazyTensor:
        tensor = self[name]
        key = self._keys.pop(name)
        del self._shard_by_key.pop(key)[key]
        return tensor

    def remove_keys(self, keys: Iterable[str]) -> None:
        """Remove the tensors with the on-disk `keys`, which are not the model's parameters."""
        for key in keys:
            del self._shard_by_key.pop(key)[key]

    def _add_key(self, name: str) -> None:
        """Derive a key that loads as `name` from the key of the stored tensor with the nearest name."""
        components = name.split(".")
        for depth in (1, 2):
            prefix = ".".join(components[:-depth]) + "."
            for sibling, sibling_key in self._keys.items():
                if sibling.startswith(prefix):
                    key_prefix = sibling_key.split(".")[: -len(sibling.removeprefix(prefix).split("."))]
                    if self._try_key(name, ".".join(key_prefix + components[-depth:]), sibling_key):
                        return
        if not self._try_key(name, name, self._keys[self._first_projection]):
            raise InputError(f"{self.name}'s on-disk layout has no key for {name}. {_RESAVE_REMEDY}")

    def _try_key(self, name: str, key: str, sibling_key: str) -> bool:
        """Register `key`, in the shard of `sibling_key`, if the baked model loads it unchanged as `name`."""
        if self._resolve_baked_key(key) != (name, True):
            return False
        self._keys[name] = key
        self._shard_by_key[key] = self._shard_by_key[sibling_key]
        return True
