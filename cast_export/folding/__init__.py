"""Write a plan into a checkpoint's own tensors, without loading the model."""

from cast_export.folding.routes import find_exact_route, select_route
from cast_export.folding.routes.base import Route
from cast_export.folding.writer import describe_fold, require_foldable, write_checkpoint

__all__ = [
    "Route",
    "describe_fold",
    "find_exact_route",
    "require_foldable",
    "select_route",
    "write_checkpoint",
]
