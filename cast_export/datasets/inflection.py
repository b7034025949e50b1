"""English plural and singular forms of object names."""

import re

_IRREGULAR_PLURALS = {
    "person": "people",
    "child": "children",
    "mouse": "mice",
    "goose": "geese",
    "ox": "oxen",
    "foot": "feet",
    "tooth": "teeth",
    "cactus": "cacti",
    "fungus": "fungi",
    "larva": "larvae",
    "bacterium": "bacteria",
}
_IRREGULAR_SINGULARS = {plural: singular for singular, plural in _IRREGULAR_PLURALS.items()}
_PAIR_NOUNS = (
    "skis|scissors|(sun|eye)?glasses|(sweat)?pants|trousers|jeans|shorts|goggles|pliers|tongs|binoculars"
    "|headphones|leggings|tights|overalls|pajamas|tweezers|shears"
)
_INVARIANT = re.compile(f"{_PAIR_NOUNS}|sheep|cattle|luggage|clothes|fries|stairs|series|species")
_MASS_NOUNS = (
    "luggage|baggage|furniture|equipment|machinery|clothing|jewelry|cutlery|silverware|food|water|milk|rice"
    "|grass|sand|snow|smoke|debris|garbage|trash|litter|rust|dirt|mud|gravel|vegetation|scaffolding|cattle"
)
# The first pattern that matches gives the words before a singular or invariant name.
_DETERMINER_RULES = (
    ("^(skis|scissors)$", "a"),  # as in POPE's files
    (f"^(?!.* of ).*\\b({_PAIR_NOUNS})$", "a pair of"),
    ("^(?!.* of ).*\\b(stairs|clothes)$", "a set of"),
    ("^(?!.* of ).*\\bfries$", "a serving of"),
    (f"^(?!.* of ).*\\b({_MASS_NOUNS})$", "any"),
    ("^(uni(?!den|nf|ns)|us[be]|uten|util|uku|eu|ewe|one\\b)", "a"),
    ("^([aeiou]|hour|x-?ray|suv\\b)", "an"),
    ("", "a"),
)
# The first pattern that matches applies.
_SINGULAR_RULES = (
    ("(ss|us|is|^lens|^gas|^canvas|^atlas|abdomen|specimen|ramen)$", r"\1"),
    ("(ss|x|zz|[^a]ch|[eo]ach|sh|[^aeo]us|^lens|^gas|^canvas|^atlas|tomato|potato|mango)es$", r"\1"),
    ("(^p|^t|cook|brown|hood|smooth|mov)ies$", r"\1ie"),
    ("ies$", "y"),
    ("knives$", "knife"),
    ("(el|ol|hal|cal|ea|oa|ar|oo)ves$", r"\1f"),
    ("men$", "man"),
    ("(?<=..)s$", ""),
)


def list_plurals(word: str) -> tuple[str, ...]:
    """Return the plural forms of `word`, the usual one first. A form that no text uses never matches."""
    if word in _IRREGULAR_PLURALS:
        return _IRREGULAR_PLURALS[word], word + "s"
    if _INVARIANT.fullmatch(word):
        return (word,)
    for suffix_pattern, plural_suffix in (
        ("man$", "men"),
        ("(?<=[^aeiou])y$", "ies"),
        ("(?<=i)fe$|(?<=[lar])f$|(?<=hoo)f$", "ves"),
    ):
        if re.search(suffix_pattern, word):
            return re.sub(suffix_pattern, plural_suffix, word), word + "s"
    if word.endswith(("s", "x", "z", "ch", "sh")):
        return (word + "es",)
    return (word + "s", word + "es") if word.endswith("o") else (word + "s",)


def singularize_label(label: str) -> str:
    """Return `label` with its head noun in the singular: the last word, or the word before "of"."""
    head, preposition, complement = label.partition(" of ")
    prefix, separator, word = head.rpartition(" ")
    if word in _IRREGULAR_SINGULARS:
        word = _IRREGULAR_SINGULARS[word]
    elif not _INVARIANT.fullmatch(word):
        word = next((re.sub(*rule, word) for rule in _SINGULAR_RULES if re.search(rule[0], word)), word)
    return prefix + separator + word + preposition + complement


def add_article(name: str) -> str:
    """Return the class `name` as it follows "Is there": "an apple", "a pair of jeans" or "any luggage"."""
    return next(f"{words} {name}" for pattern, words in _DETERMINER_RULES if re.match(pattern, name))
