"""Find AMBER's object words in a caption, without a part-of-speech tagger."""

import re
import unicodedata
from collections.abc import Iterable, Iterator

from cast_export.datasets.inflection import list_plurals

_TOKEN = re.compile(r"[^\W_]+(?:-[^\W_]+)*|[^\w\s]")
# Model-written lists. These object words are verbs or adjectives unless a noun phrase contains them.
_AMBIGUOUS_WORDS = frozenset(
    "can hot leave lounge note support watch drawing sailing pack drink sound lock board".split()  # noqa: SIM905
)
_NEVER_NOUNS = frozenset({"hot", "leave", "leaves"})
_DETERMINERS = frozenset(
    "a an the his her its their another each some several two three four five of with for".split()  # noqa: SIM905
)
_BEFORE_VERB = frozenset("to is are and or they he she it who that which also can may".split())  # noqa: SIM905
_AFTER_NOUN = frozenset("of on in is and or with near next at nearby sits . , ; : )".split())  # noqa: SIM905


class NounFinder:
    """Maps the singular and plural forms of `words` to the spelling in `words`, ignoring case."""

    def __init__(self, words: Iterable[str]) -> None:
        singulars = {word.lower(): word for word in sorted(words)}
        plurals = {plural: word for form, word in singulars.items() for plural in list_plurals(form)}
        self._word_by_form = plurals | singulars

    def find_nouns(self, text: str) -> Iterator[str]:
        """Yield the word for each noun of `text` that is a known form, with repeats."""
        tokens = [".", ".", *_TOKEN.findall(unicodedata.normalize("NFC", text).lower()), "."]
        for index, token in enumerate(tokens):
            word = self._word_by_form.get(token)
            if word and (word not in _AMBIGUOUS_WORDS or self._is_noun(tokens, index)):
                yield word

    def _is_noun(self, tokens: list[str], index: int) -> bool:
        """Tell "a can of soda" and "a trash can." from "a dog can be seen"."""
        previous, token, following = tokens[index - 1 : index + 2]
        if token in _NEVER_NOUNS:
            return False
        if previous in _DETERMINERS or token == "cans":
            return True
        if previous in _BEFORE_VERB:
            return False
        return following in _AFTER_NOUN or (
            token != "can" and tokens[index - 2] in _DETERMINERS and previous not in self._word_by_form
        )
