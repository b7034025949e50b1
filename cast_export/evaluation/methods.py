"""Parse and validate `compare`: the baselines and controls of a comparison. Nothing here imports torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cast_export.benchmarks import Benchmark
from cast_export.benchmarks.inputs import BenchmarkInputs
from cast_export.datasets import Dataset
from cast_export.errors import InputError
from cast_export.evaluation.demonstrations import read_demonstration_data
from cast_export.evaluation.truncation import get_recall_key

_LABELS = {
    "vcd": "VCD",
    "pai": "PAI",
    "vti": "VTI",
    "on-the-fly": "on the fly",
    "random": "random",
    "truncated": "truncated",
}
_CONTROLS = ("random", "truncated")
_STRENGTH_SYNTAX = {"pai": "pai:ALPHA", "vti": "vti:STRENGTH or vti:VISUAL,TEXTUAL"}
_MAX_STRENGTH_COUNTS = {"pai": 1, "vti": 2}


@dataclass(frozen=True)
class Method:
    """One entry of `compare`, with its inputs."""

    name: str
    strengths: tuple[float, ...]  # empty for the method's default
    benchmark: Benchmark = field(compare=False)
    demonstration_data: Dataset | None = field(default=None, compare=False)  # VTI only

    @property
    def label(self) -> str:
        """The name of its model variant."""
        return f"{_LABELS[self.name]} {','.join(f'{strength:g}' for strength in self.strengths)}".strip()

    @property
    def is_control(self) -> bool:
        """Whether it is matched to each plan. Any other method changes how the first model decodes."""
        return self.name in _CONTROLS


def read_methods(
    compare: Sequence[str], benchmark: Benchmark, inputs: BenchmarkInputs, vti_data: str | Path | None
) -> list[Method]:
    """Return the distinct methods of `compare`.

    Args:
        compare: Method names, each optionally followed by a colon and its strengths.
        benchmark: The test set.
        inputs: The options that `benchmark` was read with.
        vti_data: VTI's demonstration images; None for the built-in ones.
    """
    entries = dict.fromkeys(map(_parse_method, [compare] if isinstance(compare, str) else compare))
    names = {name for name, _ in entries}
    if vti_data is not None and "vti" not in names:
        raise InputError(f"vti_data={vti_data} has no effect without compare=vti. Add that, or omit it.")
    if "truncated" in names and get_recall_key(benchmark) is None:
        raise InputError(
            f"compare=truncated matches the recall of captions, and this {benchmark.name} data asks for "
            "none. Use it with chair, or with amber's generative queries."
        )
    dataset = read_demonstration_data(benchmark, inputs, vti_data) if "vti" in names else None
    return [Method(name, strengths, benchmark, dataset) for name, strengths in entries]


def _parse_method(text: str) -> tuple[str, tuple[float, ...]]:
    name, separator, arguments = text.partition(":")
    if name not in _LABELS:
        raise InputError(f"compare={text} is not a known method. Choose from {', '.join(_LABELS)}.")
    if not separator:
        return name, ()
    if name not in _STRENGTH_SYNTAX:
        raise InputError(f"compare={text} has a strength, and {name} takes none. Give compare={name}.")
    error = InputError(
        f"compare={text} has invalid strengths. Give {_STRENGTH_SYNTAX[name]}, with numbers of 0 or more."
    )
    try:
        strengths = tuple(map(float, arguments.split(",")))
    except ValueError:
        raise error from None
    if len(strengths) > _MAX_STRENGTH_COUNTS[name] or not all(0 <= value < math.inf for value in strengths):
        raise error
    return name, strengths
