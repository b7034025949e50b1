"""Read YOLO datasets: one text file per image, with a class index at the start of each line."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from cast_export.datasets.formats.splits import RowsBySplit, detect_split, normalize_split_name
from cast_export.datasets.image_lookup import is_image_name, list_visible_files
from cast_export.datasets.readers import read_text
from cast_export.datasets.rows import DATASET_CLASSES_COLUMN, Row, normalize_id
from cast_export.errors import InputError

logger = logging.getLogger(__name__)

YAML_SUFFIXES = (".yaml", ".yml")
_NAMES_FILES = ("classes.txt", "_darknet.labels")


def read_yolo_config(path: Path, root: Path) -> RowsBySplit:
    """Return the splits that an Ultralytics data.yaml at `path` lists. Image names are relative to `root`."""
    import yaml

    try:
        config = yaml.load(read_text(path), yaml.BaseLoader)  # all scalars stay text: a class may be `no`
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}. Correct it.") from error
    names = config.get("names") if isinstance(config, dict) else None
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    if not names or not isinstance(names, dict):
        raise InputError(f"{path} has no list of `names`. Add the classes, as in names: [cat, dog].")
    rows_by_split = {}
    for key, entries in config.items():
        if not (split := normalize_split_name(key)) or entries in ("", "null", "~", []):
            continue
        # Roboflow lists `val` and `test` even if it exports no such split.
        if split == "train" or any(_resolve_entry(path, config, entry) for entry in _list_entries(entries)):
            rows_by_split[split] = _read_rows(
                _list_images(path, config, key), names, root, f"{path}, `{key}`"
            )
        else:
            logger.warning(f"{path}: `{key}` is {entries}, which does not exist, so that split is skipped.")
    if not rows_by_split:
        raise InputError(f"{path} lists no images. Add their directory, as in train: images/train.")
    return rows_by_split


def read_yolo_directory(directory: Path, files: Sequence[Path]) -> RowsBySplit:
    """Return the splits of the YOLO dataset among the `files` of `directory`, or {} if there is none."""
    configs = [
        file
        for file in files
        if file.suffix.lower() in YAML_SUFFIXES
        and any(line.startswith("names:") for line in _read_lines(file))
    ]
    configs = [file for file in configs if file == directory / "data.yaml"] or configs
    if len(configs) > 1:
        raise InputError(
            f"{directory} contains {configs[0]} and {configs[1]}. Give one of them as data=PATH."
        )
    if configs:
        return read_yolo_config(configs[0], directory)
    names_files = [file for file in files if file.name.lower() in _NAMES_FILES or file.suffix == ".names"]
    images = [file for file in files if is_image_name(file.name)] if names_files else []
    if not any(map(_find_label_file, images)):
        return {}
    names, *other_names = ([line.strip() for line in _read_lines(file)] for file in names_files)
    if any(other != names for other in other_names):
        raise InputError(
            f"{directory} has different class lists in {', '.join(map(str, names_files))}. "
            "Give the directory of one dataset."
        )
    images_by_split = defaultdict(list)
    for image in images:
        images_by_split[detect_split(image.relative_to(directory))].append(image)
    name_by_index = {str(index): name for index, name in enumerate(names)}
    return {
        split: _read_rows(iter(split_images), name_by_index, directory, str(names_files[0]))
        for split, split_images in images_by_split.items()
    }


def _read_lines(path: Path) -> list[str]:
    return read_text(path).rstrip().splitlines()


def _list_entries(entries: Any) -> list[str]:
    return list(map(str, entries if isinstance(entries, list) else [entries]))


def _resolve_entry(config_path: Path, config: Mapping[str, Any], entry: str) -> Path | None:
    """Locate `entry` under the config's `path`, else by its longest trailing part beside the config.

    Configs keep the paths of the machine that wrote them, and Roboflow's start with a spurious `../`.
    """
    entry_path = PurePosixPath(entry.replace("\\", "/"))
    path = str(config.get("path", "")).replace("\\", "/") / entry_path
    parts = [part for part in path.parts if part not in ("/", "..")]
    # The split's own name is never dropped, so a missing val/images cannot resolve to images.
    min_length = next(
        (length for length, part in enumerate(reversed(entry_path.parts), 1) if normalize_split_name(part)), 1
    )
    suffixes = [Path(*parts[-length:]) for length in range(len(parts), min_length - 1, -1)]
    is_roboflow = "roboflow" in config
    candidates = [*suffixes, Path(path)] if is_roboflow else [Path(path), *suffixes]
    return next((file for suffix in candidates if os.path.exists(file := config_path.parent / suffix)), None)  # noqa: PTH110


def _list_images(config_path: Path, config: Mapping[str, Any], key: str) -> Iterator[Path]:
    """Yield the images of split `key`. Each of its entries is a directory, or a file of image paths."""

    def require_entry(entry: str, source: str) -> Path:
        if (path := _resolve_entry(config_path, config, entry)) is None:
            raise InputError(
                f"{source} lists {entry}, which does not exist. Correct that, or `path` in {config_path}."
            )
        return path

    for entry in _list_entries(config[key]):
        path = require_entry(entry, f"{config_path}: `{key}`")
        if path.is_dir():
            yield from (file for file in list_visible_files(path) if is_image_name(file.name))
            continue
        for line in filter(None, map(str.strip, _read_lines(path))):
            yield path.parent / line if (path.parent / line).is_file() else require_entry(line, str(path))


def _find_label_file(image: Path) -> Path | None:
    """Return the .txt file of `image`: in `labels` instead of its last `images` directory, or beside it."""
    parts = image.absolute().with_suffix(".txt").parts
    candidates = [
        Path(*parts[:index], name, *parts[index + 1 :])
        for index in [index for index, part in enumerate(parts) if part.lower() in ("images", "jpegimages")][
            -1:
        ]
        for name in ("labels", "Labels")
    ]
    return next(filter(Path.is_file, [*candidates, Path(*parts)]), None)


def _read_rows(images: Iterator[Path], names: Mapping[str, Any], root: Path, source: str) -> Iterator[Row]:
    """Yield the rows of one split. By YOLO's convention, an image without a label file has no objects."""
    label_files = {image: _find_label_file(image) for image in images}
    if not label_files:
        raise InputError(f"{source} has no images. Correct the path.")
    is_labeled = any(label_files.values())
    if not is_labeled:
        logger.warning(
            f"{source}: no image has a label file, so there are no object lists. "
            "The labels of images/X.jpg belong in labels/X.txt."
        )
    elif unlabeled_count := sum(file is None for file in label_files.values()):
        logger.warning(f"{source}: {unlabeled_count} of the images have no label file, and count as empty.")
    for index, (image, label_file) in enumerate(label_files.items()):
        is_inside = image.is_relative_to(root) and ".." not in image.relative_to(root).parts
        name = (
            image.relative_to(root) if is_inside else Path(os.path.relpath(image.resolve(), root.resolve()))
        )
        fields: dict[str, Any] = {"image": name.as_posix()}
        if is_labeled:
            fields["objects"] = _read_object_names(label_file, names) if label_file else []
            if index == 0:
                fields[DATASET_CLASSES_COLUMN] = [
                    name for name in map(str, names.values()) if not name.isdigit()
                ]
        yield Row(fields, str(label_file or source))


def _read_object_names(label_file: Path, names: Mapping[str, Any]) -> list[str]:
    objects = set()
    for line_number, line in enumerate(_read_lines(label_file), 1):
        if not (values := line.replace(",", " ").split()):
            continue
        try:
            name = str(names.get(normalize_id(float(values[0])), ""))  # NumPy writes 1 as 1.000e+00
        except ValueError:
            name = ""
        if not name or name.isdigit():
            raise InputError(
                f"{label_file}, line {line_number}: class index {values[0][:40]} has no name among the "
                f"{len(names)} classes. Correct the index, or add its object name to the class list."
            )
        objects.add(name)
    return sorted(objects)
