"""Where an int8 request's time goes, beside this machine's matrix-product limits; and concurrent requests."""

import argparse
import json
import statistics
from collections import Counter
from functools import partial

import numpy as np
import onnxruntime as ort
from PIL import Image
from transformers import AutoConfig

from bench.measurement import make_temp_directory, measure_call, print_header, print_row
from bench.onnx_workload import add_workload_options, load_onnx, open_workload
from cast_export.datasets.images import ImageFile
from cast_export.dialogue import Decoding, Request
from cast_export.onnx import layout
from cast_export.onnx.batch import DecodeBatch
from cast_export.onnx.graphs.graph import write_graph
from cast_export.onnx.sessions import CPU, Provider, open_session

CONCURRENT_REQUEST_COUNT = 8
_PRODUCT_SHAPE = (1024, 768, 3072)  # rows, inner size and columns of the vision encoder's first MLP product
_OPERATOR_GROUPS = {
    "MatMulIntegerToFloat": "int8 products",
    "MultiHeadAttention": "float32 attention",
    "MatMul": "rotations",
}


def measure_median(job, round_count):
    return statistics.median(measure_call(job).seconds for _ in range(round_count))


def measure_product_rate(dtype, thread_count):
    """Return ONNX Runtime's best operations per second on one large product, in np.float32 or np.int8."""
    row_count, inner_size, column_count = _PRODUCT_SHAPE
    input_dtype, output_dtype = (np.uint8, np.int32) if dtype is np.int8 else (dtype, dtype)
    with make_temp_directory() as directory:
        with write_graph(directory / "product.onnx", "fp32", fused=False) as graph:
            y = graph.add_node(
                "MatMulInteger" if dtype is np.int8 else "MatMul",
                graph.add_input("x", input_dtype, row_count, inner_size),
                graph.add_weight(np.ones((inner_size, column_count), dtype)),
            )
            graph.add_output("y", y, output_dtype, row_count, column_count)
        session = open_session(directory / "product.onnx", Provider(CPU), thread_count)
        run = partial(session.run, None, {"x": np.ones((row_count, inner_size), input_dtype)})
        return 2 * np.prod(_PRODUCT_SHAPE) / min(measure_call(run).seconds for _ in range(30))


def profile_vision(graph_path, inputs, thread_count, round_count):
    """Return the median seconds of each operator group on the first tile of the processor's `inputs`."""
    feed = {
        "pixel_values": inputs["pixel_values"][:, :1],
        "pixel_attention_mask": inputs["pixel_attention_mask"][:, :1] > 0,
    }
    with make_temp_directory() as directory:
        options = ort.SessionOptions()
        options.intra_op_num_threads = thread_count
        options.enable_profiling, options.profile_file_prefix = True, str(directory / "profile")
        session = Provider(CPU).create_session(graph_path, options)
        for _ in range(1 + round_count):
            session.run(None, feed)
        events = json.loads((directory / session.end_profiling()).read_bytes())
    rounds = [Counter()]
    for event in events:
        if event["name"] == "model_run":
            rounds.append(Counter())
        elif event["cat"] == "Node" and event["args"]["op_name"] != "If":  # If includes its branch's time
            rounds[-1][_OPERATOR_GROUPS.get(event["args"]["op_name"], "other")] += event["dur"] / 1e6
    groups = (*_OPERATOR_GROUPS.values(), "other")
    return {group: statistics.median(seconds[group] for seconds in rounds[1:-1]) for group in groups}


def print_vision_profile(workload, model, inputs, round_count):
    config = AutoConfig.from_pretrained(workload.baked).vision_config
    width, patch_count = config.hidden_size, (config.image_size // config.patch_size) ** 2
    token_count = config.num_hidden_layers * patch_count
    operation_counts = {
        "int8 products": (token_count * 4 * width * (2 * width + config.intermediate_size), np.int8),
        "float32 attention": (token_count * 4 * width * patch_count, np.float32),
    }
    graph_path = model.engine.graph_paths[layout.VISION]
    print_header("Vision encoder, one tile", "Time", "Operations", "Limit", "Time at the limit")
    for group, seconds in profile_vision(graph_path, inputs, workload.thread_count, round_count).items():
        cells = ("", "", "")
        if group in operation_counts:
            operation_count, dtype = operation_counts[group]
            rate = measure_product_rate(dtype, workload.thread_count)
            cells = (
                f"{operation_count / 1e9:.0f} G",
                f"{rate / 1e9:.0f} G/s",
                f"{operation_count / rate:.3f} s",
            )
        print_row(group, f"{seconds:.3f} s", *cells)


def print_stages(workload, model, process_inputs, round_count):
    engine, inputs = model.engine, process_inputs()
    mask = inputs["attention_mask"]
    token_inputs = engine.make_prompt_inputs(inputs["input_ids"], mask, engine.encode_images(inputs))
    prefill = partial(engine.prefill, token_inputs, mask)
    state = prefill()
    stages = {
        "processor": process_inputs,
        f"vision encoder, tile count {inputs['pixel_values'].shape[1]}": partial(
            engine.encode_images, inputs
        ),
        f"prefill, {mask.size} tokens": prefill,
    }
    print_header("Stage", "Time")
    for name, job in stages.items():
        print_row(name, f"{measure_median(job, round_count):.3f} s")
    for row_count in (1, CONCURRENT_REQUEST_COUNT):
        step = partial(DecodeBatch(engine, [state] * row_count).decode_step, [0] * row_count)
        print_row(
            f"decode step, batch of {row_count}", f"{measure_median(step, workload.token_count) * 1e3:.1f} ms"
        )


def print_throughput(workload, model, round_count):
    """Time `respond` on one request and on several, each with its own image."""
    print_header("Concurrent requests", "Time", "Tokens/s", "Throughput")
    with make_temp_directory() as directory:
        paths = [directory / f"{index}.png" for index in range(CONCURRENT_REQUEST_COUNT)]
        for index, path in enumerate(paths):
            Image.open(workload.image_path).rotate(index).save(path)
        requests = [Request(ImageFile(path), (workload.prompt,)) for path in paths]

        def complete_requests(request_count):
            return list(model.respond(requests[:request_count], Decoding(workload.token_count)))

        rates = {}
        for request_count in (1, len(requests)):
            seconds = measure_median(partial(complete_requests, request_count), round_count)
            rate = rates[request_count] = request_count * workload.token_count / seconds
            print_row(request_count, f"{seconds:.2f} s", f"{rate:.1f}", f"{rate / rates[1]:.2f}×")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    sections = ("vision", "stages", "throughput")
    parser.add_argument("sections", nargs="*", choices=sections, help="default: all")
    add_workload_options(parser)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    sections = options.sections or sections
    with open_workload(options) as workload:
        model = load_onnx(workload, workload.build_export("int8"))
        process_inputs = partial(
            model.prompt_encoder.process_prompt, Image.open(workload.image_path), workload.prompt
        )
        if "vision" in sections:
            print_vision_profile(workload, model, process_inputs(), options.rounds)
        if "stages" in sections:
            print_stages(workload, model, process_inputs, options.rounds)
        if "throughput" in sections:
            print_throughput(workload, model, options.rounds)


if __name__ == "__main__":
    main()
