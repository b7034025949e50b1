"""Rows from the `datasets` library: a Hub id, or a local directory in one of its layouts."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cast_export.datasets.rows import Row
from cast_export.errors import InputError

_SAVE_TO_DISK_FILES = ("state.json", "dataset_dict.json")
_LAYOUT_PATTERNS = (*_SAVE_TO_DISK_FILES, "*.parquet", "data/*.parquet", "*/metadata.jsonl", "*/metadata.csv")
_FILE_SUFFIX = re.compile(r"\.(jsonl?|ndjson|[ct]sv|txt|parquet|xlsx?|zip)$", re.IGNORECASE)


def is_hub_dataset(data: str | Path) -> bool:
    """Return whether `data` is a Hub id, or a directory in a layout of the `datasets` library."""
    name, _ = _parse_selectors(data)
    if Path(name).is_dir():
        # A repository with several configs declares them in its card, and has a subdirectory for each.
        config_patterns = ("*/*.parquet",) if Path(name, "README.md").is_file() else ()
        return any(next(Path(name).glob(pattern), None) for pattern in (*_LAYOUT_PATTERNS, *config_patterns))
    matches_hub_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not _FILE_SUFFIX.search(name)
    return bool(matches_hub_id) and not Path(name).parent.exists()


def read_rows(data: str | Path) -> Iterator[Row]:
    """Yield rows with class indices decoded to names, and images left encoded.

    Args:
        data: A Hub id or a directory. It may end in `:SPLIT`, `:CONFIG` or `:CONFIG:SPLIT`.
    """
    import datasets

    name, selectors = _parse_selectors(data)
    try:
        if any((Path(name) / marker).is_file() for marker in _SAVE_TO_DISK_FILES):
            config, split = _select_config(name, selectors, [])
            dataset = datasets.load_from_disk(name)
        else:  # streamed, so that rows beyond `samples` are not downloaded
            config, split = _select_config(name, selectors, datasets.get_dataset_config_names(name))
            dataset = datasets.load_dataset(name, config, streaming=True)
        if isinstance(dataset, dict):
            if split not in dataset and (split or len(dataset) > 1):
                prefix = f"{name}:{config}" if config else name
                raise InputError(
                    f"{prefix} has the splits {', '.join(dataset)}. "
                    f"Select one, as in {prefix}:{min(dataset)}."
                )
            dataset = dataset[split or min(dataset)]
        features = dict(dataset.features or {})
        for column, feature in features.items():
            if isinstance(feature, datasets.Image):
                dataset = dataset.cast_column(column, datasets.Image(decode=False))
        for row_number, record in enumerate(dataset, 1):
            yield Row(decode_class_labels(record, features), f"{data}, row {row_number}")
    except (datasets.exceptions.DatasetsError, OSError, ValueError) as error:
        raise InputError(
            f"{name} is neither a data file nor a dataset that can be loaded ({error}). "
            "Check the name and the network connection."
        ) from error


def _parse_selectors(data: str | Path) -> tuple[str, list[str]]:
    """Return the dataset's name, and the config or split names that follow it after colons."""
    match = re.fullmatch(r"(.+?)((?::[\w.-]+){1,2})", str(data))
    return (match[1], match[2].split(":")[1:]) if match and not Path(data).exists() else (str(data), [])


def _select_config(name: str, selectors: list[str], configs: list[str]) -> tuple[str | None, str | None]:
    """Return the (config, split) that `selectors` name, given the `configs` of dataset `name`."""
    import datasets

    if selectors and selectors[0] in configs and (len(selectors) == 2 or len(configs) > 1):
        return selectors[0], selectors[1] if len(selectors) == 2 else None
    has_default = len(configs) < 2 or datasets.get_dataset_default_config_name(name) is not None
    if len(selectors) < 2 and has_default:
        return None, next(iter(selectors), None)
    if not configs:
        raise InputError(f"{name} has no configs. Select only a split, as in {name}:{selectors[-1]}.")
    raise InputError(
        f"{name} has the configs {', '.join(configs)}. Select one, as in {name}:{configs[0]}:SPLIT."
    )


def decode_class_labels(value: Any, feature: Any) -> Any:
    """Return `value` with each `ClassLabel` index replaced by its name, or by None if negative.

    Args:
        value: A record, or a value nested in one.
        feature: The `datasets` feature that describes `value`.
    """
    if isinstance(value, dict) and isinstance(feature, dict):
        return {key: decode_class_labels(item, feature.get(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [decode_class_labels(item, getattr(feature, "feature", None)) for item in value]
    if isinstance(value, int) and hasattr(feature, "int2str"):
        return feature.int2str(value) if value >= 0 else None
    return value
