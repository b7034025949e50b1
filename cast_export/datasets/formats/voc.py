"""Read Pascal VOC datasets: one XML file per image."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from xml.etree import ElementTree

from cast_export.datasets.formats.splits import RowsBySplit, detect_split, normalize_split_name
from cast_export.datasets.image_lookup import is_image_name, normalize_image_id
from cast_export.datasets.readers import read_text
from cast_export.datasets.rows import Row
from cast_export.errors import InputError

logger = logging.getLogger(__name__)

_ROOT_TAG = re.compile(rb"<annotation[\s>]")


def read_voc_directory(directory: Path, files: Sequence[Path]) -> RowsBySplit:
    """Return the splits of the VOC dataset among the `files` of `directory`, or {} if there is none."""
    annotation_files = [file for file in files if file.suffix.lower() == ".xml" and _is_annotation(file)]
    if not annotation_files:
        return {}
    images_by_id = defaultdict(list)
    for file in files:
        if is_image_name(file.name):
            images_by_id[normalize_image_id(file.name)].append(file)
    if (surplus_count := sum(map(len, images_by_id.values())) - len(annotation_files)) > 0:
        logger.warning(f"{directory}: {surplus_count} of the images have no XML file and are skipped.")
    split_by_stem = _read_image_sets(files)
    files_by_split = defaultdict(list)
    for file in annotation_files:
        split = detect_split(file.relative_to(directory)) or split_by_stem.get(
            (file.parent.parent, file.stem), ""
        )
        files_by_split[split].append(file)
    return {
        split: _read_rows(split_files, images_by_id, directory)
        for split, split_files in files_by_split.items()
    }


def _is_annotation(path: Path) -> bool:
    """Return whether `path` has VOC's root tag. An empty file counts, so that it raises when it is read."""
    with path.open("rb") as file:
        head = file.read(4096).replace(b"\0", b"")  # UTF-16
    return not head or _ROOT_TAG.search(head) is not None


def _read_image_sets(files: Sequence[Path]) -> dict[tuple[Path, str], str]:
    """Return the split of each (dataset directory, file stem) that ImageSets/Main lists."""
    set_files = [file for file in files if file.match("ImageSets/Main/*.txt", case_sensitive=False)]
    return {
        (file.parents[2], stem.strip()): split
        for file in sorted(set_files, key=lambda file: file.stem != "trainval")  # train and val override it
        if (split := normalize_split_name(file.stem))
        for stem in read_text(file).splitlines()
    }


def _read_rows(
    files: Sequence[Path], images_by_id: Mapping[str, list[Path]], directory: Path
) -> Iterator[Row]:
    """Yield a row for each XML file. As in VOC's evaluation, a `difficult` object is not scored."""
    for file in files:
        try:
            annotation = ElementTree.fromstring(read_text(file).strip())
        except ElementTree.ParseError as error:
            raise InputError(f"{file} is not valid XML ({error}). Correct or remove it.") from error
        labels: dict[str, list[str]] = {"objects": [], "unsure": []}
        for element in annotation.findall("object"):  # nested `part` elements are hands, heads and feet
            if not (name := element.findtext("name", "").strip()):
                raise InputError(f"{file}: an <object> has no <name>. Add it.")
            is_difficult = element.findtext("difficult", "").strip().lower() in ("1", "true")
            labels["unsure" if is_difficult else "objects"].append(name)
        image_name = PureWindowsPath(annotation.findtext("filename", "").strip()).name or file.stem
        # <filename> is stale after a rename, so the XML file's own name has priority.
        candidates = [
            image
            for name in (f"{file.stem}.jpg", image_name)
            for image in images_by_id.get(normalize_image_id(name), ())
        ]
        if candidates:
            image_name = (
                max(candidates, key=lambda image: _rank_image(image, file)).relative_to(directory).as_posix()
            )
        elif (directory / "../JPEGImages").is_dir():  # `directory` is Annotations itself
            image_name = f"../JPEGImages/{file.stem}"
        yield Row({"image": image_name, **labels}, str(file))


def _rank_image(image: Path, annotation_file: Path) -> tuple[bool, int, int]:
    """Rank same-named images by the proximity of their directory to `annotation_file`."""
    return (
        image.stem == annotation_file.stem,
        len(os.path.commonpath([image, annotation_file])),
        len(set(image.parent.parts) & set(annotation_file.parent.parts)),
    )
