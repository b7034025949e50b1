"""Decode images of every common format to upright 8-bit RGB."""

import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from cast_export.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXEL_COUNT = 120_000_000  # above the largest phone and medium-format images in common use


class EncodedImage:
    """An `ImageSource` that is stored in an image format, as a file or embedded in a row."""

    @property
    def origin(self) -> str:
        """The description of this image in error messages."""
        raise NotImplementedError

    def read_bytes(self) -> bytes:
        raise NotImplementedError

    @cached_property
    def key(self) -> str:
        with self._translate_errors():
            return hashlib.sha256(self.read_bytes()).hexdigest()[:32]

    def open(self) -> Image:
        from PIL import ImageOps

        with self._translate_errors():
            return _convert_to_rgb(ImageOps.exif_transpose(self._open_lazily()))

    def check_decodable(self) -> None:
        """Raise `InputError` if `open` would. A JPEG is decoded at 1/8 scale."""
        with self._translate_errors():
            image = self._open_lazily()
            if image.format != "HEIF":  # its draft is a separately encoded thumbnail
                image.draft(None, (1, 1))
            image.load()

    def _open_lazily(self) -> Image:
        from PIL import Image

        _register_heif_decoder()
        image = Image.open(io.BytesIO(self.read_bytes()))
        if image.width * image.height > MAX_PIXEL_COUNT:
            raise Image.DecompressionBombError
        return image

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        from PIL import Image

        try:
            yield
        except Image.DecompressionBombError as error:
            raise InputError(
                f"{self.origin} has more than {MAX_PIXEL_COUNT // 10**6} million pixels. Downscale it."
            ) from error
        except Image.UnidentifiedImageError as error:
            raise InputError(
                f"{self.origin} is not an image that can be read. Save it as JPEG, PNG or WebP."
            ) from error
        except (
            OSError,
            SyntaxError,
            ValueError,
            EOFError,
            RuntimeError,
        ) as error:  # raised for corrupt files
            raise InputError(
                f"Cannot read the image {self.origin}: {str(error).strip()}. Replace or remove it."
            ) from error


@dataclass(frozen=True)
class ImageFile(EncodedImage):
    """The image in the file at `path`, which is read on demand."""

    path: Path

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", Path(self.path))

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def origin(self) -> str:
        return str(self.path)

    def read_bytes(self) -> bytes:
        return self.path.read_bytes()


@dataclass(frozen=True)
class ImageBytes(EncodedImage):
    """An image that is embedded in a data row as the encoded bytes `content`."""

    content: bytes = field(repr=False)

    @property
    def name(self) -> str:
        return f"image-{self.key[:12]}"

    @property
    def origin(self) -> str:
        return "the data in this row"

    def read_bytes(self) -> bytes:
        return self.content


@cache
def _register_heif_decoder() -> None:
    with suppress(ImportError):  # the ONNX runtime's minimal installation has no HEIC support
        from pillow_heif import register_heif_opener

        register_heif_opener()


def _convert_to_rgb(image: Image) -> Image:
    import numpy as np
    from PIL import Image

    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips these at 255, which turns a 16-bit image white.
        levels = np.nan_to_num(np.asarray(image, dtype=np.float32))
        white_level = 1 if image.mode == "F" else 65535
        image = Image.fromarray(
            (levels.clip(0) * (255 / levels.max(initial=white_level))).round().astype(np.uint8)
        )
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
