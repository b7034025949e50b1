"""Text-only control questions that a small model can answer. None is in the train set."""

import re
from typing import NamedTuple


class TextQuestion(NamedTuple):
    prompt: str
    answers: tuple[str, ...]
    distractors: tuple[str, ...] = ()


_NUMBER_WORDS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen".split()  # noqa: SIM905
)
_COLORS = ("red", "orange", "yellow", "green", "blue", "purple", "brown", "black", "white")
_CAPITALS = """
    France:paris Japan:tokyo Italy:rome Germany:berlin Spain:madrid Russia:moscow China:beijing Egypt:cairo
    Greece:athens England:london Austria:vienna Ireland:dublin Portugal:lisbon Norway:oslo Sweden:stockholm
    Finland:helsinki Poland:warsaw Hungary:budapest Belgium:brussels Denmark:copenhagen Thailand:bangkok
    Peru:lima Cuba:havana Kenya:nairobi Canada:ottawa Iran:tehran Iraq:baghdad Chile:santiago
"""
_OPPOSITES = """
    hot:cold up:down big:small:little fast:slow wet:dry open:closed:close:shut day:night rich:poor
    heavy:light strong:weak early:late full:empty true:false good:bad:evil high:low long:short
    north:south left:right inside:outside first:last
"""
_OBJECT_COLORS = {
    "grass": "green",
    "a ripe banana": "yellow",
    "snow": "white",
    "coal": "black",
    "blood": "red",
    "a carrot": "orange",
    "a lemon": "yellow",
    "milk": "white",
}
_NUMERIC_ANSWERS = {
    "How many days are in a week?": 7,
    "How many months are in a year?": 12,
    "How many legs does a dog have?": 4,
    "How many legs does a spider have?": 8,
    "How many legs does an insect have?": 6,
    "How many corners does a square have?": 4,
    "How many seasons are in a year?": 4,
    "How many eggs are in a dozen?": 12,
} | {f"What is {a} + {b}?": a + b for a in range(2, 7) for b in range(2, 6)}
_WORD_ANSWERS = {
    "What is frozen water called?": "ice",
    "Which planet do we live on?": "earth",
    "Which is the largest planet?": "jupiter",
    "Which planet is called the red planet?": "mars",
    "Which is the largest ocean?": "pacific",
    "What language is spoken in France?": "french",
    "What language is spoken in Brazil?": "portuguese",
    "What language is spoken in Mexico?": "spanish",
    "What do bees make?": "honey",
    "What is a young cat called?": "kitten",
    "What is a young dog called?": "puppy",
    "Which organ pumps blood?": "heart",
    "Which continent is Nigeria in?": "africa",
    "In which city is the Eiffel Tower?": "paris",
    "Who developed the theory of relativity?": "einstein",
    "What is cheese made from?": "milk",
}


def _parse_question_table(template: str, table: str) -> list[TextQuestion]:
    entries = (entry.split(":") for entry in table.split())
    return [TextQuestion(template.format(subject), tuple(answers)) for subject, *answers in entries]


def _make_numeric_question(prompt: str, number: int) -> TextQuestion:
    # 1 and the prompt's numbers are not distractors, because a completion may restate the question:
    # "2 + 3 is 5", "One week has 7 days".
    distractor_numbers = set(range(len(_NUMBER_WORDS))) - {1, *map(int, re.findall(r"\d+", prompt))}
    distractors = (
        word
        for distractor in sorted(distractor_numbers)
        for word in (_NUMBER_WORDS[distractor], str(distractor))
    )
    return TextQuestion(prompt, (_NUMBER_WORDS[number], str(number)), tuple(distractors))


TEXT_CONTROL_QUESTIONS = (
    *_parse_question_table("What is the capital of {}?", _CAPITALS),
    *_parse_question_table("What is the opposite of {}?", _OPPOSITES),
    *(
        TextQuestion(f"What color is {subject}?", (color,), _COLORS)
        for subject, color in _OBJECT_COLORS.items()
    ),
    *(_make_numeric_question(prompt, number) for prompt, number in _NUMERIC_ANSWERS.items()),
    *(TextQuestion(prompt, (answer,)) for prompt, answer in _WORD_ANSWERS.items()),
)
