"""Tensor edits that several routes share."""

from functools import partial
from itertools import chain

import torch
from torch import Tensor
from torch.nn.functional import pad

from cast_export.checkpoints.tensors import LazyTensor, Shape
from cast_export.errors import InputError
from cast_export.folding.checkpoint import Checkpoint
from cast_export.plan import Plan

# A column of a 16-bit matrix holds 8 bits of a bias. Three columns, each with the residual of those
# before it, hold all 24.
BIAS_COLUMN_COUNT = 3


def compute_output_biases(checkpoint: Checkpoint, plan: Plan) -> list[Tensor]:
    """Return `W_o · offset` for each layer: float32, shape [hidden_size]."""
    biases = []
    for projection, offset in zip(checkpoint.base.projections, torch.from_numpy(plan.offsets), strict=True):
        weight = checkpoint[f"{projection}.weight"]
        if offset.any():
            biases.append(torch.cat([block.float() @ offset for block in weight.iter_blocks()]))
        else:
            biases.append(torch.zeros(weight.shape[0]))
    return biases


def add_zero_biases(checkpoint: Checkpoint) -> None:
    """Create the biases that only the baked model has. They replace any that the base model did not load."""
    base_shapes = checkpoint.base.shapes
    for name, shape in checkpoint.baked.shapes.items():
        if name not in base_shapes and name.endswith(".bias"):
            checkpoint[name] = LazyTensor.from_tensor(torch.zeros(shape))


def add_to_bias(checkpoint: Checkpoint, module: str, addend: Tensor) -> None:
    """Add `addend`, shape [out_features], to the bias of the module at the path `module`.

    The sum is stored in float32: bfloat16 would move the logits in their third digit.
    """
    bias = checkpoint[f"{module}.bias"].load().float() + addend
    require_in_range(checkpoint, f"the bias of {module}", bias)
    checkpoint[f"{module}.bias"] = LazyTensor.from_tensor(bias)


def write_bias_columns(
    checkpoint: Checkpoint, biases: list[Tensor], value_index: int, column_index: int
) -> None:
    """Hold unused value dimensions at 1, and store each layer's bias in the `o_proj` columns that they feed.

    Args:
        checkpoint: A checkpoint whose tensors are already padded.
        biases: One for each layer, shape [base_hidden_size].
        value_index: The first of `BIAS_COLUMN_COUNT` unused outputs of `v_proj`.
        column_index: The input of `o_proj` that this output feeds.
    """
    base = checkpoint.base
    for attention, projection, bias in zip(base.attentions, base.projections, biases, strict=True):
        ones = torch.zeros(checkpoint[f"{attention}.v_proj.bias"].shape)
        ones[value_index : value_index + BIAS_COLUMN_COUNT] = 1
        add_to_bias(checkpoint, f"{attention}.v_proj", ones)
        require_in_range(checkpoint, f"the bias of {projection}", bias)
        weight = checkpoint[f"{projection}.weight"]
        fill_columns = partial(_fill_columns, bias=bias, column_index=column_index)
        checkpoint[f"{projection}.weight"] = weight.map_tensor(fill_columns, weight.shape)


def pad_tensor(tensor: LazyTensor, shape: Shape) -> LazyTensor:
    """Return a vector or matrix with zeros appended, up to `shape`."""
    column_count = shape[-1] - tensor.shape[-1] if len(shape) > 1 else 0
    padding_shape = (shape[0] - tensor.shape[0], *shape[1:])
    return LazyTensor(
        tensor.dtype,
        shape,
        lambda: chain(
            (pad(block, (0, column_count)) if column_count else block for block in tensor.iter_blocks()),
            [torch.zeros(padding_shape, dtype=tensor.dtype)],
        ),
    )


def require_in_range(checkpoint: Checkpoint, description: str, values: Tensor) -> None:
    """Raise `InputError` if `values`, of any shape, overflow the checkpoint's dtype."""
    limit, peak = torch.finfo(checkpoint.dtype).max, float(values.abs().max())
    if not peak <= limit:
        raise InputError(
            f"The steering overflows {str(checkpoint.dtype).removeprefix('torch.')}: {description} reaches "
            f"{peak:.3g}, and the limit is {limit:.5g}. Lower the plan's strengths with scale=X, or bake a "
            "bfloat16 copy of the model."
        )


def _fill_columns(matrix: Tensor, bias: Tensor, column_index: int) -> Tensor:
    """Write `bias`, [row_count], into columns of `matrix`, [at least row_count, width], whose sum it is."""
    for column in range(column_index, column_index + BIAS_COLUMN_COUNT):
        matrix[: len(bias), column] = bias
        bias = bias - matrix[: len(bias), column]
    return matrix
