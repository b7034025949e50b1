"""The recorder's memory and the probes' time at the paper's size, from synthetic activations."""

import time
from types import SimpleNamespace
from unittest.mock import patch

from bench.measurement import get_peak_memory_gb, measure_call, print_header, print_row, run_isolated

LAYER_COUNT, HEAD_COUNT, HEAD_DIM, PAIR_COUNT = 32, 32, 128, 1000


def measure_calibration():
    import psutil
    import torch

    from bench import baselines
    from cast_export.calibration import shifts
    from cast_export.datasets import Sample
    from cast_export.inference.activations import HeadActivations

    shape, measurements = (LAYER_COUNT, HEAD_COUNT, HEAD_DIM), {}
    separation = (
        torch.randn(shape) * torch.rand(LAYER_COUNT, HEAD_COUNT, 1) * 0.5
    )  # from inseparable to fully separable

    def record_activations(_model, requests):
        for _ in requests:
            outputs = torch.randn(shape), torch.randn(shape) + separation
            yield [HeadActivations(output, output, output[..., 0], output[0, 0]) for output in outputs]
        measurements["recorded"] = psutil.Process().memory_info().rss / 1e9

    def probe_heads(features, *arguments):
        start_time = time.perf_counter()
        scores = original_probe_heads(features, *arguments)
        measurements["probes"] = time.perf_counter() - start_time
        measurements["peak"] = get_peak_memory_gb()
        measurements["serial"] = measure_call(baselines.fit_probes, features[:4]).seconds * LAYER_COUNT / 4
        return scores

    model = SimpleNamespace(
        projections=[None] * LAYER_COUNT, family=SimpleNamespace(head_count=HEAD_COUNT, head_dim=HEAD_DIM)
    )
    samples = [Sample(SimpleNamespace(key=str(index)), "?") for index in range(PAIR_COUNT)]
    original_probe_heads, initial_memory_gb = shifts.probe_heads, psutil.Process().memory_info().rss / 1e9
    with patch.multiple(shifts, record_activations=record_activations, probe_heads=probe_heads):
        shifts.measure_shifts(model, samples, ["caption"])
    return (
        measurements["recorded"] - initial_memory_gb,
        measurements["peak"] - initial_memory_gb,
        measurements["probes"],
        measurements["serial"],
    )


def main():
    print_header("Memory added by recording", "and by probing", "Probes", "Serial probes")
    print_row("{:.2f} GB | {:.2f} GB | {:.0f} s | {:.0f} s".format(*run_isolated(measure_calibration)))


if __name__ == "__main__":
    main()
