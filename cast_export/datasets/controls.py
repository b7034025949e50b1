"""Control questions: simple tasks unrelated to hallucination, which steering must not affect."""

import random
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from cast_export.datasets.text_controls import TEXT_CONTROL_QUESTIONS
from cast_export.dialogue import ImageSource
from cast_export.utils.cache import compute_digest

if TYPE_CHECKING:
    from PIL.Image import Image

COLORS = {"red": "#e01010", "green": "#10a020", "blue": "#1030e0", "yellow": "#ffe000", "purple": "#8010b0"}
NUMBER_WORDS = ("one", "two", "three", "four", "five")
_WORDS = "HOUSE RIVER OPEN MUSIC TRAIN HOTEL PAPER WINTER MARKET GARDEN EXIT BREAD TIGER CLOUD".split()  # noqa: SIM905


class ControlQuestion(NamedTuple):
    image: ImageSource | None
    skill: str  # "colour", "counting", "reading" or "text"; part of the stored item id
    prompt: str
    answers: tuple[str, ...]  # a correct completion contains one of these words
    distractors: tuple[str, ...] = ()  # none of these may precede the answer


@dataclass(frozen=True)
class SyntheticImage:
    """A 512 x 512 `ImageSource`: `word` above one `shape` at each of `centers`, in pixels."""

    name: str
    word: str
    shape: str
    color: str
    centers: tuple[tuple[int, int], ...]

    @property
    def key(self) -> str:
        return compute_digest(["drawing", self.word, self.shape, COLORS[self.color], self.centers])

    def open(self) -> Image:
        from PIL import Image, ImageDraw

        image = Image.new("RGB", (512, 512), "white")
        draw = ImageDraw.Draw(image)
        draw.text((256, 110), self.word, fill="black", anchor="mm", font_size=96)
        draw_shape = draw.ellipse if self.shape == "circle" else draw.rectangle
        for x, y in self.centers:
            draw_shape((x - 45, y - 45, x + 45, y + 45), fill=COLORS[self.color])
        return image


def make_control_questions(image_count: int = 24, seed: int = 0) -> list[ControlQuestion]:
    """Return three questions per synthetic image, then four text-only ones per image (100 at most).

    Args:
        image_count: Number of synthetic images.
        seed: Seed of the images and of the selection of text-only questions.
    """
    rng = random.Random(seed)
    questions = []
    for index in range(image_count):
        word, shape, color = rng.choice(_WORDS), rng.choice(("circle", "square")), rng.choice(list(COLORS))
        shape_count = index % 4 + 1
        centers = [
            (512 * (2 * shape_index + 1) // (2 * shape_count), rng.randint(300, 380))
            for shape_index in range(shape_count)
        ]
        image = SyntheticImage(f"drawing-{index:03}", word, shape, color, tuple(centers))
        color_prompt = f"What color is the {shape}?" if shape_count == 1 else f"What color are the {shape}s?"
        questions += [
            ControlQuestion(image, "colour", f"{color_prompt} Answer briefly.", (color,), tuple(COLORS)),
            ControlQuestion(
                image,
                "counting",
                f"How many {shape}s are in the image? Answer briefly.",
                (NUMBER_WORDS[shape_count - 1], str(shape_count)),
                (*NUMBER_WORDS, *"0123456789"),
            ),
            ControlQuestion(image, "reading", "What word is written here? Answer briefly.", (word.lower(),)),
        ]
    text_questions = rng.sample(TEXT_CONTROL_QUESTIONS, min(4 * image_count, len(TEXT_CONTROL_QUESTIONS)))
    return questions + [ControlQuestion(None, "text", *question) for question in text_questions]
