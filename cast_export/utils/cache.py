"""The disk cache, which avoids recomputation and lets an interrupted run resume."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash
from platformdirs import user_cache_path

from cast_export.errors import InputError

FORMAT_VERSION = 2  # of the entries' keys and values


def compute_digest(value: object) -> str:
    """Return a 32-digit hash of a JSON-serializable `value`. Plans store these, so it must never change."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


@contextmanager
def translate_cache_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write to the cache: {error}. Free some space, or set CAST_EXPORT_CACHE."
        ) from error


@translate_cache_errors()
def get_cache_directory(name: str) -> Path:
    directory = Path(os.environ.get("CAST_EXPORT_CACHE") or user_cache_path("cast-export")) / name
    directory.mkdir(parents=True, exist_ok=True)
    return directory


class Cache:
    """One JSON file for each key. `scope` holds every other input that affects the values."""

    def __init__(self, name: str, scope: object) -> None:
        self._directory = get_cache_directory(f"{name}/{compute_digest([FORMAT_VERSION, scope])}")

    def has(self, key: object) -> bool:
        return self._get_entry_path(key).is_file()

    def get(self, key: object) -> Any:
        """Return the value of `key`, or None if its entry is absent or was truncated by a power failure."""
        try:
            return self._read_entry(self._get_entry_path(key))
        except FileNotFoundError, ValueError:
            return None

    @translate_cache_errors()
    def put(self, key: object, value: Any) -> Any:
        """Store `value` atomically, and return it."""
        temporary_path = self._directory / f".{uuid.uuid4().hex}"
        try:
            temporary_path.write_bytes(self._encode_entry(value))
            temporary_path.replace(self._get_entry_path(key))
        finally:
            temporary_path.unlink(missing_ok=True)
        return value

    def _get_entry_path(self, key: object) -> Path:
        return self._directory / compute_digest(key)

    def _read_entry(self, path: Path) -> Any:
        return json.loads(path.read_bytes())

    def _encode_entry(self, value: Any) -> bytes:
        return json.dumps(value).encode()


def get_file_stamp(path: Path) -> list[object]:
    """Return a value that changes whenever the file is written. Unlike mtime, ctime cannot be restored."""
    stat = path.stat()
    return [str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def compute_file_digest(path: Path) -> str:
    """Return the hash of a file's content. An unchanged file is read only once."""
    cache, stamp = Cache("file-digests", "xxh3_128"), get_file_stamp(path)
    if (file_digest := cache.get(stamp)) is None:
        with path.open("rb") as file:
            file_digest = cache.put(stamp, hashlib.file_digest(file, xxhash.xxh3_128).hexdigest())
    return file_digest
