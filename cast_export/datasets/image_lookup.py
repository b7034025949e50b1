"""Resolve a row's image reference to an `ImageSource`."""

import base64
import logging
import os
import re
import unicodedata
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING
from urllib.parse import parse_qs, unquote

from cast_export.datasets.cells import parse_serialized
from cast_export.datasets.images import EncodedImage, ImageBytes, ImageFile
from cast_export.datasets.rows import IMAGE_COLUMNS, Row, normalize_id
from cast_export.dialogue import ImageSource
from cast_export.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

logger = logging.getLogger(__name__)

# JPEG XL is listed so that it raises an error that names the file, and is not skipped.
_IMAGE_SUFFIX = re.compile(
    r"\.(jpe?g|jfif|png|webp|bmp|gif|tiff?|avif|p[bgp]m|jp2|hei[cf]|hif|jxl)$", re.IGNORECASE
)
_COCO_PREFIX = re.compile(r"^coco_(train|val|test)\d{4}_")
_BASE64 = re.compile(r"(?:data:image/[\w.+-]+;base64,|(?=/9j/|iVBOR|UklGR|R0lGO))([\w+/=\s]{60,})")
_SYSTEM_FILE_NAMES = ("__macosx", "thumbs.db", "desktop.ini", "@eadir", "lost+found")
_FOREIGN_PATH = re.compile(r"/|\.\./|~/|[A-Za-z][\w+]*:/")  # absolute, outside the root, or a URL
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")  # Label Studio adds it to the name of an uploaded file


@dataclass(frozen=True)
class ImageName:
    """A placeholder `ImageSource` without pixel data, for scoring saved answers."""

    name: str
    key: str

    def open(self) -> Image:
        raise RuntimeError(f"{self.name} was read for scoring only.")


@cache
def normalize_image_id(name: str) -> str:
    """Return one id for `COCO_val2014_000000000042.jpg`, `images/000000000042.jpg` and `42`."""
    stem = _IMAGE_SUFFIX.sub(
        "", _normalize_file_name(normalize_id(name).replace("\\", "/").rpartition("/")[2])
    )
    return stem.lstrip("0") or "0" if stem.isdigit() else stem


def get_image_reference(row: Row) -> str | bytes:
    """Return the name of the image in `row`, or its encoded bytes if it is embedded."""
    reference = parse_serialized(row.get(*IMAGE_COLUMNS))
    if isinstance(reference, list):
        if len(reference) != 1:
            raise row.make_error(f"there are {len(reference)} images. Give one image per row.")
        reference = reference[0]
    if isinstance(reference, dict):  # the image encoding of Parquet files and Hub datasets
        reference = reference.get("bytes") or reference.get("path") or reference.get("url")
    if reference is None:
        raise row.make_missing_error("image")
    if isinstance(reference, bytes):
        return reference
    name = normalize_id(reference)
    try:
        return base64.b64decode(encoded[1]) if (encoded := _BASE64.fullmatch(name)) else name
    except ValueError as error:
        raise row.make_error(f"the image's base64 is invalid ({error}). Encode it again.") from error


def is_image_name(name: str) -> bool:
    """Return whether `name` ends in the suffix of an image format."""
    return _IMAGE_SUFFIX.search(name) is not None


def list_visible_files(directory: Path) -> list[Path]:
    """Return the sorted files under `directory`, excluding hidden and operating-system files.

    Symbolic links are followed. Each directory is listed once, by its path without links if it has one.
    """
    paths = []
    visited = set(directory.resolve().parents)  # a link to an ancestor is a cycle
    pending = deque([directory])
    while pending:
        parent = pending.popleft()
        if (real_path := parent.resolve()) in visited:
            continue
        if parent.is_symlink() and real_path in parent.parent.resolve().parents:
            continue
        visited.add(real_path)
        try:
            entries = sorted(os.scandir(parent), key=lambda entry: entry.name)
        except OSError as error:
            logger.warning(f"Cannot list {parent}, so it is skipped: {error.strerror}.")
            continue
        for entry in entries:
            if _is_system_file(entry.name):
                continue
            if not os.path.isdir(entry):  # noqa: PTH112 - `entry.is_dir` raises for a link to itself
                paths.append(Path(entry))
            elif entry.is_symlink():
                pending.append(Path(entry))
            else:
                pending.appendleft(Path(entry))
    return sorted(paths)


