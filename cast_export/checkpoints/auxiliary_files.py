"""Everything in a checkpoint but its weights: config, processor, tokenizer and license."""

import json
import logging
import re
import shutil
from collections.abc import Callable
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import metadata_load

from cast_export.architectures.config import Config, read_json, write_json
from cast_export.architectures.source import ModelSource
from cast_export.errors import InputError

logger = logging.getLogger(__name__)

# Files are taken by name, so that training logs, keys and other unrelated files are not copied.
_CONFIG_FILES = (
    *("generation_config.json", "tokenizer_config.json", "processor_config.json"),
    *("preprocessor_config.json", "video_preprocessor_config.json"),
)
_COPIED_FILES = (
    *("tokenizer.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "spiece.model", "sentencepiece.bpe.model", "*.tiktoken"),
    *("tiktoken.model", "chat_template.json", "chat_template.jinja", "additional_chat_templates/*.jinja"),
    "qformer_tokenizer/*",
)
_PROCESSOR_SECTIONS = {
    "image_processor": "preprocessor_config.json",
    "video_processor": "video_preprocessor_config.json",
}
LICENSE_PATTERNS = ("[Ll][Ii][Cc][Ee][Nn][CcSs][Ee]*", "NOTICE*", "USE_POLICY*")
_PATH_FIELDS = ("_name_or_path", "name_or_path", "tokenizer_file", "special_tokens_map_file")
_VOCABULARIES = ("tokenizer.json", "vocab.json", "added_tokens.json", "tekken.json")  # any string is a token
# A whole string. "/think" has one component, and the excluded characters mark regexes and templates.
_LOCAL_PATH = re.compile(
    r"""(?: file:/ | (?:\\\\\?\\)?[a-z]:(?!//)[\\/] | \\\\(?:\?\\)?[\w.$-]+\\
          | (?:~[\w.-]* | \.\.? | \$\{?HOME\}? | %USERPROFILE%)[\\/] | /+[\w.@-][^\\/\n|*?]*(?<!\s)/(?!.*\\) )
        (?=.*\w) [^\n<>|?"^]*""",
    re.IGNORECASE | re.VERBOSE,
)
_HOME_DIRECTORY = r"(?:/home/|/Users/|[A-Za-z]:[\\/]+Users[\\/]+)[^\\/]+"
# Inside other text, such as a command line, only a path in a home directory is unambiguous.
_EMBEDDED_PATH = re.compile(
    r"""(?<![^\s=,;'"(\[])(?:file://)?(?:/home/|/Users/|/root/|~/|[A-Za-z]:[\\/]+Users[\\/])[^\s,;'")\]]+"""
)


def copy_matching_files(source: Path, directory: Path, patterns: tuple[str, ...]) -> None:
    for path in (path for pattern in patterns for path in source.glob(pattern) if path.is_file()):
        target = directory / path.relative_to(source)
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, target)


