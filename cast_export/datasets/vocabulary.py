"""Find object mentions in text, by CHAIR's rules."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from cast_export.datasets.cells import normalize_object_name
from cast_export.datasets.inflection import list_plurals, singularize_label
from cast_export.datasets.readers import read_text
from cast_export.datasets.resources import RESOURCE_DIRECTORY
from cast_export.errors import InputError

_WORD = re.compile(r"[^\W_]+(?:-[^\W_]+)*")
_ANIMALS = ("bird", "cat", "dog", "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe")

# CHAIR matches each of these as one name, so that "baby elephant" does not mention a person.
_COMPOUND_NAMES = {
    "train track": "",
    "passenger jet": "jet",
    "passenger train": "train",
    "bow tie": "tie",
    "toilet seat": "toilet",
} | {f"{age} {animal}": animal for age in ("baby", "adult") for animal in (*_ANIMALS, "animal", "cub")}


class Mention(NamedTuple):
    """An occurrence of class `name` at `text[start:end]`."""

    start: int
    end: int
    name: str


class Vocabulary:
    """Object classes and their synonyms.

    Args:
        synonyms: Synonyms by class name.
        source: Provenance for reports: "built-in" or a file name.
        file_classes: The classes that a synonyms file defines.
    """

    def __init__(
        self, synonyms: Mapping[str, Sequence[str]], source: str, file_classes: Iterable[str] = ()
    ) -> None:
        self.source = source
        self.file_classes = frozenset(file_classes)
        self._synonyms = {name: tuple(dict.fromkeys((name, *words))) for name, words in synonyms.items()}
        singular = {_split_words(word): name for name, words in self._synonyms.items() for word in words}
        singular |= {_split_words(name): name for name in self._synonyms}
        compounds = {
            _split_words(compound): singular.get(_split_words(head_word), "")
            for compound, head_word in _COMPOUND_NAMES.items()
        }
        singular = {tokens: name for tokens, name in (compounds | singular).items() if tokens}
        self._class_by_words = {
            (*tokens[:-1], plural): name
            for tokens, name in singular.items()
            for plural in list_plurals(tokens[-1])
        } | singular
        self._max_word_count = max(map(len, self._class_by_words))

    @staticmethod
    @cache
    def load_builtin() -> Vocabulary:
        """Return COCO's 80 classes, with model-written synonyms."""
        return Vocabulary(_read_synonyms(RESOURCE_DIRECTORY / "vocabulary.txt"), "built-in")

    @staticmethod
    def from_file(path: str | Path | None) -> Vocabulary:
        """Return the vocabulary of a synonyms file, plus the built-in classes that it does not mention.

        Args:
            path: A file like CHAIR's synonyms.txt, with a class and then its synonyms on each line.
                None returns the built-in vocabulary.
        """
        builtin = Vocabulary.load_builtin()
        if path is None:
            return builtin
        file_synonyms = _read_synonyms(Path(path))
        synonyms = {}
        for name, words in file_synonyms.items():  # questions need a singular class name
            singular = singularize_label(name)
            synonyms[name if singular in file_synonyms else singular] = [name, *words]
        file_vocabulary = Vocabulary(synonyms, Path(path).name)
        inherited = {
            name: [word for word in words if not file_vocabulary.has_word(word)]
            for name, words in builtin._synonyms.items()
            if not file_vocabulary.has_word(name)
        }
        return Vocabulary(inherited | synonyms, file_vocabulary.source, synonyms)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._synonyms)

    @cached_property
    def coco_classes(self) -> frozenset[str]:
        """COCO's 80 classes, by their names in this vocabulary."""
        return self.canonicalize_labels(Vocabulary.load_builtin().names)

    def with_labels(self, labels: Iterable[str], *, use_synonym_groups: bool = True) -> Vocabulary:
        """Return a copy with a class for each unknown label.

        Args:
            labels: Object names. An unknown one becomes a class that is named by its singular.
            use_synonym_groups: Add the whole group for a label that is in synonym_groups.txt.
        """
        groups = Vocabulary(_load_synonym_groups(), "synonym groups")
        added_synonyms: dict[str, list[str]] = {}
        for label in sorted(set(labels)):
            if self.has_word(label):
                continue
            if use_synonym_groups and groups.has_word(label):
                words = [
                    word for word in groups._synonyms[groups.get_class_name(label)] if not self.has_word(word)
                ]
            else:
                words = [singularize_label(label)]
            class_name = words[0] if words else label
            if self.has_word(class_name):
                class_name, words = label, []
            added_synonyms.setdefault(class_name, []).extend((*words, label))
        return Vocabulary(self._synonyms | added_synonyms, self.source, self.file_classes)

    def has_word(self, word: str) -> bool:
        """Return whether `word` is a name, synonym or plural of a class."""
        return bool(self._class_by_words.get(_split_words(word)))

    def is_known_english(self, name: str) -> bool:
        """Return whether a word for class `name` ends in a noun from the package's English lists."""
        english_vocabulary = _load_english_vocabulary()
        return any(
            english_vocabulary.has_word(word) or english_vocabulary.has_word(word.rpartition(" ")[2])
            for word in self.list_word_forms(name)
        )

    def canonicalize_labels(self, labels: Iterable[str]) -> frozenset[str]:
        """Return the class names of `labels`."""
        return frozenset(map(self.get_class_name, labels))

    def get_class_name(self, label: str) -> str:
        """Return the class of `label`: "couch" for "sofas". An unknown label is returned unchanged."""
        return self._class_by_words.get(_split_words(label)) or label

    def list_word_forms(self, name: str) -> tuple[str, ...]:
        """Return the singular and plural words for the class of `name`, the class name first."""
        singular = self._synonyms.get(self.get_class_name(name), (name,))
        return tuple(dict.fromkeys((*singular, *(list_plurals(word)[0] for word in singular))))

    def find_mentions(self, text: str) -> list[Mention]:
        """Return every mention in `text`, with repeats. The longest match applies: "hot dog", not "dog"."""
        spans = list(_WORD.finditer(text))
        words = tuple(span[0].lower() for span in spans)
        mentions_toilet = "toilet" in words or "toilets" in words
        mentions = []
        word_index = 0
        while word_index < len(words):
            word_count = 1
            for candidate_count in range(min(self._max_word_count, len(words) - word_index), 1, -1):
                if words[word_index : word_index + candidate_count] in self._class_by_words and all(
                    text[spans[gap_index].end() : spans[gap_index + 1].start()].isspace()
                    for gap_index in range(word_index, word_index + candidate_count - 1)
                ):
                    word_count = candidate_count
                    break
            name = self._class_by_words.get(words[word_index : word_index + word_count])
            if name and not (mentions_toilet and words[word_index] in ("seat", "seats")):
                mentions.append(
                    Mention(spans[word_index].start(), spans[word_index + word_count - 1].end(), name)
                )
            word_index += word_count
        return mentions


def _split_words(text: str) -> tuple[str, ...]:
    return tuple(_WORD.findall(text.lower()))


@cache
def _load_synonym_groups() -> dict[str, list[str]]:
    """Return the model-written synonym groups of common objects outside COCO."""
    return _read_synonyms(RESOURCE_DIRECTORY / "synonym_groups.txt")


@cache
def _load_english_vocabulary() -> Vocabulary:
    """Return every object name in the package's model-written lists."""
    nouns = read_text(RESOURCE_DIRECTORY / "english_nouns.txt").split()
    return Vocabulary.load_builtin().with_labels([*_load_synonym_groups(), *nouns])


def _read_synonyms(path: Path) -> dict[str, list[str]]:
    synonyms: dict[str, list[str]] = {}
    for line in read_text(path).splitlines():
        if words := [normalize_object_name(word) for word in re.split("[,;\t]", line) if _WORD.search(word)]:
            synonyms.setdefault(words[0], []).extend(words[1:])
    if not synonyms:
        raise InputError(f"{path} names no objects. Give one class per line, with its synonyms after commas.")
    return synonyms
