"""Find a model's files, on disk or on the Hub."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cast_export.architectures.hub import AUXILIARY_PATTERNS, download_snapshot
from cast_export.architectures.peft_config import (
    FULL_WEIGHT_FILES,
    PEFT_CONFIG_FILE,
    PEFT_WEIGHT_FILES,
    read_base_reference,
)
from cast_export.errors import InputError
from cast_export.options import SourceOptions
from cast_export.utils.cache import Cache, get_cache_directory, translate_cache_errors


@dataclass(frozen=True)
class ModelSource:
    """A model's directory, and the options for reading it."""

    name: str  # the Hub id, or a local directory's own name
    directory: Path
    revision: str | None = None  # the Hub commit; None for a local directory
    adapter: Path | None = None
    trust_remote_code: bool = False
    peft_directory: Path | None = None  # a PEFT adapter to merge; `directory` is then its base model's
    peft_base: ModelSource | None = None
    original: ModelSource | None = None  # the source that this one is a temporary conversion of

    @property
    def input_directories(self) -> tuple[Path, ...]:
        """The directories that this model is read from, which no output may replace."""
        return (self.directory, *filter(None, [self.peft_directory]))

    def download_weights(self) -> ModelSource:
        """Download the weights. Until then, a Hub model's directory holds only its auxiliary files."""
        if self.peft_directory is not None:
            assert self.peft_base is not None
            self.peft_base.download_weights()
            if self.revision is not None:
                download_snapshot(self.name, self.revision, [*PEFT_WEIGHT_FILES, *FULL_WEIGHT_FILES])
        elif self.revision is not None:
            download_snapshot(self.name, self.revision, ["*.safetensors"])
            if not any(self.directory.glob("*.safetensors")):
                download_snapshot(self.name, self.revision, ["pytorch_model*.bin"])
        return self

    def describe(self) -> dict[str, Any]:
        """Return the name and Hub commit, as a `BaseModelInfo` dictionary. It holds no local path."""
        source = self.original or self
        return {"name": source.name} | ({"revision": source.revision} if source.revision else {})


def register_base_model(source: ModelSource) -> dict[str, Any]:
    """Return a description that `find_base_model` resolves. A local path is written to the user's cache."""
    source = source.original or source
    if source.revision is not None:
        return source.describe()
    directory = source.peft_directory or source.directory
    keys = Cache("local-keys", None)  # random, because a hash of a path can be guessed
    key = keys.get(directory) or keys.put(directory, secrets.token_hex(8))
    with translate_cache_errors():
        (get_cache_directory("local-models") / key).write_bytes(bytes(directory))
    return source.describe() | {"local_key": key}


def resolve_model_source(model: str | Path, options: SourceOptions | None = None) -> ModelSource:
    """Locate a Hub id or a directory, without fetching its weights."""
    options = options or SourceOptions()
    source = replace(
        _locate_source(model, options.revision),
        adapter=Path(options.adapter) if options.adapter else None,
        trust_remote_code=options.trust_remote_code,
    )
    directory = source.directory
    if (directory / PEFT_CONFIG_FILE).is_file():
        base = _resolve_peft_base(source)
        return replace(source, directory=base.directory, peft_directory=directory, peft_base=base)
    _require_config(source, model)
    return source


def resolve_output_directory(model: str | Path, revision: str | None = None) -> Path:
    """Return the directory `model`, or a download of the whole Hub repository `model` at `revision`."""
    _require_no_revision(model, revision)
    return Path(model) if Path(model).is_dir() else download_snapshot(str(model), revision, ["*"], [])


def _require_no_revision(model: str | Path, revision: str | None) -> None:
    if revision is not None and Path(model).is_dir():
        raise InputError(f"revision={revision} is for Hub models, and {model} is a directory. Leave it out.")


def _locate_source(model: str | Path, revision: str | None) -> ModelSource:
    _require_no_revision(model, revision)
    if Path(model).is_dir():
        directory = Path(model).resolve()
        return ModelSource(directory.name, directory)
    directory = download_snapshot(str(model), revision, AUXILIARY_PATTERNS)
    return ModelSource(str(model), directory, revision=directory.name)


def _require_config(source: ModelSource, model: str | Path) -> None:
    if not (source.directory / "config.json").is_file():
        raise InputError(f"{model} has no config.json. Give a transformers model's directory or Hub id.")


def _resolve_peft_base(peft_source: ModelSource) -> ModelSource:
    """Return the base model of the adapter in `peft_source.directory`."""
    model, revision = read_base_reference(peft_source.name, peft_source.directory)
    try:
        base = _locate_source(model, revision)
        if (base.directory / PEFT_CONFIG_FILE).is_file():
            raise InputError(f"{model} is an adapter too. Merge that one first, and name the result.")
        _require_config(base, model)
    except InputError as error:
        raise InputError(
            f"Cannot use the base of the adapter {peft_source.name}: {error} The name is "
            f"`base_model_name_or_path` in {peft_source.directory / PEFT_CONFIG_FILE}."
        ) from error
    return base


def find_base_model(description: Mapping[str, Any]) -> ModelSource:
    """Return the source of `description`, a result of `register_base_model`."""
    if "revision" in description:
        return resolve_model_source(description["name"], SourceOptions(description["revision"]))
    path_file = get_cache_directory("local-models") / Path(description["local_key"]).name
    if not path_file.is_file() or not Path(directory := path_file.read_text(encoding="utf-8")).is_dir():
        raise InputError(
            f"Cannot find the base model {description['name']}. Give its directory as base=DIRECTORY."
        )
    return resolve_model_source(directory)
