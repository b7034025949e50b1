"""The review directory: captions and labels of the user's images, kept outside the model directory."""

import json
from collections.abc import Iterable, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from cast_export.errors import InputError
from cast_export.plan import Plan
from cast_export.record import Record
from cast_export.report.page import CaptionExample, render_report
from cast_export.staging import stage_directory

_MAX_DIRECTORY_COUNT = 100


def write_review(
    model_directory: Path,
    record: Record,
    plan: Plan,
    examples: Sequence[CaptionExample],
    detected_labels: Sequence[dict[str, Any]],
    inputs: Iterable[object],
) -> Path | None:
    """Write report.html and labels.jsonl beside `model_directory`, and return their directory.

    An earlier review is replaced, unless the user has edited it or it holds one of `inputs`. The new one
    then gets a numbered name. Nothing is written if there are neither examples nor labels.
    """
    files = {
        "report.html": examples and render_report(record, plan, examples),
        "labels.jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in detected_labels),
    }
    if not any(files.values()):
        return None
    for number in count(1):
        directory = Path(f"{model_directory}-review" + (f"-{number}" if number > 1 else ""))
        try:
            with stage_directory(directory, kind="review", overwrite=True, inputs=inputs) as staged_directory:
                for name, content in files.items():
                    if content:
                        (staged_directory / name).write_text(str(content), encoding="utf-8")
                Record("review").save(staged_directory)
            break
        except InputError:
            if number == _MAX_DIRECTORY_COUNT or not directory.exists():
                raise
    return directory
