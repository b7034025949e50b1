"""Select which precision of an export runs, and on which execution provider."""

import logging
from pathlib import Path

from cast_export.architectures.config import read_json
from cast_export.errors import InputError
from cast_export.onnx import layout
from cast_export.onnx.sessions import CPU, CUDA, Provider, choose_provider
from cast_export.record import RECORD_FILE, Record

logger = logging.getLogger(__name__)

_CPU_ONLY_PRECISIONS = ("int8", "int4")  # CUDA has no kernel for their integer matmuls


def read_graph_sets(directory: Path) -> list[layout.GraphSet]:
    """Return the graph sets that the record of the export in `directory` lists, in export order."""
    # Read without `ExportSummary`, so that the runtime does not need pydantic.
    details = read_json(directory / RECORD_FILE).get("details", {}) if Record.exists(directory) else {}
    names = details.get("precisions") or details.get("precision", "fp32")
    return layout.make_graph_sets(layout.parse_precisions(names))


def select_graphs_and_provider(
    directory: Path, precision: str | None, provider_name: str | None
) -> tuple[layout.GraphSet, Provider]:
    """Return the graph set to load, and its provider.

    Args:
        directory: The ONNX export.
        precision: One of the export's precisions. None selects the first that suits the provider.
        provider_name: As for `choose_provider`. None or `auto` keeps int8 and int4 on the CPU.
    """
    graph_sets = read_graph_sets(directory)
    candidates = [graph_set for graph_set in graph_sets if precision in (None, graph_set.precision)]
    if not candidates:
        available = ", ".join(graph_set.precision for graph_set in graph_sets)
        raise InputError(
            f"{directory} has no precision={precision!r}. It has {available}: use one, or export it again."
        )
    provider = choose_provider(provider_name)
    graph_set = min(candidates, key=lambda candidate: _rank_precision(candidate.precision, provider))
    if not (directory / (decoder_path := graph_set.get_path(layout.DECODER))).is_file():
        raise InputError(
            f"{directory} has no {decoder_path}. Give the output directory of `cast-export onnx`."
        )
    if provider.name == CUDA and graph_set.precision in _CPU_ONLY_PRECISIONS:
        is_automatic = provider_name in (None, "auto")
        logger.warning(
            f"precision={graph_set.precision} runs {'' if is_automatic else 'partly '}on the CPU. "
            f"For CUDA, export precision={graph_set.precision}-fp16."
        )
        provider = Provider(CPU) if is_automatic else provider
    return graph_set, provider


def _rank_precision(precision: str, provider: Provider) -> int:
    """Return a sort key that is lowest for the precisions with the fastest kernels on `provider`."""
    is_float16 = precision in layout.FLOAT16_PRECISIONS
    if provider.name != CUDA:
        return int(is_float16)
    return 0 if is_float16 else 1 + (precision in _CPU_ONLY_PRECISIONS)
