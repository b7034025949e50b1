"""Detect the annotations in a directory of images."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PureWindowsPath

from cast_export.datasets.formats.splits import RowsBySplit, detect_split
from cast_export.datasets.formats.voc import read_voc_directory
from cast_export.datasets.formats.yolo import read_yolo_directory
from cast_export.datasets.image_lookup import get_image_reference, is_image_name, list_visible_files
from cast_export.datasets.rows import Row
from cast_export.errors import InputError

logger = logging.getLogger(__name__)

ONE_HOT_FILE = "_classes.csv"
METADATA_FILES = ("metadata.jsonl", "metadata.csv", "metadata.parquet", "metadata.tsv", "metadata.xlsx")
# Files that describe the images in their own directory, in order of preference.
_ANNOTATION_FILES = (
    *METADATA_FILES,
    "_annotations.coco.json",
    "_annotations.createml.json",
    "_annotations.csv",
    ONE_HOT_FILE,
)
_MASK_DIRECTORY = re.compile(r"segmentation(class|object)\w*|masks?|trimaps", re.IGNORECASE)
_DOCUMENTATION_FILE = re.compile("readme|licen[cs]e", re.IGNORECASE)


def read_directory(directory: Path, read_file: Callable[[Path], Iterator[Row]]) -> RowsBySplit:
    """Return the splits of `directory`, with image names relative to it.

    Args:
        directory: Contains images, with or without annotations.
        read_file: Returns the normalized rows of a data file.
    """
    files = _exclude_masks(list_visible_files(directory), directory)
    if annotation_files := _find_annotation_files(directory, files):
        files_by_split = defaultdict(list)
        for file in annotation_files:
            files_by_split[detect_split(file.relative_to(directory))].append(file)
        return {split: _read_files(paths, directory, read_file) for split, paths in files_by_split.items()}
    return (
        read_yolo_directory(directory, files)
        or read_voc_directory(directory, files)
        or {"": _read_unlabeled_rows(directory, files)}
    )


def _exclude_masks(files: Sequence[Path], directory: Path) -> list[Path]:
    """Remove segmentation masks: images in a mask directory beside the photographs, and `X_mask.png`."""
    stems = {(file.parent, file.stem) for file in files if is_image_name(file.name)}
    directories = {
        directory / path for parent, _ in stems for path in (parent / "_").relative_to(directory).parents
    }
    dataset_roots = {path.parent for path in directories if path.name.lower() in ("images", "jpegimages")}
    mask_directories = {
        path for path in directories if _MASK_DIRECTORY.fullmatch(path.name) and path.parent in dataset_roots
    }
    masks = {
        file
        for file in files
        if (file.name.endswith("_mask.png") and (file.parent, file.stem.removesuffix("_mask")) in stems)
        or (mask_directories and is_image_name(file.name) and not mask_directories.isdisjoint(file.parents))
    }
    if masks:
        logger.info(f"{directory}: {len(masks)} segmentation masks are skipped, such as {min(masks)}.")
    return [file for file in files if file not in masks]


def _find_annotation_files(directory: Path, files: Sequence[Path]) -> list[Path]:
    """Return at most one file for each subdirectory, and none below a directory that has one."""
    candidates = [
        file
        for file in files
        if file.name.lower() in _ANNOTATION_FILES
        or (file.name == "result.json" and (file.parent / "images").is_dir() and _has_coco_keys(file))
    ]
    ranks = {name: rank for rank, name in enumerate(_ANNOTATION_FILES)}
    file_by_directory: dict[Path, Path] = {}
    for file in sorted(
        candidates, key=lambda file: (len(file.parts), ranks.get(file.name.lower(), len(ranks)))
    ):
        if file_by_directory.keys().isdisjoint(file.parents):
            file_by_directory[file.parent] = file
    if file_by_directory and directory not in file_by_directory:
        images = [file for file in files if is_image_name(file.name)]
        if skipped := [image for image in images if file_by_directory.keys().isdisjoint(image.parents)]:
            logger.warning(
                f"{directory}: {len(skipped)} images are in directories without a metadata file and are "
                f"skipped, such as {skipped[0]}."
            )
    return sorted(file_by_directory.values())


def _has_coco_keys(path: Path) -> bool:
    """Tell Label Studio's COCO export from other files named result.json."""
    with path.open("rb") as file:
        return b'"file_name"' in file.read(4096)


def _read_files(
    files: Sequence[Path], root: Path, read_file: Callable[[Path], Iterator[Row]]
) -> Iterator[Row]:
    """Yield the rows of `files`, with each image name made relative to `root`."""
    for file in files:
        prefix = file.parent.relative_to(root)
        for row in read_file(file):
            if prefix.parts and isinstance(reference := get_image_reference(row), str):
                path = PureWindowsPath(reference)
                if path.anchor or "://" in reference:
                    if (file.parent / path.name).is_file():
                        row = row.replace(image=(prefix / path.name).as_posix())
                elif (file.parent / path.as_posix()).exists() or not path.is_relative_to(prefix):
                    row = row.replace(image=(prefix / path.as_posix()).as_posix())
            yield row


def _read_unlabeled_rows(directory: Path, files: Sequence[Path]) -> Iterator[Row]:
    images = [file for file in files if is_image_name(file.name)]
    if not images:
        raise InputError(
            f"{directory} contains no images. Give a directory of JPEG, PNG or WebP files, or a data file."
        )
    if other_files := [file for file in files if not is_image_name(file.name)]:
        other_files.sort(key=lambda file: (bool(_DOCUMENTATION_FILE.match(file.name)), len(file.parts)))
        examples = ", ".join(file.relative_to(directory).as_posix() for file in other_files[:3])
        logger.warning(
            f"{directory}: {len(other_files)} of its files are not images and are skipped, such as "
            f"{examples}. No labels are read; to use some, give their data file or data.yaml as data=PATH."
        )
    return (Row({"image": str(image.relative_to(directory))}, str(directory)) for image in images)
