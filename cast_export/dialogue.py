"""Requests, completions and decoding options, shared by every back end."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from PIL.Image import Image


class ImageSource(Protocol):
    """An image that is decoded lazily."""

    @property
    def name(self) -> str:
        """The name used in results: a file name, never a full path."""

    @property
    def key(self) -> str:
        """A digest of the content: equal keys mean equal pixels."""

    def open(self) -> Image:
        """Decode the image as 8-bit RGB, with its EXIF orientation applied."""


@dataclass(frozen=True)
class Request:
    """All prompts for one image. `image` is None for text-only prompts."""

    image: ImageSource | None
    prompts: tuple[str, ...]

    @property
    def seed_keys(self) -> list[str]:
        """The string that seeds the sampling of each prompt."""
        return [f"{self.image and self.image.key} {prompt}" for prompt in self.prompts]


type Message = dict[str, Any]
"""A `role` and a `content`, which is a string or a list of text and image parts."""


@dataclass(frozen=True)
class Conversation:
    """Validated chat messages. Their image parts hold no data: `images` has one entry for each, in order."""

    messages: tuple[Message, ...]
    images: tuple[ImageSource, ...]

    @property
    def texts(self) -> list[str]:
        texts = []
        for content in (message["content"] for message in self.messages):
            is_text = isinstance(content, str)
            texts += [content] if is_text else [part["text"] for part in content if part["type"] == "text"]
        return texts

    @property
    def seed_key(self) -> str:
        """The string that seeds sampling. For one image and one prompt, it equals that of a `Request`."""
        return " ".join([*([image.key for image in self.images] or ["None"]), *self.texts])


@dataclass(frozen=True)
class Decoding:
    """Decoding options. Decoding is greedy unless `temperature` is above zero."""

    max_new_tokens: int = 128
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    stop: str | None = None  # a completion ends at the first token whose text contains this string


@dataclass(frozen=True)
class Completion:
    text: str
    tokens: tuple[int, ...]  # includes the EOS token, if one was generated
    yes_margin: float  # log P(yes) - log P(no) at the first token


class Generator(Protocol):
    def respond(self, requests: Sequence[Request], decoding: Decoding) -> Iterator[list[Completion]]:
        """Yield, for each of `requests` in order, one completion per prompt."""
