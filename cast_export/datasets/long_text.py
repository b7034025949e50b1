"""Long texts: model-written prose, code and tables, and Python's own documentation and code."""

import inspect
import itertools
from collections.abc import Iterator
from importlib import import_module
from importlib.resources import files
from pydoc_data.topics import topics

_RESOURCE_NAMES = ("mixed_text.txt", "prose.txt", "source_code.txt")
_TRAINING_MODULES = ("argparse", "heapq", "tarfile", "difflib", "calendar", "smtplib", "statistics", "pickle")
_VALIDATION_TOPICS = ("context-managers", "truth")
_CHUNK_LENGTH = 6000  # characters; about 1,500 tokens


def iter_training_texts() -> Iterator[str]:
    """Yield the texts that gates are fitted on, the most varied first."""
    for name in _RESOURCE_NAMES:
        text = files("cast_export.datasets").joinpath("resources", name).read_text(encoding="utf-8")
        yield from text.split("\f")
    sources = [inspect.getsource(import_module(name)) for name in _TRAINING_MODULES]
    code_chunks = (
        source[start : start + _CHUNK_LENGTH]
        for start in range(_CHUNK_LENGTH, max(map(len, sources)), _CHUNK_LENGTH)
        for source in sources
        if len(source) >= start + _CHUNK_LENGTH
    )
    manuals = (text for text in topics.values() if len(text) >= _CHUNK_LENGTH and not _is_held_out(text))
    yield from filter(None, itertools.chain.from_iterable(itertools.zip_longest(code_chunks, manuals)))


def read_validation_text() -> str:
    """Return source code and prose that are not among the training texts."""
    code = inspect.getsource(import_module("fractions"))[-4000:]
    return "\n".join([code, *(topics[name] for name in _VALIDATION_TOPICS)])


def _is_held_out(text: str) -> bool:
    """Whether `text` starts with the material of a validation topic, as a chapter does with its sections."""
    return any(topics[name][:200] in text[: 2 * _CHUNK_LENGTH] for name in _VALIDATION_TOPICS)
