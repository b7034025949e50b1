"""The paper's calibration: select the caption query, measure the shifts and probe the heads."""

import tempfile
from collections.abc import Sequence

import numpy as np
import torch

from cast_export.calibration.probing import probe_heads
from cast_export.calibration.prompts import select_question
from cast_export.datasets import Sample
from cast_export.dialogue import Request
from cast_export.inference.activations import record_activations
from cast_export.inference.model import Model
from cast_export.plan import Plan
from cast_export.utils.cache import get_cache_directory, translate_cache_errors

SEARCH_IMAGE_COUNT = 100


def make_paired_requests(samples: Sequence[Sample], queries: Sequence[str], seed: int) -> list[Request]:
    """Return one request per sample: its question, selected with `seed`, then the caption `queries`."""
    return [Request(sample.image, (select_question(sample, seed), *queries)) for sample in samples]


def compute_shift_costs(
    model: Model, samples: Sequence[Sample], pool: Sequence[str], seed: int
) -> dict[str, float]:
    """Return the shift cost of each query in `pool`, averaged over `samples` and heads.

    The cost is the absolute difference in image attention fraction between the query and the sample's
    question, which is selected with `seed`.
    """
    requests = make_paired_requests(samples, pool, seed)
    total = torch.zeros(len(pool))
    for question, *captions in record_activations(model, requests, "Searching queries"):
        total += torch.stack(
            [
                (caption.image_attention_fraction - question.image_attention_fraction).abs().mean()
                for caption in captions
            ]
        )
    return dict(zip(pool, (total / len(requests)).tolist(), strict=True))


def measure_shifts(
    model: Model, samples: Sequence[Sample], queries: Sequence[str], probe: str = "svm", seed: int = 0
) -> Plan:
    """Return a plan with shifts and probe scores, whose strengths are all zero.

    Args:
        model: The base model.
        samples: The calibration samples.
        queries: Caption queries. The shifts are averaged over them.
        probe: "svm" or "logistic".
        seed: Seeds the questions and the probes' folds.
    """
    shape = (len(model.projections), model.family.head_count, model.family.head_dim)
    total = torch.zeros(shape, dtype=torch.float64)
    # A 7B model's ensemble has 9 GB of features, so they are memory-mapped.
    with translate_cache_errors(), tempfile.TemporaryFile(dir=get_cache_directory("scratch")) as file:
        for prompt_activations in record_activations(model, make_paired_requests(samples, queries, seed)):
            question, *captions = prompt_activations
            total += torch.stack([caption.head_output for caption in captions]).mean(0) - question.head_output
            file.write(
                torch.stack([activations.image_only_output for activations in prompt_activations])
                .numpy()
                .data
            )
        file.flush()
        features = np.memmap(file, np.float32, "r", shape=(len(samples), 1 + len(queries), *shape))
    image_keys = [sample.image.key for sample in samples]
    accuracy, margin = probe_heads(features.transpose(2, 3, 0, 1, 4), image_keys, probe, seed)
    return Plan((total / len(samples)).float().numpy(), np.zeros_like(accuracy), accuracy, margin)