def copy_processor_files(base: Path, fine_tune: Path, directory: Path) -> None:
    """Copy the tokenizer, processor and generation files of `fine_tune` into `directory`.

    `base` supplies those that `fine_tune` lacks, except any that would override or contradict its own.
    """
    patterns = (*_CONFIG_FILES, *_COPIED_FILES)
    templates = {pattern for pattern in patterns if "chat_template" in pattern}
    tokenizer_files = {*_COPIED_FILES, "tokenizer_config.json"} - templates - {"qformer_tokenizer/*"}
    superseded: set[str] = set()
    if any(any(fine_tune.glob(pattern)) for pattern in templates):
        superseded |= templates
    if any((fine_tune / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        superseded |= tokenizer_files
    # A section of processor_config.json takes precedence over the file of the same settings.
    own_sections = _read_optional_json(fine_tune / "processor_config.json")
    superseded |= {name for section, name in _PROCESSOR_SECTIONS.items() if section in own_sections}
    copy_matching_files(base, directory, tuple(set(patterns) - superseded))
    copy_matching_files(fine_tune, directory, patterns)
    if not own_sections and (inherited := _read_optional_json(directory / "processor_config.json")):
        stale = [section for section, name in _PROCESSOR_SECTIONS.items() if (fine_tune / name).is_file()]
        write_json(directory / "processor_config.json", _remove_fields(inherited, tuple(stale)))


def write_auxiliary_files(
    source: ModelSource, config: Config, directory: Path, *, needs_own_code: bool
) -> None:
    """Write `config`, and the processor, tokenizer and license files of `source`, into `directory`.

    Unless `needs_own_code`, `auto_map` is removed: that code would not know the new biases.
    """
    copy_matching_files(source.directory, directory, _COPIED_FILES + LICENSE_PATTERNS)
    settings = {
        name: read_json(source.directory / name)
        for name in _CONFIG_FILES
        if (source.directory / name).is_file()
    }
    settings["config.json"] = config
    copied = {
        path.relative_to(source.directory).as_posix(): read_json(path)
        for pattern in _COPIED_FILES
        for path in source.directory.glob(pattern)
        if path.suffix == ".json" and path.name not in _VOCABULARIES
    }
    excluded_fields = (*_PATH_FIELDS, "transformers_weights", *(() if needs_own_code else ("auto_map",)))
    get_tokens = cache(lambda: read_added_token_ids(source.directory))
    for name, content in (settings | copied).items():
        # A tokenizer would open `vocab_file` and its like as written. Without them it finds its own files.
        file_fields = (
            field
            for field, value in content.items()
            if name.endswith("tokenizer_config.json")
            and field.endswith("_file")
            and scrub_local_paths(value) != value
        )
        scrubbed = scrub_local_paths(
            _remove_fields(content, (*excluded_fields, *file_fields)), lambda text: text in get_tokens()
        )
        if name in settings or scrubbed != content:
            write_json(directory / name, scrubbed)
        if needs_own_code:
            copy_matching_files(source.directory, directory, _list_code_files(source.directory, content))


def scrub_local_paths(content: Any, is_token: Callable[[str], bool] = lambda _: False) -> Any:
    """Return the JSON value `content` with every local path, in keys too, reduced to its last component.

    A string that `is_token` accepts is kept, and so is a Jinja template.
    """
    if isinstance(content, list | tuple):
        return [scrub_local_paths(item, is_token) for item in content]
    if isinstance(content, dict):
        scrubbed: Config = {}
        for key, value in content.items():
            if (name := scrub_local_paths(key, is_token)) != key:
                candidates = (f"{name}-{number}" if number > 1 else name for number in count(1))
                key = next(item for item in candidates if item not in content and item not in scrubbed)
            scrubbed[key] = scrub_local_paths(value, is_token)
        return scrubbed
    if not isinstance(content, str) or "{{" in content or "{%" in content:
        return content
    if _LOCAL_PATH.fullmatch(content):
        text = _get_last_component(content)
    else:
        text = _EMBEDDED_PATH.sub(lambda match: _get_last_component(match[0]), content)
    return content if text == content or is_token(content) else text


def _get_last_component(path: str) -> str:
    """The last component of a home directory is a user name, so "local" replaces it."""
    path = path.rstrip("\\/")
    return "local" if re.search(f"{_HOME_DIRECTORY}$", path) else re.split(r"[\\/]", path)[-1]


def read_added_token_ids(directory: Path) -> dict[str, int]:
    """Return the id of each added token in the tokenizer files of `directory`."""
    tokenizer, settings, added_tokens = (
        _read_optional_json(directory / name)
        for name in ("tokenizer.json", "tokenizer_config.json", "added_tokens.json")
    )
    return (
        added_tokens
        | {entry["content"]: int(index) for index, entry in settings.get("added_tokens_decoder", {}).items()}
        | {entry["content"]: entry["id"] for entry in tokenizer.get("added_tokens", ())}
    )


def _read_optional_json(path: Path) -> Config:
    return read_json(path) if path.is_file() else {}


def _remove_fields(content: Any, fields: tuple[str, ...]) -> Any:
    if isinstance(content, list):
        return [_remove_fields(item, fields) for item in content]
    if not isinstance(content, dict):
        return content
    return {field: _remove_fields(value, fields) for field, value in content.items() if field not in fields}


def _list_code_files(directory: Path, settings: Config) -> tuple[str, ...]:
    """The modules that `auto_map` names, and those that they import. None of them is run."""
    from cast_export.architectures.transformers_compat import get_relative_import_files

    files: set[Path] = set()
    for entry in settings.get("auto_map", {}).values():
        for reference in filter(None, entry if isinstance(entry, list) else [entry]):
            module = directory / Path(f"{reference.rpartition('.')[0]}.py").name
            if module.is_file():
                files |= {module, *map(Path, get_relative_import_files(module))}
    return tuple(file.name for file in files)


def read_license(source: ModelSource) -> dict[str, Any]:
    """The license fields of the source's model card."""
    card_path = source.directory / "README.md"
    try:
        metadata = (metadata_load(card_path) if card_path.is_file() else None) or {}
    except ValueError, yaml.YAMLError:
        logger.warning(
            f"The header of {source.name}'s README.md is not valid, so the new card names no license."
        )
        return {}
    fields = ("license", "license_name", "license_link")
    return {field: scrub_local_paths(metadata[field]) for field in fields if field in metadata}


def save_processor_args(directory: Path, arguments: dict[str, Any], trust_remote_code: bool) -> None:
    """Write what the arguments change into the files as they are, which older releases can read."""
    if not arguments:
        return
    from transformers import AutoProcessor

    from cast_export.checkpoints.chat_template import save_template_args

    try:
        default_processor, changed_processor = (
            AutoProcessor.from_pretrained(directory, trust_remote_code=trust_remote_code, **overrides)
            for overrides in ({}, arguments)
        )
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"The plan's processor settings ({', '.join(arguments)}) cannot be saved: {error}. "
            "Check that the model's directory has its processor files."
        ) from error
    save_template_args(directory, default_processor, scrub_local_paths(arguments))
    before, after = (
        scrub_local_paths(json.loads(item.to_json_string()))
        for item in (default_processor, changed_processor)
    )
    arguments = scrub_local_paths(arguments)
    processor_file = directory / "processor_config.json"
    saved = _read_optional_json(processor_file)
    processor_fields = {field: after[field] for field in arguments if after.get(field) != before.get(field)}

    def update_image_settings(stored: Config) -> Config:
        old, new = before["image_processor"], after["image_processor"]
        overrides = {field: value for field, value in arguments.items() if field in stored or field in new}
        return stored | overrides | {field: value for field, value in new.items() if old.get(field) != value}

    if "image_processor" in saved:
        processor_fields["image_processor"] = update_image_settings(saved["image_processor"])
    if processor_fields:
        write_json(processor_file, saved | processor_fields)
    if (image_file := directory / "preprocessor_config.json").is_file():
        write_json(image_file, update_image_settings(read_json(image_file)))
    if tokenizer_fields := {
        field: value for field, value in arguments.items() if hasattr(default_processor.tokenizer, field)
    }:
        write_json(
            directory / "tokenizer_config.json",
            read_json(directory / "tokenizer_config.json") | tokenizer_fields,
        )
