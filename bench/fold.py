"""Time the fold against `cp -r`, on synthetic checkpoints with the shapes of real 7B models.

Needs 35 GB of disk. Both start with the source out of the page cache, and end when the copy is on disk.
"""

import argparse
import json
import math
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from bench.measurement import print_row, run_isolated

CONFIGS = Path(__file__).parents[2] / "shared" / "data" / "configs"
ROUTES = {"llava-1.5-7b-hf": ("attention_bias",), "Qwen2.5-VL-7B-Instruct": ("weight", "widen")}


def write_synthetic_checkpoint(config_directory, directory):
    """Write random weights, under the keys and in the shards of the real index."""
    import torch

    from cast_export.architectures import identify_family
    from cast_export.architectures.source import resolve_model_source
    from cast_export.checkpoints.keys import map_parameter_keys
    from cast_export.checkpoints.shards import write_shards
    from cast_export.checkpoints.tensors import LazyTensor

    layout = identify_family(resolve_model_source(config_directory)).layout
    weight_map = json.loads((config_directory / "model.safetensors.index.json").read_bytes())["weight_map"]
    shapes = layout.shapes
    noise = (torch.randn(1 << 22) / 50).to(layout.model.config.dtype)

    def make_noise_tensor(shape):
        repeat_count, remainder = divmod(math.prod(shape), len(noise))
        return LazyTensor(noise.dtype, shape, lambda: [noise] * repeat_count + [noise[:remainder]])

    shards = {file: {} for file in sorted(weight_map.values())}
    for name, key in map_parameter_keys(layout.model, weight_map).items():
        shards[weight_map[key]][key] = make_noise_tensor(shapes[name])
    directory.mkdir()
    write_shards(list(shards.values()), directory)
    shutil.copyfile(config_directory / "config.json", directory / "config.json")


def measure_fold(route_name, model, output_directory):
    start_time = time.perf_counter()
    import numpy as np

    from cast_export.architectures import identify_family
    from cast_export.architectures.source import resolve_model_source
    from cast_export.folding import select_route, write_checkpoint
    from cast_export.plan import Plan

    source = resolve_model_source(model)
    family = identify_family(source)
    route = select_route(family, route_name)
    head_shape = (len(family.projections), family.head_count)
    shifts, gates = np.random.default_rng(0).normal(0, 0.1, (2, *head_shape, family.head_dim))
    plan = Plan(shifts, np.ones(head_shape), gates=gates.reshape(len(gates), -1))
    output_directory.mkdir()
    ready_time = time.perf_counter()
    write_checkpoint(source, route, plan, output_directory)
    os.sync()
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return ready_time - start_time, time.perf_counter() - ready_time, peak_bytes


def measure_copy(model, output_directory):
    start_time = time.perf_counter()
    subprocess.run(["cp", "-r", model, output_directory], check=True)
    os.sync()
    return time.perf_counter() - start_time


def run_with_cold_cache(job, model, output_directory):
    os.sync()
    for path in model.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    result = run_isolated(job, model, output_directory)
    shutil.rmtree(output_directory)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(ROUTES), help=", ".join(ROUTES))
    parser.add_argument("--configs", type=Path, default=CONFIGS, help="holds each model's config and index")
    parser.add_argument(
        "--scratch", type=Path, default=Path("exported"), help="a directory on the disk to time"
    )
    options = parser.parse_args()
    if not options.configs.is_dir():
        print(f"Skipped: {options.configs} is absent.", file=sys.stderr)
        return
    print("| Shapes of | Size | Route | `cp -r` | Fold | Fold / `cp -r` | Start-up | Peak memory |")
    print("|---|---|---|---|---|---|---|---|")
    for name in options.models:
        with tempfile.TemporaryDirectory(dir=options.scratch) as temp_directory:
            model, output_directory = Path(temp_directory) / name, Path(temp_directory) / "out"
            run_isolated(write_synthetic_checkpoint, options.configs / name, model)
            size = sum(path.stat().st_size for path in model.iterdir())
            copy_seconds = run_with_cold_cache(measure_copy, model, output_directory)
            folds = {
                route: run_with_cold_cache(partial(measure_fold, route), model, output_directory)
                for route in ROUTES[name]
            }
            # A disk's first write to a block can be slower.
            copy_seconds = min(copy_seconds, run_with_cold_cache(measure_copy, model, output_directory))
        for route, (startup_seconds, fold_seconds, peak_bytes) in folds.items():
            print_row(
                name,
                f"{size / 1e9:.1f} GB",
                f"`{route}`",
                f"{copy_seconds:.1f} s",
                f"{fold_seconds:.1f} s",
                f"{fold_seconds / copy_seconds:.2f}×",
                f"{startup_seconds:.1f} s",
                f"{peak_bytes / 1e9:.2f} GB",
            )


if __name__ == "__main__":
    main()
