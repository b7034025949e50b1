"""Steering by forward hooks: the reference that every baked model is compared with."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cast_export.architectures import Family, detect_family
from cast_export.architectures.config import MARKER
from cast_export.binding import require_fingerprint
from cast_export.checkpoints.fingerprint import fingerprint_network
from cast_export.errors import InputError
from cast_export.plan import Plan, compute_weight_signature, resolve_plan


@contextmanager
def steer(
    model: Any, plan: Plan | str | Path, *, family: Family | None = None, gated: bool = False
) -> Iterator[None]:
    """Within the block, add the plan's offsets to the head outputs at every position.

    Args:
        model: A transformers model, or a result of `cast_export.load`.
        plan: A plan, or the path of one.
        family: The model's family. By default it is detected.
        gated: Whether to scale each offset by `gate · x`, as the weight route and the LoRA do.
    """
    network, plan = getattr(model, "network", model), resolve_plan(plan)
    if hasattr(network.config, MARKER):
        raise InputError("This model is already steered, and a plan would add to that. Give its base model.")
    family = family or getattr(model, "family", None) or detect_family(network)
    projections = [network.get_submodule(path) for path in family.projections]
    plan.require_shape(len(projections), family.head_count, family.head_dim)
    plan.require_weights(compute_projection_signature(projections))
    # accelerate keeps offloaded parameters on the meta device, where they cannot be hashed.
    if "weight_fingerprint" in plan.metadata and not any(p.is_meta for p in network.parameters()):
        require_fingerprint(plan, fingerprint_network(network))
    gates = torch.from_numpy(plan.require_gates()) if gated else None
    with add_offsets(projections, torch.from_numpy(plan.offsets), gates):
        yield


@contextmanager
def add_offsets(
    projections: Sequence[nn.Module], offsets: Tensor, gates: Tensor | None = None
) -> Iterator[None]:
    """Within the block, add `offsets[l]` to the input of `projections[l]`.

    Args:
        projections: The attention output projections.
        offsets: Shape [layer_count, ..., head_count * head_dim], broadcast to the input. It gets gradients.
        gates: Shape [layer_count, head_count * head_dim]. Each token's offset is scaled by `gate · x`.
    """
    with ExitStack() as hooks:
        for index, (projection, offset) in enumerate(zip(projections, offsets, strict=True)):
            weight = projection.get_parameter("weight")
            hook = partial(
                _add_offset, offset.to(weight), None if gates is None else gates[index].to(weight.device)
            )
            hooks.enter_context(projection.register_forward_pre_hook(hook))
        yield


def compute_projection_signature(projections: Sequence[nn.Module]) -> list[list[float]]:
    """Return the `weight_signature` of a loaded model's output projections."""
    first_rows = (projection.get_parameter("weight")[0] for projection in projections)
    return compute_weight_signature(row.detach().float().cpu().numpy() for row in first_rows)


def _add_offset(
    offset: Tensor, gate: Tensor | None, _projection: nn.Module, inputs: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    if gate is not None:  # in float32, because the terms of `gate · x` largely cancel
        offset = (inputs[0].float() @ gate)[..., None].to(offset.dtype) * offset
    return (inputs[0] + offset, *inputs[1:])
