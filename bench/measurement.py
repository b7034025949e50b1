"""Shared benchmark utilities: a process and an empty cache for each job, and Markdown tables."""

import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

MODELS = {size: f"HuggingFaceTB/SmolVLM-{size}-Instruct" for size in ("256M", "500M")}
PROCESSOR_ARGS = {"do_image_splitting": False}


class Measurement(NamedTuple):
    seconds: float
    peak_memory_gb: float  # of the whole process
    result: Any = None


class GenerationTiming(NamedTuple):
    first_token_seconds: float
    total_seconds: float
    peak_memory_gb: float
    text: str


def run_isolated(job, *arguments):
    """Return `job(*arguments)` from a new process with an empty cache, so no memory or result is shared."""
    with (
        make_temp_directory() as cache,
        ProcessPoolExecutor(1, initializer=_set_cache_directory, initargs=(cache,)) as pool,
    ):
        return pool.submit(job, *arguments).result()


def _set_cache_directory(directory):
    os.environ["CAST_EXPORT_CACHE"] = str(directory)


def measure_call(job, *arguments):
    start_time = time.perf_counter()
    result = job(*arguments)
    return Measurement(time.perf_counter() - start_time, get_peak_memory_gb(), result)


def get_peak_memory_gb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


@contextmanager
def make_temp_directory():
    """Yield a directory on the project's disk: the system's temporary directory is often a tmpfs."""
    with tempfile.TemporaryDirectory(dir="exported") as name:
        yield Path(name).resolve()


def print_header(*names):
    print()
    print_row(*names)
    print("|---" * len(names) + "|")


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
