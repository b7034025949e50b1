"""The request that the ONNX generation benchmarks time, their shared options, and their exported models."""

import os
import shutil
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil

from bench.measurement import MODELS, make_temp_directory, run_isolated
from bench.onnx_export import (
    bake_random_plan,
    export_graphs,
    export_with_transformers,
    quantize_with_transformers,
)


@dataclass(frozen=True)
class Workload:
    directory: Path  # holds the image, the baked checkpoint and its exports
    splitting: bool
    thread_count: int
    prompt: str = "Describe this image in detail."
    token_count: int = 64

    @property
    def image_path(self):
        return self.directory / "image.png"

    @property
    def baked(self):
        return self.directory / "baked"

    def build_artifact(self, name, job, *arguments):
        """Return the directory `name`. If it is absent, `job(*arguments, output_directory)` writes it."""
        path, staging_path = self.directory / name, self.directory / f"{name}.partial"
        if not path.exists():
            shutil.rmtree(staging_path, ignore_errors=True)
            run_isolated(job, *arguments, staging_path)
            staging_path.rename(path)
        return path

    def build_export(self, precision):
        return self.build_artifact(precision, export_graphs, self.baked, precision)

    def build_traced_export(self, precision):
        """Return the directory of the `transformers.exporters` graphs in `precision`, fp32 or int8."""
        directory = self.build_artifact("traced-fp32", export_with_transformers, self.baked)
        return (
            directory
            if precision == "fp32"
            else self.build_artifact("traced-int8", quantize_with_transformers, directory)
        )


def add_workload_options(parser):
    parser.add_argument("--model", choices=MODELS, default="256M")
    parser.add_argument("--splitting", action="store_true", help="leave image splitting on")
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--artifacts", type=Path, help="a directory that keeps the exports between runs")


@contextmanager
def open_workload(options):
    """Yield the `Workload` for the `options` of `add_workload_options`, with its image and checkpoint."""
    from PIL import Image
    from skimage import data

    os.environ["OMP_NUM_THREADS"] = str(options.threads)
    with make_temp_directory() as temp_directory:
        directory = (options.artifacts or temp_directory) / options.model
        directory.mkdir(parents=True, exist_ok=True)
        workload = Workload(directory, options.splitting, options.threads)
        Image.fromarray(data.chelsea()).save(workload.image_path)
        workload.build_artifact(workload.baked.name, bake_random_plan, MODELS[options.model])
        yield workload


@cache
def load_onnx(workload, directory, with_torch=True):
    """Return the export in `directory` as an `OnnxModel` that never stops before its token limit."""
    if not with_torch:
        sys.modules.update(torch=None, torchvision=None)
    from cast_export.onnx.runtime import OnnxModel

    processor_args = {"do_image_splitting": workload.splitting}
    model = OnnxModel(directory, provider="cpu", threads=workload.thread_count, processor_args=processor_args)
    model.eos_token_ids = set()
    return model
