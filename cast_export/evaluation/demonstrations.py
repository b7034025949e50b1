"""VTI's demonstrations: labeled images, each with a correct and a hallucinated caption."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from cast_export.benchmarks import Benchmark, Chair
from cast_export.benchmarks.comparison import format_count
from cast_export.benchmarks.inputs import BenchmarkInputs
from cast_export.datasets import Dataset, add_article, make_object_questions, read_dataset
from cast_export.datasets.formats.splits import CALIBRATION_SPLITS
from cast_export.dialogue import ImageSource
from cast_export.errors import InputError
from cast_export.evaluation.runner import CacheableGenerator, generate_cached

DEMONSTRATION_COUNT = 50
CAPTION_TOKEN_COUNT = 96
_SENTENCE = re.compile(r".+?[.!?](?=\s|$)", re.DOTALL)
_HALLUCINATION_TEMPLATES = (  # model-written
    "There is also {} in the scene.",
    "In the background, {} can be seen.",
    "Nearby, {} is partly visible.",
    "Additionally, {} sits off to one side.",
    "The image also shows {}.",
)


class Demonstration(NamedTuple):
    image: ImageSource
    prompt: str
    correct_caption: str
    hallucinated_caption: str


def read_demonstration_data(
    benchmark: Benchmark, inputs: BenchmarkInputs, vti_data: str | Path | None
) -> Dataset:
    """Return at most `DEMONSTRATION_COUNT` labeled images.

    Args:
        benchmark: The test set, which must contain none of them.
        inputs: The options that `benchmark` was read with.
        vti_data: The data; None for the built-in dataset.
    """
    if vti_data is None:
        return read_dataset(None, samples=DEMONSTRATION_COUNT)
    inputs = replace(
        inputs,
        data=(vti_data,),
        samples=DEMONSTRATION_COUNT,
        data_splits=CALIBRATION_SPLITS,
        search_data_directory=True,
    )
    sources = [(source, rows) for source, _, rows in inputs.read_sources()]
    dataset, _ = inputs.read_labeled_dataset(sources, detect_unlisted_classes=False)
    test_keys = {item.image.key for item in benchmark.items if item.image}
    if overlap := test_keys.intersection(sample.image.key for sample in dataset.samples):
        raise InputError(
            f"vti_data={vti_data} shares {format_count(len(overlap), 'image')} with the benchmark's data, "
            "which would inflate VTI's score. Give other images."
        )
    return dataset


def create_demonstrations(generator: CacheableGenerator, dataset: Dataset) -> list[Demonstration]:
    """Return a pair of captions for each image of `dataset` that has an absent class.

    The correct caption is that of `generator`, without the sentences that name an absent class. The
    hallucinated one adds a sentence about an absent class that co-occurs with a present one.
    """
    chair = Chair.from_dataset(dataset).with_token_limit(CAPTION_TOKEN_COUNT)
    answers = chair.collect_answers(generate_cached(generator, chair.make_requests(), chair.decoding))
    questions = make_object_questions(
        dataset.samples, "adversarial", pairs_per_image=1, vocabulary=dataset.vocabulary
    )
    names = {(question.image.key, question.present): question.name for question in questions}
    demonstrations = []
    for index, (item, answer) in enumerate(zip(chair.items, answers, strict=True)):
        assert item.image is not None
        if (absent_name := names.get((item.image.key, False))) is None:
            continue
        caption = "".join(_select_correct_sentences(chair, index, answer.text)).strip()
        if not caption and (present_name := names.get((item.image.key, True))):
            caption = f"The image shows {_add_determiner(present_name)}."
        if caption:
            template = _HALLUCINATION_TEMPLATES[index % len(_HALLUCINATION_TEMPLATES)]
            sentence = template.format(_add_determiner(absent_name))
            demonstrations.append(Demonstration(item.image, item.prompt, caption, f"{caption} {sentence}"))
    if not demonstrations:
        raise InputError(
            f"vti_data={dataset.name} has no image with both a present and an absent class. "
            "Give images whose object lists differ."
        )
    return demonstrations


def _select_correct_sentences(chair: Chair, index: int, text: str) -> Iterator[str]:
    """Yield the complete sentences of `text` that name no class absent from `chair.items[index]`."""
    for sentence in _SENTENCE.findall(text):
        _, hallucinated = chair.find_mentions(index, sentence)
        if not hallucinated:
            yield sentence


def _add_determiner(name: str) -> str:
    return re.sub("^any ", "some ", add_article(name))
