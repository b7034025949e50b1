"""`cast/record.json`: the content and provenance of an output directory."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cast_export.errors import InputError

if TYPE_CHECKING:
    from cast_export.schemas import RecordKind

FORMAT_VERSION = 1
RECORD_FILE = Path("cast/record.json")
PLAN_FILE = Path("cast/plan.safetensors")


def _get_package_versions() -> dict[str, str]:
    from importlib.metadata import version  # slow to import, and reading a record does not need it

    return {name: version(name) for name in ("cast-export", "transformers")}


def is_onnx_directory(directory: Path) -> bool:
    return Record.exists(directory) and Record.load(directory).kind == "onnx"


def require_onnx_for_precision(precision: str | None, directories: Iterable[Path]) -> None:
    """Raise `InputError` if `precision` is given and none of the model `directories` is an ONNX export."""
    if precision is not None and not any(map(is_onnx_directory, directories)):
        raise InputError(f"precision={precision} is for an ONNX export. For a checkpoint, use dtype=NAME.")


@dataclass
class Record:
    """Output directories get uploaded, so no field may hold a local path."""

    kind: RecordKind
    base: dict[str, Any] = field(default_factory=dict)  # a `BaseModelInfo`
    details: dict[str, Any] = field(default_factory=dict)  # its schema is `DETAILS_SCHEMAS[kind]`
    verification: dict[str, Any] | None = None  # a `VerificationSummary`
    versions: dict[str, str] = field(default_factory=_get_package_versions)
    format_version: int = FORMAT_VERSION

    @property
    def is_steered(self) -> bool:
        """False for the ONNX export of a base model."""
        return bool(self.details.get("steered", True))

    @staticmethod
    def exists(directory: Path) -> bool:
        return (directory / RECORD_FILE).is_file()

    @classmethod
    def load(cls, directory: Path) -> Record:
        """Read and validate the record of `directory`. Its dictionaries stay exactly as stored."""
        # The ONNX runtime imports this module for its paths, and must work without pydantic.
        from cast_export.schemas import DETAILS_SCHEMAS, RecordSchema

        path = directory / RECORD_FILE
        if not path.is_file():
            raise InputError(
                f"{directory} was not written by cast-export: it has no {RECORD_FILE}. "
                "Give the output directory of `bake`, `fold` or `onnx`."
            )
        try:
            fields = json.loads(path.read_bytes())
            if fields["format_version"] > FORMAT_VERSION:
                raise InputError(f"{directory} was written by a newer cast-export. Upgrade to open it.")
            record = cls(**fields)
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged ({error}). Write the directory again.") from error
        RecordSchema.from_dict(fields, str(path))
        if record.details and record.kind in DETAILS_SCHEMAS:
            DETAILS_SCHEMAS[record.kind].from_dict(record.details, f"The details object of {path}")
        return record

    def save(self, directory: Path) -> None:
        path = directory / RECORD_FILE
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(asdict(self), indent=2) + "\n", encoding="utf-8")
