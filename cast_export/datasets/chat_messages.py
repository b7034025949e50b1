"""Read messages in transformers' chat format, with images as paths, bytes or PIL images."""

import base64
import binascii
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cast_export.datasets.images import EncodedImage, ImageFile
from cast_export.dialogue import Conversation, ImageSource
from cast_export.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

_ROLES = ("system", "user", "assistant", "tool")
_IMAGE_KEYS = ("image", "url", "path", "base64", "image_url")
_DATA_URL_PREFIX = re.compile(r"data:[^,]*;base64,")


@dataclass(frozen=True)
class _MemoryImage(EncodedImage):
    """An image in memory, encoded or decoded. `name` locates it among the caller's arguments."""

    name: str
    content: bytes | Image = field(repr=False)

    @property
    def origin(self) -> str:
        return self.name

    def read_bytes(self) -> bytes:
        return self.content if isinstance(self.content, bytes) else self.open().tobytes()

    def _open_lazily(self) -> Image:
        return super()._open_lazily() if isinstance(self.content, bytes) else self.content


def read_conversation(messages: Sequence[Mapping[str, Any]]) -> Conversation:
    """Validate `messages`, and separate their images from them. The argument is not changed."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(
            "`messages` must be a list of at least one message, such as [{'role': 'user', 'content': 'Hi'}]."
        )
    parsed_messages, images = [], []
    for index, message in enumerate(messages):
        location = f"messages[{index}]"
        if not isinstance(message, Mapping) or message.get("role") not in _ROLES:
            raise InputError(f"{location} must be a dictionary whose `role` is one of {', '.join(_ROLES)}.")
        content = (message.get("content") or "") if "tool_calls" in message else message.get("content")
        if not (isinstance(content, str) or (isinstance(content, list | tuple) and content)):
            raise InputError(f"{location} needs a `content`: a string, or a list of text and image parts.")
        if not isinstance(content, str):
            parts = [
                _read_part(part, f"{location}['content'][{part_index}]")
                for part_index, part in enumerate(content)
            ]
            images += [part for part in parts if not isinstance(part, str)]
            content = [
                {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
                for part in parts
            ]
        parsed_messages.append({**message, "content": content})
    if (role := parsed_messages[-1]["role"]) not in ("user", "tool"):
        raise InputError(f"The last message has the role {role}. End `messages` with a user message.")
    return Conversation(tuple(parsed_messages), tuple(images))


def make_user_message(prompt: str, images: Sequence[Any]) -> dict[str, Any]:
    """Return a user message of `images`, then `prompt`."""
    image_parts = [{"type": "image", "image": image} for image in images]
    return {"role": "user", "content": [*image_parts, {"type": "text", "text": prompt}]}


def _read_part(part: Any, location: str) -> str | ImageSource:
    part_type = part.get("type") if isinstance(part, Mapping) else None
    if part_type == "text" and isinstance(part.get("text"), str):
        return part["text"]
    if part_type not in ("image", "image_url"):
        raise InputError(
            f"{location} is neither {{'type': 'text', 'text': TEXT}} nor "
            "{'type': 'image', 'image': IMAGE}. Use one of these forms."
        )
    keys = [key for key in _IMAGE_KEYS if part.get(key) is not None]
    if len(keys) != 1:
        raise InputError(
            f"{location} holds {len(keys)} images. Set its `image` to one path, bytes object or PIL image."
        )
    value = part[keys[0]]
    if isinstance(value, Mapping):  # OpenAI's `image_url`
        value = value.get("url")
    if isinstance(value, str) and (keys == ["base64"] or _DATA_URL_PREFIX.match(value)):
        try:
            value = base64.b64decode(_DATA_URL_PREFIX.sub("", value, count=1))
        except (binascii.Error, ValueError) as error:
            raise InputError(f"{location} is not valid base64: {error}. Encode the image again.") from error
    return _read_image(value, location)


def _read_image(value: Any, location: str) -> ImageSource:
    from PIL.Image import Image

    if isinstance(value, str) and value.lower().startswith(("http://", "https://")):
        raise InputError(f"{location} is a URL, and images are not downloaded. Give a path or its bytes.")
    if isinstance(value, str | PathLike):
        image_file = ImageFile(Path(value))
        image_file.check_decodable()
        return image_file
    if isinstance(value, bytes | bytearray | memoryview):
        return _MemoryImage(location, bytes(value))
    if isinstance(value, Image):
        return _MemoryImage(location, value)
    if all(hasattr(value, name) for name in ("name", "key", "open")):  # an `ImageSource`
        return value
    raise InputError(
        f"The image in {location} has the type {type(value).__name__}. Give a path, bytes or a PIL image."
    )
