"""Calibration and evaluation against stock transformers, in one process, at equal precision and threads.

cast-export runs the whole job from an empty cache. A baseline repeats one unit of work, so it is timed on a
sample of its units and scaled up; `--baseline-units` sets how many. Loading the model is not timed.
"""

import argparse
import random
import statistics
from functools import partial

from bench.measurement import MODELS, measure_call, print_header, print_row, run_isolated

SEED = 7  # mosaics that nothing was tuned on


class Workload:
    def __init__(self, options, image_count):
        import cast_export
        from cast_export.datasets import read_dataset

        splitting = {"do_image_splitting": options.splitting}
        self.model = cast_export.load(MODELS[options.model], processor_args=splitting)
        self.dataset = read_dataset(None, samples=max(2, round(image_count * options.scale)), seed=SEED)
        self.samples, self._baseline_unit_count = self.dataset.samples, options.baseline_units
        warm_up_image = read_dataset(None, samples=1, seed=SEED + 1).samples[0].image
        self.model.image_encoder.encode_uncached(warm_up_image)
        assert self.model.key  # reads every weight, as part of loading

    def make_random_plan(self):
        """Return a plan with random shifts and probe accuracies. No timing depends on its values."""
        import numpy as np

        from cast_export import Plan

        family, rng = self.model.family, np.random.default_rng(0)
        head_shape = (len(family.projections), family.head_count)
        return Plan(
            rng.normal(0, 0.05, (*head_shape, family.head_dim)), np.zeros(head_shape), rng.random(head_shape)
        ).with_top_heads()

    def estimate_baseline(self, job, units, unit_fraction=1):
        """Return the extrapolated seconds of `job` on all `units`, and its results on the sampled ones."""
        sampled_units = random.Random(0).sample(
            units, min(len(units), max(1, round(self._baseline_unit_count * unit_fraction)))
        )
        seconds, _, results = measure_call(lambda: {unit: job(*unit) for unit in sampled_units})
        return seconds * len(units) / len(sampled_units), results


