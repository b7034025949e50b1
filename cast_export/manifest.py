"""`cast/manifest.json`: the files of an output directory that cast-export wrote, with their digests."""

import csv
import hashlib
import json
import re
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import xxhash

from cast_export.errors import InputError
from cast_export.record import Record

FORMAT_VERSION = 1
MANIFEST_FILE = "cast/manifest.json"
SINGLE_SHARD, SHARD_INDEX = "model.safetensors", "model.safetensors.index.json"


@dataclass(frozen=True)
class Manifest:
    kind: str  # as in `Record`
    files: dict[str, str]  # relative POSIX path -> xxh3_128 of the content
    format_version: int = FORMAT_VERSION

    @classmethod
    def build(cls, directory: Path, kind: str) -> Self:
        return cls(kind, compute_digests(directory, list_files(directory)))

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read the manifest at `path`, without the entries that lead outside its output directory."""
        try:
            fields = json.loads(path.read_bytes())
            if fields["format_version"] > FORMAT_VERSION:
                raise InputError(f"{path} was written by a newer cast-export. Upgrade to replace its output.")
            files = {name: digest for name, digest in fields["files"].items() if _is_contained(name)}
            return cls(fields["kind"], files)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{path} is damaged ({error}), so the files to replace are unknown. Pass another out=PATH."
            ) from error

    def save(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(asdict(self), indent=2) + "\n", encoding="utf-8")


def list_files(directory: Path) -> list[str]:
    """Return the relative POSIX path of every file under `directory`."""
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())


def compute_digests(directory: Path, names: Collection[str]) -> dict[str, str]:
    """Hash the files `names` of `directory` in parallel. Both the reads and xxhash release the GIL."""
    with ThreadPoolExecutor() as pool:
        return dict(zip(names, pool.map(_compute_digest, [directory / name for name in names]), strict=True))


def is_regular_file(directory: Path, name: str) -> bool:
    """Return whether `name` is a file in the resolved `directory`, reached through no symlink."""
    path = directory / name
    return path.is_file() and path.resolve() == path


def _compute_digest(path: Path) -> str:
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _is_contained(name: str) -> bool:
    path = Path(name)
    return bool(path.parts) and not path.anchor and ".." not in path.parts


# Version 0.1.0 wrote no manifest. These names are its layout, and must not follow later changes.
_LEGACY_MODEL_FILES = (
    *("README.md", "cast/plan.safetensors", "cast/report.html", "config.json", "generation_config.json"),
    *("tokenizer_config.json", "processor_config.json", "preprocessor_config.json", "tokenizer.json"),
    *("video_preprocessor_config.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json"),
    *("tekken.json", "vocab.json", "vocab.txt", "merges.txt", "spiece.model", "sentencepiece.bpe.model"),
    *("tiktoken.model", "chat_template.json", "chat_template.jinja"),
)
_LEGACY_COPIED_PATTERNS = (
    *("[Ll][Ii][Cc][Ee][Nn][CcSs][Ee]*", "NOTICE*", "USE_POLICY*", "*.py", "*.tiktoken"),
    *("additional_chat_templates/*.jinja", "qformer_tokenizer/*"),
)
_LEGACY_GRAPHS = ("vision_encoder", "embed_tokens", "decoder_model_merged")
_LEGACY_FIGURES = ("change-rate", "probe-accuracy", "overlap", "attention", "layer-ranges", "grid")
_LEGACY_SHEET = "marking/sheet.csv"
_LEGACY_SHEET_HEADER = ["code", "image", "question", "answer", "hallucinated (yes or no)"]


def list_legacy_weights(directory: Path, record: Record) -> set[str]:
    """Return the shards or graphs of an output that has no manifest."""
    names: Iterable[str] = ()
    if record.kind == "onnx":
        graphs = (f"onnx/{graph}.{suffix}" for graph in _LEGACY_GRAPHS for suffix in ("onnx", "onnx_data"))
        names = ("cast/projections.safetensors", *graphs)
    elif record.kind == "checkpoint" and (directory / SHARD_INDEX).is_file():
        names = re.findall(
            r'"(model-\d{5}-of-\d{5}\.safetensors)"', (directory / SHARD_INDEX).read_text("latin-1")
        )
    elif record.kind == "checkpoint":
        names = (SINGLE_SHARD,)
    return {name for name in set(names) if is_regular_file(directory, name)}


def list_legacy_small_files(directory: Path, record: Record, new_names: Collection[str]) -> set[str]:
    """Return the other files that cast-export wrote in an output that has no manifest.

    A file that was copied by pattern, such as a license, may be the user's instead. It is included only
    if it is among `new_names`, the files of the output that replaces this one.
    """
    names = ["cast/record.json"]
    if record.kind == "answers":
        names += ["results.json", "results.md", "labels.jsonl", *record.details.get("files", ())]
        if record.details.get("benchmark") == "MHumanEval":
            images = (path.name for path in directory.glob("marking/images/*.jpg"))
            names += [f"marking/images/{name}" for name in images if re.fullmatch(r"\d{3,}\.jpg", name)]
            names.append(_LEGACY_SHEET)
    elif record.kind == "analysis":
        names += ["analysis.json", *(f"{figure}.png" for figure in _LEGACY_FIGURES)]
    else:
        names += [*_LEGACY_MODEL_FILES, *([SHARD_INDEX] if record.kind == "checkpoint" else [])]
        names += [name for name in new_names if any(map(Path(name).full_match, _LEGACY_COPIED_PATTERNS))]
    return {name for name in names if _is_contained(name) and is_regular_file(directory, name)}


def list_legacy_edits(directory: Path, names: Collection[str]) -> list[str]:
    """Return the marking sheet if it is among `names` and has a mark, or was saved in another format."""
    if _LEGACY_SHEET not in names:
        return []
    try:
        with (directory / _LEGACY_SHEET).open(encoding="utf-8-sig", newline="") as file:
            header, *rows = csv.reader(file)
    except ValueError, csv.Error:
        return [_LEGACY_SHEET]
    has_marks = any(cell.strip() for row in rows for cell in row[len(_LEGACY_SHEET_HEADER) - 1 :])
    return [_LEGACY_SHEET] if has_marks or header != _LEGACY_SHEET_HEADER else []
