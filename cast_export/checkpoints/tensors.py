"""Tensors that are read, and transformed, one block of rows at a time."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

BLOCK_BYTES = 1 << 20  # stays in the CPU cache between the read and the write
FLOAT_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
type Shape = tuple[int, ...]
type Transform = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class LazyTensor:
    dtype: torch.dtype
    shape: Shape
    iter_blocks: Callable[[], Iterable[torch.Tensor]]  # consecutive slices along the first axis

    @classmethod
    def from_tensor(cls, tensor: torch.Tensor) -> LazyTensor:
        """Wrap `tensor`, of any shape, without copying it."""
        rows = torch.atleast_1d(tensor)
        block_row_count = compute_block_row_count(rows.shape, rows.dtype)
        return cls(tensor.dtype, tuple(tensor.shape), lambda: rows.split(block_row_count))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def load(self) -> torch.Tensor:
        return torch.cat(list(self.iter_blocks())).reshape(self.shape)

    def map_tensor(self, transform: Transform, shape: Shape) -> LazyTensor:
        """Apply `transform` to the whole tensor when it is read. The result has the shape `shape`."""
        return LazyTensor(self.dtype, shape, lambda: [transform(self.load())])

    def map_blocks(self, transform: Transform, shape: Shape) -> LazyTensor:
        """Apply a row-wise `transform` block by block, so that the whole tensor is never in memory."""
        return LazyTensor(self.dtype, shape, lambda: map(transform, self.iter_blocks()))

    def slice_rows(self, start: int, stop: int) -> LazyTensor:
        return self.map_tensor(lambda tensor: tensor[start:stop], (stop - start, *self.shape[1:]))


def compute_block_row_count(shape: Shape, dtype: torch.dtype) -> int:
    """Return how many rows of a tensor of `shape` and `dtype` fit in `BLOCK_BYTES`; at least one."""
    return max(1, BLOCK_BYTES // max(1, math.prod(shape[1:]) * dtype.itemsize))
