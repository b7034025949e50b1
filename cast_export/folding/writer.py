"""Apply a route to a model's files, and write the baked checkpoint."""

from pathlib import Path
from typing import Any

import numpy as np

from cast_export.architectures import identify_family
from cast_export.architectures.config import MARKER, require_unbaked
from cast_export.architectures.inspection import is_native
from cast_export.architectures.source import ModelSource
from cast_export.binding import require_fingerprint
from cast_export.checkpoints.auxiliary_files import read_license, save_processor_args, write_auxiliary_files
from cast_export.checkpoints.fingerprint import fingerprint_checkpoint
from cast_export.checkpoints.shards import read_shards, write_shards
from cast_export.folding.checkpoint import Checkpoint
from cast_export.folding.extra_tensors import reconcile_extra_tensors
from cast_export.folding.routes.base import Route
from cast_export.plan import Plan, compute_weight_signature


def describe_fold(source: ModelSource, route: Route) -> dict[str, Any]:
    """Return the `FoldSummary` of `route` as a dict, with the license of `source`. Reads no weight."""
    return route.summarize().model_copy(update={"license": read_license(source)}).to_dict()


def require_foldable(native: ModelSource, route: Route) -> None:
    """Dry-run the fold of `native`, a result of `open_native_source`, so that it fails before calibration."""
    route = _rebuild_route(native, route)
    shifts = np.zeros((len(route.base.projections), route.base.head_count, route.base.head_dim), np.float32)
    plan = Plan(shifts, shifts[..., 0], gates=shifts.reshape(len(shifts), -1))
    route.edit_tensors(open_checkpoint(native, route, plan), plan)


def write_checkpoint(native: ModelSource, route: Route, plan: Plan, output_directory: Path) -> dict[str, Any]:
    """Write the steered model, and return the result of `describe_fold`.

    Args:
        native: The base model, from `open_native_source`.
        route: A route for the base model's family.
        plan: The steering. It must not be bound to other weights.
        output_directory: An empty directory.
    """
    route = _rebuild_route(native, route)
    checkpoint = open_checkpoint(native, route, plan)
    config = reconcile_extra_tensors(checkpoint, route) | {MARKER: {"route": route.name}}
    route.edit_tensors(checkpoint, plan)
    if architectures := config.get("architectures"):  # FSDP2 saves the name of its own subclass
        config["architectures"] = [name.removeprefix("FSDP") for name in architectures]
    # Without a declared dtype, loaders would infer it from a float32 bias.
    if route.is_exact and not (config.get("dtype") or config.get("torch_dtype")):
        config["torch_dtype"] = str(checkpoint.dtype).removeprefix("torch.")
    write_auxiliary_files(
        native, config, output_directory, needs_own_code=not is_native(route.family.model_type)
    )
    save_processor_args(output_directory, plan.processor_args, native.trust_remote_code)
    write_shards(checkpoint.shards, output_directory)
    return describe_fold(native, route)


def open_checkpoint(native: ModelSource, route: Route, plan: Plan) -> Checkpoint:
    """Return the tensors of `native` for `route` to edit, after checking that `plan` is for this model."""
    route = _rebuild_route(native, route)
    base = route.base
    require_unbaked(native)
    plan.require_shape(len(base.projections), base.head_count, base.head_dim)
    shards = read_shards(native.download_weights().directory)
    checkpoint = Checkpoint(native.name, shards, base, route.baked, route.config)
    first_blocks = (next(iter(checkpoint[f"{name}.weight"].iter_blocks())) for name in base.projections)
    plan.require_weights(compute_weight_signature(block[0].float() for block in first_blocks))
    if "weight_fingerprint" in plan.metadata:
        require_fingerprint(plan, fingerprint_checkpoint(native.directory, base.model))
    return checkpoint


def _rebuild_route(native: ModelSource, route: Route) -> Route:
    """Return `route` for the config of `native`: merging an adapter can add tokens or untie the head."""
    is_merged = native.original is not None and native.original.peft_directory is not None
    return type(route)(identify_family(native)) if is_merged else route
