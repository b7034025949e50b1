"""One image and 64 tokens: the ONNX export beside transformers, `transformers.exporters` and llama.cpp.

All runtimes stay loaded and run interleaved, so that background load affects them equally.
"""

import argparse
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

from bench import llama_cpp
from bench.measurement import GenerationTiming, get_peak_memory_gb, print_header, print_row
from bench.onnx_workload import add_workload_options, load_onnx, open_workload

REFERENCE = "transformers"
RUNTIMES = (
    "onnx:fp32",
    "onnx:int8",
    "onnx-without-torch:int8",
    "onnx:int4",
    "exporters:fp32",
    "exporters:int8",
    "llama.cpp:f32",
    "llama.cpp:q8_0",
)


@cache
def load_prompt_encoder(workload):
    from transformers import AutoProcessor

    from cast_export.generation.prompts import PromptEncoder

    return PromptEncoder(AutoProcessor.from_pretrained(workload.baked, do_image_splitting=workload.splitting))


def encode_inputs(workload, prompt_encoder):
    import torch
    from PIL import Image

    inputs = prompt_encoder.process_prompt(Image.open(workload.image_path), workload.prompt)
    return {name: torch.from_numpy(value) for name, value in inputs.items()}


@cache
def load_transformers(workload):
    import torch
    from transformers import AutoModelForImageTextToText

    torch.set_num_threads(workload.thread_count)
    return AutoModelForImageTextToText.from_pretrained(workload.baked, dtype=torch.float32)


def measure_transformers(workload):
    class TimestampStreamer(list):
        def put(self, tokens):
            self.append((time.perf_counter(), tokens.flatten()[-1].item()))

        def end(self):
            del self[0]  # the prompt

    model, prompt_encoder = load_transformers(workload), load_prompt_encoder(workload)
    streamer, start_time = TimestampStreamer(), time.perf_counter()
    model.generate(
        **encode_inputs(workload, prompt_encoder),
        max_new_tokens=workload.token_count,
        min_new_tokens=workload.token_count,
        streamer=streamer,
    )
    return summarize_tokens(start_time, streamer, prompt_encoder)


@cache
def load_traced(workload, directory):
    from bench.traced_export import TracedModel

    return TracedModel(directory, workload.baked, workload.thread_count)


def measure_traced(workload, directory):
    model, prompt_encoder = load_traced(workload, directory), load_prompt_encoder(workload)
    start_time = time.perf_counter()
    tokens = model.stream_tokens(encode_inputs(workload, prompt_encoder), workload.token_count)
    return summarize_tokens(start_time, [(time.perf_counter(), token) for token in tokens], prompt_encoder)


def measure_onnx(workload, directory, with_torch):
    model = load_onnx(workload, directory, with_torch)
    from cast_export.datasets.images import ImageFile
    from cast_export.dialogue import Decoding

    start_time = time.perf_counter()
    tokens = model.stream_tokens(
        ImageFile(workload.image_path), workload.prompt, Decoding(workload.token_count)
    )
    timed_tokens = [(time.perf_counter(), token) for token in tokens]
    assert len(timed_tokens) == workload.token_count
    return summarize_tokens(start_time, timed_tokens, model.prompt_encoder)


def summarize_tokens(start_time, timed_tokens, prompt_encoder):
    """Return the `GenerationTiming` of `timed_tokens`, which holds (timestamp, token id) pairs."""
    timestamps, tokens = zip(*timed_tokens, strict=True)
    text = prompt_encoder.tokenizer.decode(tokens)
    return GenerationTiming(
        timestamps[0] - start_time, timestamps[-1] - start_time, get_peak_memory_gb(), text
    )


@contextmanager
def start_worker(job, *arguments):
    with ProcessPoolExecutor(1) as pool:
        yield lambda: pool.submit(job, *arguments).result()


def prepare_runtime(name, workload, options):
    """Build the files of the runtime `name`, and return a context manager for its timing function."""
    match name.split(":"):
        case ["onnx" | "onnx-without-torch" as runtime, precision]:
            return start_worker(measure_onnx, workload, workload.build_export(precision), runtime == "onnx")
        case ["exporters", precision]:
            return start_worker(measure_traced, workload, workload.build_traced_export(precision))
        case ["llama.cpp", dtype]:
            directory = workload.build_artifact(
                f"gguf-{dtype}-{'split' if workload.splitting else 'unsplit'}",
                llama_cpp.convert_to_gguf,
                options.llama_converter,
                workload.baked,
                dtype,
                workload.splitting,
            )
            return llama_cpp.start_server(options.llama_server, directory, workload)
    return start_worker(measure_transformers, workload)


def print_timings(timings, token_count):
    """Print the medians of `timings`, a list of `GenerationTiming` by runtime, and ratios to `REFERENCE`."""
    medians = {
        name: (
            statistics.median(timing.first_token_seconds for timing in rounds),
            statistics.median(timing.total_seconds for timing in rounds),
        )
        for name, rounds in timings.items()
    }
    print_header("Runtime", "First token", "Sooner", "Tokens/s", "Total", "Faster", "Peak memory", "Text")
    for name, (first_token_seconds, total_seconds) in medians.items():
        print_row(
            name,
            f"{first_token_seconds:.2f} s",
            f"{medians[REFERENCE][0] / first_token_seconds:.2f}×",
            f"{(token_count - 1) / (total_seconds - first_token_seconds):.0f}",
            f"{total_seconds:.2f} s",
            f"{medians[REFERENCE][1] / total_seconds:.2f}×",
            f"{timings[name][-1].peak_memory_gb:.2f} GB",
            repr(timings[name][-1].text.strip()[:60]),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_workload_options(parser)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--runtimes", nargs="+", default=RUNTIMES, choices=RUNTIMES)
    parser.add_argument("--warm-up-rounds", type=int, default=1)
    parser.add_argument("--llama-server", default="llama-server", help="a build for this machine's processor")
    parser.add_argument(
        "--llama-converter", type=Path, help="convert_hf_to_gguf.py (default: skip llama.cpp)"
    )
    options = parser.parse_args()
    names = [name for name in options.runtimes if options.llama_converter or not name.startswith("llama.cpp")]
    with open_workload(options) as workload, ExitStack() as stack:
        runs = {
            name: stack.enter_context(prepare_runtime(name, workload, options))
            for name in (REFERENCE, *names)
        }
        rounds = [
            {name: run() for name, run in runs.items()}
            for _ in range(options.warm_up_rounds + options.rounds)
        ][options.warm_up_rounds :]
    print_timings({name: [timings[name] for timings in rounds] for name in runs}, workload.token_count)


if __name__ == "__main__":
    main()
