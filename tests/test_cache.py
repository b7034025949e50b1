"""The disk cache: keys, truncated entries, eviction and write errors."""

import os

import pytest
import torch

from cast_export.inference import tensor_cache
from cast_export.utils.cache import Cache, compute_digest


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("CAST_EXPORT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def list_entries(cache_directory):
    return [path for path in cache_directory.rglob("*") if path.is_file()]


def test_compute_digest_of_stored_input_is_stable():
    assert compute_digest("built-in A") == "e1cb375f9059d36f4f29ee4cd30a34a3"


def test_get_of_truncated_entry_returns_none(cache_directory):
    json_cache, tensors = Cache("answers", "scope"), tensor_cache.TensorCache("scope")
    json_cache.put("key", ["yes"])
    tensors.put("key", {"x": torch.ones(64)})
    assert json_cache.get("key") == ["yes"]
    assert tensors.get("key")["x"].sum() == 64
    assert tensor_cache.TensorCache("another scope").get("key") is None
    for path in list_entries(cache_directory):
        path.write_bytes(path.read_bytes()[:-2])
    assert json_cache.get("key") is tensors.get("key") is None


def test_evict_entries_over_budget_removes_least_recently_used(cache_directory, monkeypatch):
    tensors = tensor_cache.TensorCache()
    for key in "abc":
        tensors.put(key, {"x": torch.ones(64)})
    for path in list_entries(cache_directory):
        os.utime(path, (0, 0))
    tensors.get("b")
    monkeypatch.setattr(tensor_cache, "BUDGET_BYTES", list_entries(cache_directory)[0].stat().st_size)
    tensor_cache.evict_entries()
    assert [key for key in "abc" if tensors.has(key)] == ["b"]


def test_calibrate_with_unwritable_cache_names_the_cause(
    cli, get_tiny_model, data_file, cache_directory, tmp_path
):
    cache_directory.touch()
    result = cli(
        "calibrate", get_tiny_model("llava"), "--data", data_file, "--out", tmp_path / "plan", code=2
    )
    assert "Cannot write to the cache" in result.stderr
    assert "CAST_EXPORT_CACHE" in result.stderr
