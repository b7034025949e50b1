"""Every command from a cold start, by command line and Python API; then on ten times the images."""

import argparse
import json
import os
import subprocess
import sys
import time

from bench.measurement import (
    MODELS,
    PROCESSOR_ARGS,
    make_temp_directory,
    measure_call,
    print_header,
    print_row,
    run_isolated,
)

PROCESSOR_FLAGS = "--processor-arg do_image_splitting=false"


def write_data(directory, image_count):
    from cast_export.datasets import read_dataset

    rows = []
    for index, sample in enumerate(read_dataset(None, samples=image_count, seed=7).samples):
        sample.image.open().save(directory / f"{index}.jpg")
        rows.append(json.dumps({"image": f"{index}.jpg", "objects": sorted(sample.objects)}) + "\n")
    (directory / "data.jsonl").write_text("".join(rows))


def measure_cli(arguments, directory):
    """Return the wall time in seconds and the peak memory in GB."""
    with make_temp_directory() as cache:
        start_time = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, "-m", "cast_export", *arguments.split()],
            cwd=directory,
            env=os.environ | {"CAST_EXPORT_CACHE": str(cache)},
            stdout=subprocess.DEVNULL,
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
    if status:
        sys.exit(f"cast-export {arguments} failed.")
    return seconds, usage.ru_maxrss * 1024 / 1e9


def measure_api(call, directory):
    """Return the seconds that `call` takes after the imports, as in a program that makes many calls."""
    import cast_export.calibration.pipeline
    import cast_export.calibration.validation
    import cast_export.evaluation.variants
    import cast_export.onnx.export
    import cast_export.onnx.runtime

    os.chdir(directory)
    name, arguments, keywords = call
    return measure_call(lambda: getattr(cast_export, name)(*arguments, **keywords)).seconds


def make_commands(model, image_count):
    """Return each command's arguments, with the equivalent API call as (name, arguments, keywords)."""
    keywords, flags = (
        {"samples": image_count, "processor_args": PROCESSOR_ARGS},
        f"--data data.jsonl --samples {image_count} {PROCESSOR_FLAGS}",
    )
    unchecked_keywords = keywords | {"check": False}
    return {
        "inspect": (f"inspect {model}", ("inspect", [model], {})),
        "calibrate --recipe paper": (
            f"calibrate {model} {flags} --no-check --recipe paper --out plan-{image_count}",
            ("calibrate", [model, "data.jsonl"], unchecked_keywords | {"recipe": "paper"}),
        ),
        "fold": (
            f"fold {model} plan-{image_count} --out baked",
            ("fold", [model, f"plan-{image_count}", "api-baked"], {}),
        ),
        "verify": ("verify baked", ("verify", ["baked"], {})),
        "onnx": ("onnx baked --out onnx", ("export_onnx", ["baked", "api-onnx"], {})),
        "generate": (
            "generate baked --image 0.jpg --max-new-tokens 32",
            ("generate", ["baked", "Describe this image.", "0.jpg"], {"max_new_tokens": 32}),
        ),
        "generate, ONNX": (
            "generate onnx --image 0.jpg --max-new-tokens 32",
            ("generate", ["onnx", "Describe this image.", "0.jpg"], {"max_new_tokens": 32}),
        ),
        "eval pope": (
            f"eval pope {model} {flags} --out pope-{image_count}",
            ("evaluate", ["pope", model, "data.jsonl"], keywords | {"out": "api-pope"}),
        ),
        "bake": (
            f"bake {model} {flags} --no-check --out fitted-{image_count}",
            ("bake", [model, "api-fitted", "data.jsonl"], unchecked_keywords),
        ),
        "analyze": (
            f"analyze {model} {flags} --out analysis",
            ("analyze", [model, "api-analysis", "data.jsonl"], keywords),
        ),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="256M")
    parser.add_argument("--images", type=int, default=6)
    options = parser.parse_args()
    model, image_count = MODELS[options.model], options.images
    with make_temp_directory() as directory:
        run_isolated(write_data, directory, 10 * image_count)
        print_header(f"Command, {image_count} images", "Command line", "Peak memory", "API")
        print_row("`--help`", "{:.2f} s | {:.2f} GB".format(*measure_cli("--help", directory)), "")
        small_measurements = {}
        for name, (arguments, call) in make_commands(model, image_count).items():
            seconds, peak_memory_gb = small_measurements[name] = measure_cli(arguments, directory)
            print_row(
                f"`{name}`",
                f"{seconds:.1f} s",
                f"{peak_memory_gb:.2f} GB",
                f"{run_isolated(measure_api, call, directory):.1f} s",
            )
        print_header(f"Command, {10 * image_count} images", "Time", "Ratio", "Peak memory", "Ratio")
        for name in ("calibrate --recipe paper", "eval pope"):
            seconds, peak_memory_gb = measure_cli(make_commands(model, 10 * image_count)[name][0], directory)
            print_row(
                f"`{name}`",
                f"{seconds:.1f} s",
                f"{seconds / small_measurements[name][0]:.1f}×",
                f"{peak_memory_gb:.2f} GB",
                f"{peak_memory_gb / small_measurements[name][1]:.2f}×",
            )


if __name__ == "__main__":
    main()
