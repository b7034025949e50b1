"""A sharded model that `from_pretrained` has cached works without the network."""

import pytest

import cast_export
from tests.helpers.hub_cache import COMMIT, add_to_cache, use_offline_cache
from tests.helpers.tiny_models import build_tiny_model


@pytest.fixture
def sharded_model(tmp_path, monkeypatch):
    use_offline_cache(monkeypatch, tmp_path / "hub")
    return build_tiny_model("llava", tmp_path / "base", max_shard_size="200KB")


@pytest.mark.parametrize("uncached_files", [None, ["README.md", "LICENSE", "value_head.safetensors"]])
def test_bake_cached_sharded_model_verifies_offline(uncached_files, sharded_model, data_file, tmp_path):
    add_to_cache(sharded_model, "owner/model", uncached_files)
    result = cast_export.bake("owner/model", tmp_path / "baked", data_file, top_k=4, check=False)
    assert result.record.base == {"name": "owner/model", "revision": COMMIT}
    assert cast_export.verify(result.folder).passed


def test_load_with_uncached_shard_names_it(sharded_model):
    shard = min(add_to_cache(sharded_model, "owner/model", []).glob("*.safetensors"))
    shard.unlink()
    with pytest.raises(cast_export.InputError, match=f"{shard.name} is missing"):
        cast_export.load("owner/model")