def measure_calibration(options):
    import numpy as np

    from bench import baselines
    from cast_export.calibration.prompts import CAPTION_QUERIES
    from cast_export.calibration.shifts import compute_shift_costs, measure_shifts

    workload = Workload(options, 100)
    model, samples = workload.model, workload.samples
    search_samples = samples[: max(1, len(samples) // 10)]

    def run_calibration():
        costs = compute_shift_costs(model, search_samples, CAPTION_QUERIES, 0)
        return measure_shifts(model, samples, [min(costs, key=costs.get)])

    measurement = measure_call(run_calibration)
    prompts = [
        (sample.image, prompt) for sample in samples for prompt in (sample.question, CAPTION_QUERIES[0])
    ]
    prompts += [(sample.image, query) for sample in search_samples for query in CAPTION_QUERIES[1:]]
    seconds, _ = workload.estimate_baseline(
        lambda *unit: baselines.record_head_outputs(model, *unit), prompts
    )
    shape = measurement.result.shifts.shape
    features = np.random.default_rng(0).normal(size=(*shape[:2], len(samples), 2, shape[2]))
    features[..., 1, :] += 1
    seconds += measure_call(baselines.fit_probes, features).seconds
    return (
        f"Calibration: 16 queries on {len(search_samples)} images, {len(samples)} pairs, probes",
        seconds,
        measurement[:2],
        "",
    )


def measure_recording(options):
    from bench import baselines
    from cast_export.calibration.shifts import make_paired_requests
    from cast_export.inference.activations import record_activations

    workload = Workload(options, 16)
    model, query = workload.model, workload.model.family.caption_query
    measurement = measure_call(
        lambda: list(record_activations(model, make_paired_requests(workload.samples, [query], 0)))
    )
    units = [(sample.image, query) for sample in workload.samples]
    seconds, _ = workload.estimate_baseline(lambda *unit: baselines.record_head_outputs(model, *unit), units)
    return f"Recording a caption and a question, {len(units)} images", seconds, measurement[:2], ""


def compare_generation(workload, benchmark, plans, normalize, unit_fraction):
    """Return the baseline's seconds, cast-export's seconds and memory, and how many answers match."""
    from bench import baselines
    from cast_export.evaluation.runner import generate_cached
    from cast_export.inference.generator import TorchGenerator

    generators = [TorchGenerator("", workload.model, plan) for plan in plans]
    measurement = measure_call(
        lambda: [
            benchmark.collect_answers(
                generate_cached(generator, benchmark.make_requests(), benchmark.decoding)
            )
            for generator in generators
        ]
    )

    def generate_answer(generator_index, index):
        item = benchmark.items[index]
        with generators[generator_index].apply_steering():
            return baselines.generate_text(
                workload.model, item.image, item.prompt, benchmark.decoding.max_new_tokens
            )

    units = [
        (generator_index, index)
        for generator_index in range(len(generators))
        for index in range(len(benchmark.items))
    ]
    seconds, texts = workload.estimate_baseline(generate_answer, units, unit_fraction)
    match_count = sum(
        normalize(text) == normalize(measurement.result[generator_index][index].text)
        for (generator_index, index), text in texts.items()
    )
    return seconds, measurement[:2], f"{match_count} of {len(texts)}"


def measure_pope(options):
    from cast_export.benchmarks.tasks.pope import Pope, is_yes_answer
    from cast_export.datasets.questions import NEGATIVE_SAMPLINGS, make_object_questions

    workload = Workload(options, 16)
    benchmark = Pope.from_objects(
        {
            negative_sampling: make_object_questions(workload.samples, negative_sampling)
            for negative_sampling in NEGATIVE_SAMPLINGS
        }
    )
    label = f"POPE, base and steered, three splits, {len(benchmark.items)} questions"
    return label, *compare_generation(
        workload, benchmark, [None, workload.make_random_plan()], is_yes_answer, 1
    )


def measure_chair(options):
    from cast_export.benchmarks import Chair
    from cast_export.dialogue import Decoding

    workload = Workload(options, 32)
    benchmark = Chair(workload.samples)
    benchmark.decoding = Decoding(max_new_tokens=256)
    return f"CHAIR, {len(benchmark.items)} images, 256 tokens", *compare_generation(
        workload, benchmark, [None], str, 1 / 4
    )


def measure_grid(options):
    from bench import baselines
    from cast_export import steer
    from cast_export.calibration.grid_search import search_grid
    from cast_export.calibration.held_out import make_adversarial_pope
    from cast_export.datasets import Dataset

    workload = Workload(options, 8)
    model, plan, benchmark = (
        workload.model,
        workload.make_random_plan(),
        make_adversarial_pope(Dataset("mosaics", tuple(workload.samples), "model-labelled"), (), 0),
    )
    measurement = measure_call(search_grid, model, plan, benchmark)

    def generate_answer(grid_result, item):
        with steer(model, plan.with_top_heads(grid_result.alpha, grid_result.top_k)):
            return baselines.generate_text(model, item.image, item.prompt, benchmark.decoding.max_new_tokens)

    seconds, _ = workload.estimate_baseline(
        generate_answer,
        [(grid_result, item) for grid_result in measurement.result for item in benchmark.items],
    )
    return (
        f"α × K grid, {len(measurement.result)} cells, {len(benchmark.items)} questions",
        seconds,
        measurement[:2],
        "",
    )


def measure_baked_tokens(options):
    """Interleave the two models' decode steps, so that background load affects them equally."""
    import torch

    import cast_export
    from bench import baselines
    from bench.measurement import get_peak_memory_gb, make_temp_directory

    workload = Workload(options, 2)
    inputs = baselines.encode_inputs(workload.model, workload.samples[0].image, "Describe this image.")
    with make_temp_directory() as directory, torch.no_grad():
        cast_export.fold(MODELS[options.model], workload.make_random_plan(), directory)
        networks = [workload.model.network, cast_export.load(directory).network]
        caches = [network(**inputs, use_cache=True).cache for network in networks]
        token = inputs["input_ids"][:, -1:]
        steps = [
            [
                measure_call(partial(network, input_ids=token, cache=cache)).seconds
                for network, cache in zip(networks, caches, strict=True)
            ]
            for _ in range(128)
        ]
    base_seconds, baked_seconds = (128 * statistics.median(seconds) for seconds in zip(*steps, strict=True))
    return (
        "Baked model, 128 tokens in stock transformers",
        base_seconds,
        (baked_seconds, get_peak_memory_gb()),
        "",
    )


BENCHMARKS = {
    "calibration": measure_calibration,
    "recording": measure_recording,
    "pope": measure_pope,
    "chair": measure_chair,
    "grid": measure_grid,
    "baked_tokens": measure_baked_tokens,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*", default=list(BENCHMARKS), help=", ".join(BENCHMARKS))
    parser.add_argument("--model", choices=MODELS, default="256M")
    parser.add_argument("--splitting", action="store_true", help="leave image splitting on")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of images")
    parser.add_argument("--baseline-units", type=int, default=16)
    options = parser.parse_args()
    title = f"SmolVLM-{options.model}, splitting {'on' if options.splitting else 'off'}"
    print_header(title, "Baseline", "cast-export", "Faster by", "Peak memory", "Same answers")
    for name in options.work:
        label, baseline, (seconds, peak_memory_gb), agreement = run_isolated(BENCHMARKS[name], options)
        print_row(
            label,
            f"{baseline:.1f} s",
            f"{seconds:.1f} s",
            f"{baseline / seconds:.2f}×",
            f"{peak_memory_gb:.1f} GB",
            agreement,
        )


if __name__ == "__main__":
    main()
