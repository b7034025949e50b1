"""Reasoning blocks: remove one from a completion, and detect a prompt that leaves one open."""

import re

from cast_export.errors import InputError

_TAG_NAMES = ("think", "thinking", "thought", "reason", "reasoning", "analysis", "seed:think")
# Lowercase closing markers, by opening marker.
_CLOSING_MARKERS = {f"<{name}>": f"</{name}>" for name in _TAG_NAMES} | {
    "◁think▷": "◁/think▷",
    "[think]": "[/think]",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|start_thinking|>": "<|end_thinking|>",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",
}
_MARKER = re.compile(
    "|".join(map(re.escape, (*_CLOSING_MARKERS, *_CLOSING_MARKERS.values()))), re.IGNORECASE | re.ASCII
)
_ANSWER_ELEMENT = re.compile(r"(?is)<(answer|conclusion)>((?:(?!</?\1>).)*)(?:</\1>)?\s*\Z")
_ANSWER_DELIMITER = re.compile(r"<\|(?:begin|end)_of_(?:box|solution)\|>|<\|return\|>")


def strip_reasoning(text: str) -> str:
    """Return `text` without its leading reasoning blocks, and without the tags around a final answer.

    A closing marker with no opening one ends a block that the chat template opened. A block that is never
    closed leaves "". A block that opens after other text is part of the answer.
    """
    text = text.strip()
    while marker := _MARKER.search(text):
        closing_marker = _CLOSING_MARKERS.get(marker[0].lower())
        if closing_marker is None:
            text = text[marker.end() :].lstrip()
        elif marker.start() == 0:
            block_end = re.search(re.escape(closing_marker), text, re.IGNORECASE)
            text = text[block_end.end() :].lstrip() if block_end else ""
        else:
            break
    if answer_element := _ANSWER_ELEMENT.search(text):
        text = answer_element[2]
    return _ANSWER_DELIMITER.sub("", text).strip()


def require_closed_reasoning(suffix: str) -> None:
    """Raise `InputError` if `suffix`, the template's text after the user's prompt, ends inside reasoning."""
    markers = _MARKER.findall(suffix)
    if markers and markers[-1].lower() in _CLOSING_MARKERS:
        raise InputError(
            f"The prompt ends inside a reasoning block ({markers[-1]}), so its first token is thinking "
            "and not the answer. Turn thinking off with the template's variable, as "
            "processor_args=KEY=VALUE, or use a chat template that closes the block."
        )
