"""Bake CAST attention steering into a plain vision-language checkpoint."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cast_export.api.analysis import analyze as analyze
    from cast_export.api.baking import bake as bake
    from cast_export.api.calibration import calibrate as calibrate
    from cast_export.api.evaluation import evaluate as evaluate
    from cast_export.api.evaluation import score as score
    from cast_export.api.exporting import export_onnx as export_onnx
    from cast_export.api.folding import fold as fold
    from cast_export.api.generation import generate as generate
    from cast_export.api.inspection import inspect as inspect
    from cast_export.api.loading import load as load
    from cast_export.api.verification import verify as verify
    from cast_export.benchmarks.judge import Judge as Judge
    from cast_export.errors import CastError as CastError
    from cast_export.errors import CheckFailed as CheckFailed
    from cast_export.errors import InputError as InputError
    from cast_export.hooks import steer as steer
    from cast_export.plan import Plan as Plan

# Each name is imported on first use, so that `--help` and `score` never import torch.
_MODULE_BY_NAME = {
    "analyze": "api.analysis",
    "bake": "api.baking",
    "calibrate": "api.calibration",
    "evaluate": "api.evaluation",
    "score": "api.evaluation",
    "export_onnx": "api.exporting",
    "fold": "api.folding",
    "generate": "api.generation",
    "inspect": "api.inspection",
    "load": "api.loading",
    "verify": "api.verification",
    "Judge": "benchmarks.judge",
    "CastError": "errors",
    "CheckFailed": "errors",
    "InputError": "errors",
    "steer": "hooks",
    "Plan": "plan",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
