"""Put local checkpoints in a temporary Hub cache, and disable network access."""

import shutil
from hashlib import sha256
from pathlib import Path

from huggingface_hub import constants
from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache

COMMIT = "c0ffee" * 6 + "0123"


def use_offline_cache(monkeypatch, cache_directory):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache_directory))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def add_to_cache(directory, repository_id, uncached_files=None):
    """Cache `directory` as `repository_id`. With `uncached_files`, cache a listing that has those too."""
    root = Path(constants.HF_HUB_CACHE, f"models--{repository_id.replace('/', '--')}")
    snapshot = root / "snapshots" / COMMIT
    for subdirectory in (snapshot, root / "blobs", root / "refs"):
        subdirectory.mkdir(parents=True)
    (root / "refs/main").write_text(COMMIT)
    for path in directory.iterdir():
        blob = shutil.copyfile(path, root / "blobs" / sha256(path.read_bytes()).hexdigest())
        (snapshot / path.name).symlink_to(f"../../blobs/{blob.name}")
    if uncached_files is not None:
        names = [*(path.name for path in directory.iterdir()), *uncached_files]
        write_tree_cache(str(root), COMMIT, dict.fromkeys(names, TreeCacheEntry(size=1, blob_id="0" * 40)))
    return snapshot
