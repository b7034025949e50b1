"""`inspect`: describe a model's fold from its config alone."""

from pathlib import Path
from typing import Any

from cast_export.architectures import identify_family
from cast_export.architectures.config import MARKER, read_config
from cast_export.architectures.source import resolve_model_source
from cast_export.options import SourceOptions


def inspect(
    model: str | Path,
    *,
    revision: str | None = None,
    adapter: str | Path | None = None,
    trust_remote_code: bool = False,
    route: str | None = None,
) -> dict[str, Any]:
    """Return a model's family, its fold route and cost, and the runtimes that keep the steering.

    No weights are downloaded or read.

    Args:
        model: A Hub id or a model directory.
        revision: The Hub branch, tag or commit of `model`.
        adapter: A TOML file that describes the model's family, instead of the built-in adapter.
        trust_remote_code: Whether the model's own Python code may run.
        route: The fold route. By default a free exact one, or else the weight route.
    """
    source = resolve_model_source(model, SourceOptions(revision, adapter, trust_remote_code))
    family = identify_family(source)
    identity = {"model": source.name, "model_type": family.model_type, "family": family.name}
    if marker := read_config(source).get(MARKER):
        return identity | {"steered": True, "route": marker["route"]}

    from cast_export.folding import describe_fold, select_route

    return identity | {
        "steered": False,
        "layers": len(family.projections),
        "heads": family.head_count,
        "head_dim": family.head_dim,
        "calibrates": family.loadable,
        **describe_fold(source, select_route(family, route)),
    }
