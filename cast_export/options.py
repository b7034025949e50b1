"""Option objects. `api` builds each once from its keywords, and the lower layers take them as they are."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cast_export.errors import CheckFailed


@dataclass(frozen=True)
class SourceOptions:
    """How to locate and read a model."""

    revision: str | None = None
    adapter: str | Path | None = None
    trust_remote_code: bool = False


@dataclass(frozen=True)
class RuntimeOptions:
    """How to run a model."""

    device: str = "auto"
    dtype: str = "auto"
    processor_args: Mapping[str, Any] = field(default_factory=dict)
    precision: str | None = None  # selects among an ONNX export's precisions


@dataclass(frozen=True)
class DataOptions:
    """Which dataset to read."""

    location: str | Path | None = None  # a file, a directory or a Hub id; None for the built-in set
    image_directory: str | Path | None = None
    sample_count: int | None = None
    synonyms_path: str | Path | None = None


@dataclass(frozen=True)
class CheckOptions:
    """Whether to measure a plan on held-out images, and which verdicts to accept."""

    is_enabled: bool = True
    require_gain: bool = False

    def __post_init__(self) -> None:
        if self.require_gain and not self.is_enabled:
            raise CheckFailed(
                "A gain is required, and check=False measures none. "
                "Leave out check=False or require_gain=True.",
                {"verdict": "inconclusive"},
            )


@dataclass(frozen=True)
class OutputOptions:
    """Where and how to write a model directory."""

    directory: Path
    overwrite: bool = False
    inputs: tuple[object, ...] = ()  # the run's arguments; no path among them may be replaced
    route: str | None = None
    format: str = "checkpoint"  # or "lora"
    export_onnx: bool = False
    onnx_precisions: tuple[str, ...] = ("fp32",)
    embed_examples: bool = False  # put held-out images and captions in the model's own report

    @property
    def onnx_directory(self) -> Path:
        return Path(f"{self.directory}-onnx")
