"""Time and peak memory of the ONNX export and of a plan swap, beside `transformers.exporters`.

Each runs in a new process and is timed from its start, imports included. Verification is not part of it.
"""

import argparse
import resource
import shutil
import tempfile
import time
from pathlib import Path

from bench.measurement import MODELS, PROCESSOR_ARGS, run_isolated
from cast_export.onnx.layout import PRECISIONS


def bake_random_plan(model, output_directory):
    """Fold a low-strength random plan. No timing depends on the plan's values."""
    import numpy as np

    from cast_export import Plan, fold, inspect

    description = inspect(model)
    head_shape = (description["layers"], description["heads"])
    plan = Plan(
        np.random.default_rng(0).normal(0, 0.01, (*head_shape, description["head_dim"])), np.ones(head_shape)
    )
    return fold(model, plan.with_metadata(processor_args=PROCESSOR_ARGS), output_directory).folder


def export_graphs(baked, precision, output_directory):
    from cast_export.onnx.export import write_onnx
    from cast_export.record import PLAN_FILE, Record

    output_directory.mkdir()
    Record("onnx", Record.load(baked).base, write_onnx(baked, output_directory, precision=precision)).save(
        output_directory
    )
    shutil.copyfile(baked / PLAN_FILE, output_directory / PLAN_FILE)


def swap_half_strength_plan(onnx_directory, output_directory):
    from cast_export.onnx.swap import swap_plan
    from cast_export.plan import Plan
    from cast_export.record import PLAN_FILE

    plan = Plan.load(onnx_directory / PLAN_FILE)
    output_directory.mkdir()
    swap_plan(onnx_directory, plan.with_strengths(plan.strengths / 2), output_directory)


def export_with_transformers(baked, output_directory):
    from bench.traced_export import export_traced

    export_traced(baked, output_directory)


def quantize_with_transformers(float_directory, output_directory):
    from bench.traced_export import quantize_traced

    quantize_traced(float_directory, output_directory)


def measure_resources(job, *arguments):
    start_time = time.perf_counter()
    job(*arguments)
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


def get_size_bytes(directory, pattern="*"):
    return sum(path.stat().st_size for path in directory.rglob(pattern) if path.is_file())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baked", type=Path, help="a baked checkpoint (default: bake SmolVLM-256M)")
    parser.add_argument("--precisions", nargs="+", default=PRECISIONS, choices=PRECISIONS)
    parser.add_argument("--no-baseline", action="store_true", help="skip transformers.exporters (minutes)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="exported") as name:
        temp_directory = Path(name)
        baked = options.baked or run_isolated(bake_random_plan, MODELS["256M"], temp_directory / "baked")
        weight_bytes = get_size_bytes(baked, "*.safetensors")
        jobs = {
            f"export {precision}": (export_graphs, baked, precision, temp_directory / precision)
            for precision in options.precisions
        }
        last_precision = options.precisions[-1]
        jobs[f"swap a plan, {last_precision}"] = (
            swap_half_strength_plan,
            temp_directory / last_precision,
            temp_directory / "swapped",
        )
        if not options.no_baseline:
            jobs["`transformers.exporters`, float32 with fusions"] = (
                export_with_transformers,
                baked,
                temp_directory / "traced",
            )
            jobs["its int8 quantizer"] = (
                quantize_with_transformers,
                temp_directory / "traced",
                temp_directory / "quantized",
            )
        print(f"The checkpoint's weights take {weight_bytes / 1e9:.2f} GB.\n")
        print("| Work | Time | CPU time | Peak memory | Peak / weights | Output |\n|---|---|---|---|---|---|")
        for label, job in jobs.items():
            seconds, cpu_seconds, peak_bytes = run_isolated(measure_resources, *job)
            print(
                f"| {label} | {seconds:.1f} s | {cpu_seconds:.1f} s | {peak_bytes / 1e9:.2f} GB "
                f"| {peak_bytes / weight_bytes:.2f}× | {get_size_bytes(job[-1]) / 1e9:.2f} GB |",
                flush=True,
            )


if __name__ == "__main__":
    main()
