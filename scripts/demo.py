"""Bake SmolVLM-256M on the built-in data, export it, and count the answers that steering fixed and broke."""

import json
import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cast_export
from cast_export.benchmarks.tasks.pope import PROMPT_TEMPLATE, format_question, is_yes_answer
from cast_export.calibration.held_out import split_dataset
from cast_export.datasets import ObjectQuestion, make_object_questions, read_dataset
from cast_export.datasets.builtin import MIN_CHECKED_SAMPLE_COUNT
from cast_export.utils.text import format_table

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SEED = 0
PRINTED_IMAGE_COUNT = 3


def make_held_out_questions(sample_count: int) -> list[ObjectQuestion]:
    """Return the check's adversarial questions on the held-out part of `sample_count` mosaics."""
    _, held_out = split_dataset(read_dataset(None, samples=sample_count, seed=SEED), SEED)
    return make_object_questions(held_out.samples, "adversarial", SEED)


def write_questions(questions: Sequence[ObjectQuestion], directory: Path) -> Path:
    """Write the mosaics and a POPE question file to `directory`, and return the file's path."""
    directory.mkdir(parents=True, exist_ok=True)
    for mosaic in {question.image for question in questions}:
        (directory / f"{mosaic.name}.png").write_bytes(mosaic.encode_png())
    rows = [
        {
            "image": f"{mosaic.name}.png",
            "question": format_question(PROMPT_TEMPLATE, name),
            "label": format_answer(is_present),
        }
        for mosaic, name, is_present in questions
    ]
    path = directory / "questions.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def collect_answers(
    models: Sequence[str | Path], question_file: Path, output_directory: Path, image_count: int | None = None
) -> list[list[bool]]:
    """Return whether each of `models` says yes to each question on the first `image_count` images."""
    run = cast_export.evaluate(
        "pope", models, question_file, samples=image_count, out=output_directory, overwrite=True
    )
    return [
        [is_yes_answer(json.loads(line)["text"]) for line in path.read_bytes().splitlines()]
        for path in sorted(run.folder.glob("[1-9]-*.jsonl"))
    ]


def format_answer(is_yes: bool) -> str:
    return "yes" if is_yes else "no"


def classify_change(is_present: bool, base_answer: bool, steered_answer: bool) -> str:
    """Return "fixed", "broke", or "" if the two answers are equal."""
    if base_answer == steered_answer:
        return ""
    return "fixed" if steered_answer == is_present else "broke"


def format_sample(
    questions: Sequence[ObjectQuestion], base: Sequence[bool], steered: Sequence[bool], onnx: Sequence[bool]
) -> str:
    """Return a table of the first `len(onnx)` questions, and the count on which `onnx` equals `steered`."""
    rows = [
        [
            question.image.name,
            format_question(PROMPT_TEMPLATE, question.name),
            *map(format_answer, (question.present, base_answer, steered_answer, onnx_answer)),
            classify_change(question.present, base_answer, steered_answer),
        ]
        for question, base_answer, steered_answer, onnx_answer in zip(
            questions, base, steered, onnx, strict=False
        )
    ]
    agreement_count = sum(first == second for first, second in zip(steered, onnx, strict=False))
    header = ["Image", "Question", "Label", "Base", "Steered", "ONNX", "Steering"]
    table = format_table([header, *rows], numeric=False)
    return f"{table}\n\nThe ONNX export agrees with the steered model on {agreement_count} of {len(onnx)}."


def format_tally(questions: Sequence[ObjectQuestion], base: Sequence[bool], steered: Sequence[bool]) -> str:
    """Return a table of the errors and the changed answers, for absent objects, present ones and both."""
    counts = {group: Counter[str]() for group in ("Absent", "Present", "All")}
    for question, base_answer, steered_answer in zip(questions, base, steered, strict=True):
        change = classify_change(question.present, base_answer, steered_answer)
        values = {
            "Questions": 1,
            "Base errors": base_answer != question.present,
            "Steered errors": steered_answer != question.present,
            "Fixed": change == "fixed",
            "Broke": change == "broke",
        }
        for group in ("Present" if question.present else "Absent", "All"):
            counts[group].update(values)
    columns = list(counts["All"])
    rows = [[group, *(str(int(count[column])) for column in columns)] for group, count in counts.items()]
    return format_table([["Object", *columns], *rows])


def run_demo(
    model: str | Path,
    output_directory: Path,
    sample_count: int = MIN_CHECKED_SAMPLE_COUNT,
    **bake_options: Any,
) -> None:
    """Bake `model`, and print its answers beside the base model's.

    Args:
        model: The base model's Hub id or directory.
        output_directory: The checkpoint directory. The questions and answers go to OUTPUT_DIRECTORY-demo.
        sample_count: The mosaic count. The default is below that of `bake`, to keep the demo short.
        bake_options: Further keywords of `cast_export.bake`.
    """
    result = cast_export.bake(
        model, output_directory, samples=sample_count, seed=SEED, onnx=True, overwrite=True, **bake_options
    )
    print(result.summary())

    demo_directory = output_directory.with_name(f"{output_directory.name}-demo")
    questions = make_held_out_questions(sample_count)
    question_file = write_questions(questions, demo_directory / "data")
    base, steered = collect_answers([model, result.folder], question_file, demo_directory / "answers")
    (onnx,) = collect_answers(
        [result.onnx.folder], question_file, demo_directory / "onnx-answers", PRINTED_IMAGE_COUNT
    )
    print(f"\nEvery question on the first {PRINTED_IMAGE_COUNT} held-out images in {question_file.parent}:\n")
    print(format_sample(questions, base, steered, onnx))
    print(f"\nEvery question on all {len({question.image for question in questions})} held-out images:\n")
    print(format_tally(questions, base, steered))


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("cast_export").setLevel(logging.INFO)
    run_demo(MODEL, Path("exported/smolvlm"), processor_args={"do_image_splitting": False})
