"""The error of each quantized export: next-token distributions along transformers' float32 completions."""

import argparse
from collections import defaultdict

import numpy as np
import torch
from PIL import Image
from skimage import data

from bench.measurement import print_header, print_row
from bench.onnx_generation import load_prompt_encoder, load_traced, load_transformers
from bench.onnx_workload import add_workload_options, load_onnx, open_workload

IMAGE_LOADERS = (data.chelsea, data.astronaut, data.coffee, data.rocket)


def compute_log_probs(workload, image):
    """Return teacher-forced log-probabilities, [token_count, vocab_size], by runtime."""
    arrays = load_prompt_encoder(workload).process_prompt(image, workload.prompt)
    inputs = {name: torch.from_numpy(value) for name, value in arrays.items()}
    reference = load_transformers(workload).generate(
        **inputs, max_new_tokens=workload.token_count, output_logits=True, return_dict_in_generate=True
    )
    tokens = reference.sequences[0, inputs["input_ids"].shape[1] : -1].tolist()
    logits = {"transformers": torch.cat(reference.logits)}
    for precision in ("int8", "int4"):
        model = load_onnx(workload, workload.build_export(precision))
        logits[f"onnx:{precision}"] = torch.from_numpy(model.compute_logits(arrays, np.array([tokens]))[0])
    traced = load_traced(workload, workload.build_traced_export("int8"))
    logits["exporters:int8"] = torch.stack([traced.prefill(inputs), *map(traced.decode_step, tokens)])
    return {name: values.log_softmax(-1) for name, values in logits.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_workload_options(parser)
    chunks = defaultdict(list)
    with open_workload(parser.parse_args()) as workload:
        for load_image in IMAGE_LOADERS:
            for name, log_probs in compute_log_probs(workload, Image.fromarray(load_image())).items():
                chunks[name].append(log_probs)
    expected = torch.cat(chunks.pop("transformers"))
    print_header(f"Runtime, {len(expected)} tokens", "KL divergence", "Same top token")
    for name, log_probs in chunks.items():
        actual = torch.cat(log_probs)
        kl_divergence = torch.nn.functional.kl_div(actual, expected, reduction="batchmean", log_target=True)
        agreement = (actual.argmax(-1) == expected.argmax(-1)).float().mean()
        print_row(name, f"{kl_divergence:.4f}", f"{agreement:.1%}")


if __name__ == "__main__":
    main()