class ImageFinder:
    """Resolves image references, and returns one `ImageSource` for each distinct reference.

    Args:
        directories: Searched in order, each with its `images` subdirectory. If empty, names resolve to
            `ImageName` placeholders and no file is opened.
    """

    def __init__(self, directories: Sequence[Path]) -> None:
        self._directories = directories
        self._image_by_reference: dict[str, ImageSource] = {}
        self._files_by_directory: dict[Path, dict[str, list[Path]]] = {}
        self._path_by_relocated_file: dict[Path, PurePosixPath] = {}
        self._unchecked_images: list[tuple[EncodedImage, Row]] = []

    def find_image(self, reference: str | bytes, row: Row) -> ImageSource:
        """Return the image for `reference`, without decoding it.

        Args:
            reference: A result of `get_image_reference`.
            row: The row that error messages cite.
        """
        if isinstance(reference, bytes):
            image = ImageBytes(reference)
            if image.key not in self._image_by_reference:
                self._register_image(image.key, image, row)
            return self._image_by_reference[image.key]
        if reference not in self._image_by_reference:
            self._register_image(reference, self._locate_image(reference, row), row)
        return self._image_by_reference[reference]

    def check_decodable(self) -> None:
        """Decode every unchecked image, so that a corrupt one raises `InputError` before a model loads."""
        if not (self._directories and self._unchecked_images):
            return
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor() as pool:
            error_messages = [
                message for message in pool.map(_get_decode_error, self._unchecked_images) if message
            ]
        self._unchecked_images = []
        if error_messages:
            overflow_notes = (
                [f"{len(error_messages) - 10} more images cannot be read."]
                if len(error_messages) > 10
                else []
            )
            raise InputError("\n".join(error_messages[:10] + overflow_notes))

    def _register_image(self, reference: str, image: ImageSource, row: Row) -> None:
        self._image_by_reference[reference] = image
        if isinstance(image, EncodedImage):
            self._unchecked_images.append((image, row))

    def _locate_image(self, name: str, row: Row) -> ImageSource:
        is_url = "://" in name  # never fetched
        if not self._directories:
            path = PurePosixPath(name.rpartition("/")[2] if is_url else name.replace("\\", "/"))
            return ImageName(path.name, f"{path.parent}/{_normalize_file_name(path.name)}")
        path = PurePosixPath(name.replace("\\", "/"))
        for root in self._directories:
            if not is_url and (file := self._find_file(root, path, row)):
                return ImageFile(file)
        for root in self._directories:
            for original_path, suffix in _list_path_suffixes(name, root):
                if file := self._find_file(root, suffix, row):
                    other_path = self._path_by_relocated_file.setdefault(file, original_path)
                    if other_path != original_path:
                        raise row.make_error(
                            f"{original_path} and {other_path} both match {file}. "
                            "Give each image's path relative to the image directory."
                        )
                    return ImageFile(file)
        remedy = "Download the images, and give" if is_url else "Correct the name, or give"
        raise row.make_error(
            f"the image {name[:200]} is not in {self._directories[0]}. "
            f"{remedy} the image directory as images=DIRECTORY."
        )

    def _find_file(self, root: Path, path: PurePosixPath, row: Row) -> Path | None:
        for directory in (root / path.parent, root / "images" / path.parent, root / path.parent / "images"):
            matches = self._find_matching_files(directory, path.name)
            if len(matches) > 1:
                raise row.make_error(
                    f"{path} could be {matches[0]} or {matches[1]}. Give the exact file name."
                )
            if matches:
                return matches[0]
        return None

    def _find_matching_files(self, directory: Path, name: str) -> list[Path]:
        if os.path.isfile(directory / name):  # noqa: PTH113 - pathlib raises for a name that is too long
            return [directory / name]
        if directory not in self._files_by_directory:
            self._files_by_directory[directory] = defaultdict(list)
            for file in sorted(directory.iterdir()) if os.path.isdir(directory) else ():  # noqa: PTH112
                if is_image_name(file.name):
                    self._files_by_directory[directory][normalize_image_id(file.name)].append(file)
        candidates = self._files_by_directory[directory].get(normalize_image_id(name), [])
        return [
            file
            for file in candidates
            if not is_image_name(name) or _normalize_file_name(file.name) == _normalize_file_name(name)
        ]


def _list_path_suffixes(name: str, root: Path) -> Iterator[tuple[PurePosixPath, PurePosixPath]]:
    """Yield (path, trailing part of it) for an image that has moved to `root`, the longest part first.

    A relative path loses only a prefix that ends in the name of `root`: `val/1.jpg` is not `train/1.jpg`.
    """
    name = name.replace("\\", "/")
    is_foreign = _FOREIGN_PATH.match(name) is not None
    url_path, _, query = name.partition("?")
    decoded_name = parse_qs(query).get("d", [unquote(url_path)])[0]  # `d` is Label Studio's local file
    for path in dict.fromkeys(map(PurePosixPath, (name, decoded_name) if is_foreign else (name,))):
        for index, part in enumerate(path.parts):
            follows_root = index > 0 and path.parts[index - 1] == root.resolve().name
            if follows_root or (is_foreign and part not in ("/", "//", "..")):
                yield path, PurePosixPath(*path.parts[index:])
        if _UPLOAD_PREFIX.match(path.name) and (is_foreign or path.parent.name == "images"):
            yield path, PurePosixPath(_UPLOAD_PREFIX.sub("", path.name))


def _get_decode_error(image_and_row: tuple[EncodedImage, Row]) -> str | None:
    image, row = image_and_row
    try:
        image.check_decodable()
    except InputError as error:
        return f"{row.location}: {error}"
    return None


def _normalize_file_name(name: str) -> str:
    """Normalize case and Unicode form: macOS and Windows ignore case, and macOS decomposes accents."""
    return _COCO_PREFIX.sub("", unicodedata.normalize("NFC", name).casefold())


def _is_system_file(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_FILE_NAMES
