"""Extract the question and the image from chat turns in the ShareGPT, OpenAI and TRL formats."""

import re
from typing import Any, NamedTuple

from cast_export.datasets.cells import normalize_object_name, parse_serialized

_IMAGE_MARKER = re.compile(r"<\|?image(?:_\d+)?\|?>|(?:Picture \d+: ?)?<img>(?P<name>.*?)</img>")


class UserTurn(NamedTuple):
    text: str
    images: list[Any]  # one for each image in the turn: its reference, or None if that is in a column


def find_user_turn(turns: Any) -> UserTurn | None:
    """Return the first user turn that has an image, else the first user turn, else None."""
    turns = parse_serialized(turns)
    user_turns = []
    for turn in turns if isinstance(turns, list) else ():
        fields = {str(key).lower(): value for key, value in turn.items()} if isinstance(turn, dict) else {}
        if normalize_object_name(str(fields.get("from") or fields.get("role"))) in ("human", "user"):
            user_turns.append(_parse_content(fields.get("value") or fields.get("content")))
        elif content := fields.get("user") or fields.get("human"):  # a record of both speakers
            user_turns.append(_parse_content(content))
    return next((turn for turn in user_turns if turn.images), user_turns[0] if user_turns else None)


def _parse_content(content: Any) -> UserTurn:
    """Parse text with image tags, or a list of typed parts. Arrow gives every part all keys."""
    texts, images = [], []
    for part in content if isinstance(content, list) else [content]:
        fields = part if isinstance(part, dict) else {"text": part}
        reference = next(filter(None, map(fields.get, ("image", "image_url", "url", "path"))), None)
        if "image" in str(fields.get("type") or ("image" if reference else "")):
            images.append(reference.get("url", reference) if isinstance(reference, dict) else reference)
        elif isinstance(text := fields.get("text"), str):
            texts.append(text)
    text = "\n".join(texts).replace("\r\n", "\n")
    images = images or [match["name"] for match in _IMAGE_MARKER.finditer(text)]
    return UserTurn(_IMAGE_MARKER.sub("", text).strip(), images)
