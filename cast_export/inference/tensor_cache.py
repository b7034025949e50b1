"""The on-disk tensor cache, with LRU eviction."""

import os
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from cast_export.utils.cache import Cache, get_cache_directory

BUDGET_BYTES = 20 * 2**30


class TensorCache(Cache):
    """Each value is a dictionary of tensors."""

    def __init__(self, *scope: object) -> None:
        super().__init__("tensors", [*scope, *map(version, ("cast-export", "transformers", "torch"))])

    def _read_entry(self, path: Path) -> dict[str, Tensor] | None:
        os.utime(path)  # `evict_entries` orders entries by mtime
        try:
            return load(path.read_bytes())
        except SafetensorError:
            return None

    def _encode_entry(self, value: dict[str, Tensor]) -> bytes:
        return save({name: tensor.cpu().contiguous() for name, tensor in value.items()})


def evict_entries() -> None:
    """Delete the least recently used entries until the cache is within `BUDGET_BYTES`."""
    entries = []
    for path in get_cache_directory("tensors").rglob("*"):
        with suppress(FileNotFoundError):  # another process has just renamed or deleted it
            entries += [(path.stat(), path)] if path.is_file() else []
    excess_bytes = sum(stat.st_size for stat, _ in entries) - BUDGET_BYTES
    for stat, path in sorted(entries, key=lambda entry: entry[0].st_mtime):
        if excess_bytes <= 0:
            break
        path.unlink(missing_ok=True)
        excess_bytes -= stat.st_size
