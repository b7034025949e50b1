"""A rank-one edit of each output projection: `W_o += (W_o · offset) gateᵀ`, where `gate · x ≈ 1`."""

from functools import partial

import torch
from torch import Tensor

from cast_export.architectures.config import Config
from cast_export.folding.checkpoint import Checkpoint
from cast_export.folding.edits import require_in_range
from cast_export.folding.routes.base import KEEPS, Route, RuntimeSupport
from cast_export.plan import Plan


class WeightRoute(Route):
    """It equals gated hooks, `x + (gate · x) · offset`, and approximates the constant steering."""

    name = "weight"
    method = "adds a rank-one term to each output projection's weight, and changes no config field or shape"
    is_exact = False

    def compute_config_changes(self) -> Config:
        return {}

    def get_runtime_support(self) -> RuntimeSupport:
        """Any runtime that loads the base model loads this one, and reads the edited weights."""
        return (KEEPS, KEEPS, KEEPS) if self.family.loadable else super().get_runtime_support()

    def edit_tensors(self, checkpoint: Checkpoint, plan: Plan) -> None:
        offsets, gates = torch.from_numpy(plan.offsets), torch.from_numpy(plan.require_gates())
        for projection, offset, gate in zip(self.base.projections, offsets, gates, strict=True):
            name = f"{projection}.weight"
            weight = checkpoint[name]
            if offset.any():
                edit = partial(_add_rank_one_term, checkpoint, name, offset, gate)
                checkpoint[name] = weight.map_blocks(edit, weight.shape)


def _add_rank_one_term(
    checkpoint: Checkpoint, name: str, offset: Tensor, gate: Tensor, rows: Tensor
) -> Tensor:
    """Return `rows`, [row_count, width], edited and in their own dtype. `offset` and `gate` are [width]."""
    exact_rows = rows.double()
    exact_rows = exact_rows.addr(exact_rows @ offset.double(), gate.double())
    require_in_range(checkpoint, name, exact_rows)
    return exact_rows.to(rows.dtype)
