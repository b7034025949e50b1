"""Find near-duplicate images, such as one image saved in two formats or sizes."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from cast_export.datasets.images import EncodedImage
from cast_export.datasets.samples import Dataset, Sample
from cast_export.utils.cache import Cache

MAX_HAMMING_DISTANCE = 6  # of 64 bits
_MIN_CONTRAST = 2.0  # standard deviation in gray levels; the hash of a flatter image is noise
_CHUNK_SIZE = 256


def compute_perceptual_hashes(samples: Sequence[Sample]) -> dict[str, int]:
    """Return the 64-bit pHash by image key. Generated and featureless images have none."""
    import imagehash

    cache = Cache("perceptual-hashes", "phash-64")

    def hash_image(image: EncodedImage) -> str:
        if (hex_hash := cache.get(image.key)) is None:
            grayscale = image.open().convert("L")
            has_features = np.asarray(grayscale.resize((32, 32))).std() >= _MIN_CONTRAST
            hex_hash = cache.put(image.key, str(imagehash.phash(grayscale)) if has_features else "")
        return hex_hash

    images = {sample.image.key: sample.image for sample in samples if isinstance(sample.image, EncodedImage)}
    with ThreadPoolExecutor(4) as pool:
        hex_hashes = zip(images, pool.map(hash_image, images.values()), strict=True)
        return {key: int(hex_hash, 16) for key, hex_hash in hex_hashes if hex_hash}


def find_near_duplicates(first: Sequence[int], second: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Yield each (index in `first`, index in `second`) whose hashes are within `MAX_HAMMING_DISTANCE`.

    Args:
        first: 64-bit hashes from `compute_perceptual_hashes`.
        second: Hashes to compare with; may be `first` itself.
    """
    first_hashes, second_hashes = np.array(first, np.uint64), np.array(second, np.uint64)
    for start in range(0, len(first_hashes), _CHUNK_SIZE):
        distances = np.bitwise_count(first_hashes[start : start + _CHUNK_SIZE, None] ^ second_hashes)
        yield from (
            (start + row, column) for row, column in np.argwhere(distances <= MAX_HAMMING_DISTANCE).tolist()
        )


def merge_duplicate_groups(dataset: Dataset) -> Dataset:
    """Return `dataset` with one `group_id` for all samples that share a group or a near-duplicate image."""
    from scipy.cluster.hierarchy import DisjointSet

    hashes = compute_perceptual_hashes(dataset.samples)
    group_by_key = {sample.image.key: sample.group_id for sample in dataset.samples}
    hashed_groups, hash_values = [group_by_key[key] for key in hashes], list(hashes.values())
    groups = DisjointSet(sample.group_id for sample in dataset.samples)
    for first, second in find_near_duplicates(hash_values, hash_values):
        groups.merge(hashed_groups[first], hashed_groups[second])
    return replace(
        dataset,
        samples=tuple(replace(sample, group_id=groups[sample.group_id]) for sample in dataset.samples),
    )
