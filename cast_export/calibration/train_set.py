"""Record which images a plan was trained on, so that a later check can exclude them.

A plan file holds hashes of image content only. The user's group ids can be guessed from their
hashes, so those and the perceptual hashes stay in the local cache. A model directory holds neither.
"""

from dataclasses import replace
from typing import Any

from xxhash import xxh3_128_hexdigest

from cast_export.datasets import Dataset, Sample
from cast_export.datasets.builtin import Mosaic
from cast_export.datasets.duplicates import compute_perceptual_hashes, find_near_duplicates
from cast_export.plan import Plan
from cast_export.schemas import PlanMetadata
from cast_export.utils.cache import Cache, compute_digest


def record_train_set(plan: Plan, train_set: Dataset) -> Plan:
    """Return `plan` with the content hashes of `train_set`, and cache the private identifiers."""
    samples = train_set.samples
    public_ids = {
        sample.group_id if isinstance(sample.image, Mosaic) else sample.image.key for sample in samples
    }
    _store_identifiers(
        plan,
        {
            "id_hashes": sorted(map(_hash_id, public_ids | {sample.group_id for sample in samples})),
            "perceptual_hashes": list(compute_perceptual_hashes(samples).values()),
        },
    )
    metadata = PlanMetadata(train_id_hashes=tuple(sorted(map(_hash_id, public_ids))))
    return plan.with_metadata(**metadata.to_dict())


def remove_private_metadata(plan: Plan) -> Plan:
    """Return `plan` with aggregate metrics only, for a directory that may be uploaded."""
    if plan.info.train_id_hashes:
        _store_identifiers(plan, _load_identifiers(plan))
    # Only plans written by version 0.1.0 have these fields.
    private_fields = {"effect": "examples", "base": "local_key"}
    entries = {
        key: {name: value for name, value in plan.metadata[key].items() if name != field}
        for key, field in private_fields.items()
        if key in plan.metadata
    }
    return plan.without_metadata("learnt_from").with_metadata(**entries)


def is_train_set_known(plan: Plan) -> bool:
    """Whether `select_unseen_samples` can exclude all training images. A plan from arrays has none."""
    return plan.info.dataset is None or bool(_load_identifiers(plan)["id_hashes"])


def select_unseen_samples(plan: Plan, dataset: Dataset) -> Dataset:
    """Return `dataset` without the groups that hold a training image of `plan` or a near-duplicate of one."""
    identifiers = _load_identifiers(plan)
    id_hashes = set(identifiers["id_hashes"])
    hashes = compute_perceptual_hashes(dataset.samples) if identifiers["perceptual_hashes"] else {}
    keys = list(hashes)
    matches = find_near_duplicates(list(hashes.values()), identifiers["perceptual_hashes"])
    duplicate_keys = {keys[index] for index, _ in matches}

    def is_seen(sample: Sample) -> bool:
        key = sample.image.key
        return key in duplicate_keys or not id_hashes.isdisjoint(map(_hash_id, (sample.group_id, key)))

    seen_groups = {sample.group_id for sample in dataset.samples if is_seen(sample)}
    return replace(
        dataset, samples=tuple(sample for sample in dataset.samples if sample.group_id not in seen_groups)
    )


def _load_identifiers(plan: Plan) -> dict[str, Any]:
    # A plan built from arrays may share its shifts with a calibrated one, but it was not trained.
    cache_key = xxh3_128_hexdigest(plan.measured_shifts)
    cached = (plan.info.dataset and Cache("train-sets", None).get(cache_key)) or {}
    id_hashes = {*cached.get("id_hashes", ()), *plan.info.train_id_hashes}
    return {"id_hashes": sorted(id_hashes), "perceptual_hashes": cached.get("perceptual_hashes", [])}


def _store_identifiers(plan: Plan, identifiers: dict[str, Any]) -> None:
    """Keyed by the measured shifts, which stay the same when the steering changes."""
    Cache("train-sets", None).put(xxh3_128_hexdigest(plan.measured_shifts), identifiers)


def _hash_id(identifier: str) -> str:
    return compute_digest(identifier)[:10]
