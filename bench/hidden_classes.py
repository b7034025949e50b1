"""Fit a plan with some classes hidden, and score it on the hidden classes and on the others."""

import argparse
import json
import random

import cast_export
from bench.measurement import PROCESSOR_ARGS, make_temp_directory
from cast_export.datasets import Vocabulary, read_dataset


def sample_hidden_classes(class_count):
    """Return a random sample of COCO's classes. It excludes "person", which would dominate every metric."""
    return set(
        random.Random(0).sample(sorted(Vocabulary.load_builtin().coco_classes - {"person"}), class_count)
    )


def write_masked_data(source, masked_classes, path, *, keep_empty=True):
    """Write `source` to `path` with `masked_classes` unsure, so that no question, loss or metric uses them.

    Without `keep_empty`, images with no other object are omitted, which keeps POPE's questions balanced.
    """
    rows = [
        {
            "image": str(sample.image.path.resolve()),
            "objects": sorted(sample.objects - masked_classes),
            "unsure": sorted(sample.unsure | masked_classes),
        }
        for sample in read_dataset(source).samples
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows if keep_empty or row["objects"]))
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("plan", help="a plan that was fitted on every class, for comparison")
    parser.add_argument("fit_data")
    parser.add_argument("test_data")
    parser.add_argument("--classes", type=int, default=30)
    options = parser.parse_args()
    hidden_classes = sample_hidden_classes(options.classes)
    other_classes = Vocabulary.load_builtin().coco_classes - hidden_classes
    print("Hidden classes:", ", ".join(sorted(hidden_classes)))
    with make_temp_directory() as directory:
        fit_data = write_masked_data(options.fit_data, hidden_classes, directory / "fit.jsonl")
        plan_path = directory / "hidden.safetensors"
        cast_export.calibrate(
            options.model, fit_data, out=plan_path, check=False, processor_args=PROCESSOR_ARGS
        )
        for group, masked_classes in {"hidden": other_classes, "other": hidden_classes}.items():
            for benchmark, keywords in {"pope": {"splits": ["adversarial"]}, "chair": {}}.items():
                name = f"{benchmark}-{group}"
                data = write_masked_data(
                    options.test_data,
                    masked_classes,
                    directory / f"{name}.jsonl",
                    keep_empty=benchmark == "chair",
                )
                evaluation = cast_export.evaluate(
                    benchmark,
                    options.model,
                    data,
                    plans=[options.plan, plan_path],
                    perplexity=False,
                    processor_args=PROCESSOR_ARGS,
                    out=directory / name,
                    **keywords,
                )
                print(f"\nThe {group} classes\n{evaluation.comparison.table()}", flush=True)


if __name__ == "__main__":
    main()
