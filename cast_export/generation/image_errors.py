"""Name the image that a processor or a vision encoder rejects."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from cast_export.dialogue import ImageSource
from cast_export.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

_SHAPE_ERRORS = (ValueError, RuntimeError, ArithmeticError, IndexError)
_MAX_RESIZED_PIXEL_COUNT = 120_000_000


@contextmanager
def open_images(processor: Any, sources: Sequence[ImageSource]) -> Iterator[list[Image]]:
    """Yield the decoded `sources`. If `processor` fails within the block, name the image that it rejects."""
    images = [source.open() for source in sources]
    for source, image in zip(sources, images, strict=True):
        if _count_resized_pixels(processor.image_processor, image) > _MAX_RESIZED_PIXEL_COUNT:
            raise make_image_error([source], "its aspect ratio is too extreme to resize")
    try:
        yield images
    except _SHAPE_ERRORS as error:
        rejected = [
            source
            for source, image in zip(sources, images, strict=True)
            if not _is_accepted(processor.image_processor, image)
        ]
        if not sources:
            raise InputError(f"The processor rejects the prompt: {error}") from error
        raise make_image_error(rejected or sources, error) from error


def make_image_error(sources: Sequence[ImageSource], cause: object) -> InputError:
    """Return the error for a model that cannot take `sources`, with their names and sizes."""
    names = " or ".join(
        "{} ({}×{} pixels)".format(getattr(source, "path", source.name), *source.open().size)
        for source in sources
    )
    return InputError(
        f"The model cannot process the image {names}: {str(cause).strip().rstrip('.')}. "
        "Crop, resize or remove it, and check any processor_args=OPTIONS."
    )


def _is_accepted(image_processor: Any, image: Image) -> bool:
    try:
        image_processor([image])
    except _SHAPE_ERRORS:
        return False
    return True


def _count_resized_pixels(image_processor: Any, image: Image) -> float:
    """Return the pixel count after a resize that bounds the shortest edge only, as CLIP's does, else 0."""
    size = dict(getattr(image_processor, "size", None) or {})
    if size.get("longest_edge") or hasattr(image_processor, "image_grid_pinpoints"):
        return 0
    return (size.get("shortest_edge") or 0) ** 2 * max(image.size) / max(min(image.size), 1)
