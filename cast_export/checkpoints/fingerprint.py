"""Content hashes of a model's weights: exact for cache keys, and dtype-tolerant for binding a plan."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal
from weakref import WeakKeyDictionary

import numpy as np
import torch
import xxhash

from cast_export.checkpoints.keys import make_conversion_filter, make_key_resolver
from cast_export.checkpoints.shards import list_shard_files, read_shards, view_bytes
from cast_export.checkpoints.tensors import LazyTensor
from cast_export.utils.cache import Cache, compute_digest, get_file_stamp

type Encoding = Literal["raw", "float32", "bfloat16", "float16", "sign"]
type TensorDigests = list[tuple[str, str]]  # (parameter name, digest)

_network_fingerprints: WeakKeyDictionary[Any, tuple[list[Path], object, WeightFingerprint]] = (
    WeakKeyDictionary()
)


class WeightFingerprint:
    """Lazily computed digests of every parameter of one model.

    Args:
        hash_tensors: Returns the digests of all parameters under an encoding.
        dtype: The dtype of the largest parameter.
        is_converted: Whether transformers may fuse, split or permute the named parameter on loading.
        on_disk: Whether the tensors are read from a checkpoint. If not, converted ones have no stable digest.
    """

    def __init__(
        self,
        hash_tensors: Callable[[Encoding], TensorDigests],
        dtype: torch.dtype,
        is_converted: Callable[[str], bool],
        *,
        on_disk: bool,
    ) -> None:
        self.hash_tensors = cache(hash_tensors)
        self._dtype = str(dtype).removeprefix("torch.")
        self._is_converted, self._on_disk = cache(is_converted), on_disk
        self._combine_digests = cache(self._compute_group_digests)

    def to_dict(self) -> dict[str, Any]:
        """Return the value of a plan's `weight_fingerprint` metadata."""
        encodings: tuple[Encoding, ...] = ("bfloat16", "float16", "sign")
        return {"dtype": self._dtype} | {encoding: self._combine_digests(encoding) for encoding in encodings}

    def matches(self, stored: Mapping[str, Any]) -> bool:
        """Whether `stored`, from `to_dict`, is of these weights or of a copy in another dtype."""
        return _compare_fingerprints(stored, self._dtype, self._combine_digests)

    def _compute_group_digests(self, encoding: Encoding) -> list[str]:
        """Return the digest of the unconverted tensors and, on disk, of the converted ones.

        Names and duplicates are left out, so key layout, sharding and weight tying have no effect.
        """
        groups: list[set[str]] = [set(), set()]
        for name, tensor_digest in self.hash_tensors(encoding):
            groups[self._is_converted(name)].add(tensor_digest)
        return [compute_digest(sorted(group)) for group in groups[: 1 + self._on_disk]]


def match_stored_fingerprints(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Whether two results of `WeightFingerprint.to_dict` are of the same weights."""
    return _compare_fingerprints(first, second["dtype"], second.__getitem__)


def fingerprint_checkpoint(directory: Path, network: Any) -> WeightFingerprint:
    """Return the fingerprint of the shards in `directory`. Each file is hashed once for each encoding.

    Args:
        directory: A checkpoint directory.
        network: The checkpoint's transformers model, which may be on the meta device.
    """
    resolve_name = make_key_resolver(network)
    parameter_names = {name for name, _ in network.named_parameters(remove_duplicate=False)}
    shards = dict(zip(list_shard_files(directory), read_shards(directory), strict=True))

    def hash_tensors(encoding: Encoding) -> TensorDigests:
        digest_cache, digests = Cache("weight-digests", encoding), []
        for path, shard in shards.items():
            cache_key = [get_file_stamp(path), sorted(shard)]
            by_key = digest_cache.get(cache_key) or digest_cache.put(cache_key, _hash_all(shard, encoding))
            digests += [(resolve_name(key)[0], value) for key, value in by_key.items()]
        return sorted(entry for entry in digests if entry[0] in parameter_names)

    largest = max((tensor for shard in shards.values() for tensor in shard.values()), key=lambda t: t.nbytes)
    return WeightFingerprint(hash_tensors, largest.dtype, make_conversion_filter(network), on_disk=True)


def register_checkpoint(network: Any, directory: Path) -> None:
    """Let `fingerprint_network` use the file digests of `directory`, from which `network` was just loaded."""
    paths = list_shard_files(directory)
    fingerprint = fingerprint_checkpoint(directory, network)
    _network_fingerprints[network] = paths, _get_state(network, paths), fingerprint


def fingerprint_network(network: Any) -> WeightFingerprint:
    """Return the fingerprint of a loaded model. It is a new object whenever a weight has been modified."""
    paths, state, fingerprint = _network_fingerprints.get(network, ([], None, None))
    if fingerprint is None or state != _get_state(network, paths):
        tensors = {
            name: LazyTensor.from_tensor(parameter.detach())
            for name, parameter in network.named_parameters()
            if not parameter.is_meta
        }
        fingerprint = WeightFingerprint(
            lambda encoding: sorted(_hash_all(tensors, encoding).items()),
            max(tensors.values(), key=lambda tensor: tensor.nbytes).dtype,
            make_conversion_filter(network),
            on_disk=False,
        )
        _network_fingerprints[network] = [], _get_state(network, []), fingerprint
    return fingerprint


def are_tensors_equal(first: LazyTensor, second: LazyTensor) -> bool:
    """Whether two tensors have the same shape and float32 values. Neither is held in memory."""
    return first.shape == second.shape and _hash_tensor("float32", first) == _hash_tensor("float32", second)


def _compare_fingerprints(
    stored: Mapping[str, Any], dtype: str, get_digests: Callable[[Encoding], list[str]]
) -> bool:
    """A copy equals its source once both are rounded to the narrower dtype."""
    encodings: list[Encoding] = ["float16", "bfloat16"] if dtype == "float16" else ["bfloat16", "float16"]
    if {dtype, stored["dtype"]} == {"bfloat16", "float16"}:
        encodings.append("sign")  # two roundings of one float32 model agree in their sign bits only
    return any(
        all(first == second for first, second in zip(stored[encoding], get_digests(encoding), strict=False))
        for encoding in encodings
    )


def _get_state(network: Any, paths: list[Path]) -> object:
    """Return a value that changes when a parameter or a shard file is modified, replaced or deleted."""
    versions = [
        (parameter.data_ptr(), 0 if parameter.is_inference() else parameter._version)
        for parameter in network.parameters()
    ]
    return versions, [get_file_stamp(path) if path.exists() else None for path in paths]


def _hash_all(tensors: Mapping[str, LazyTensor], encoding: Encoding) -> dict[str, str]:
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return dict(zip(tensors, pool.map(partial(_hash_tensor, encoding), tensors.values()), strict=True))


def _hash_tensor(encoding: Encoding, tensor: LazyTensor) -> str:
    hasher = xxhash.xxh3_128(str(tensor.dtype).encode() if encoding == "raw" else b"")
    for block in tensor.iter_blocks():
        if encoding == "sign":  # padded for each row, so the block size has no effect
            signs = block.signbit().cpu().numpy()
            hasher.update(np.packbits(signs.reshape(len(signs), -1), axis=1))
        else:
            hasher.update(
                view_bytes((block if encoding == "raw" else block.to(getattr(torch, encoding))).cpu())
            )
    return hasher.hexdigest()
