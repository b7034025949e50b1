"""Grid search over α and K, scored by yes/no accuracy."""

from itertools import product

import numpy as np

from cast_export.benchmarks import Pope
from cast_export.dialogue import Decoding
from cast_export.evaluation.runner import generate_cached
from cast_export.inference.generator import TorchGenerator
from cast_export.inference.model import Model
from cast_export.plan import Plan, resolve_top_k
from cast_export.schemas import GridResult
from cast_export.utils.progress import disable_progress, track_progress

ALPHAS = (0.25, 0.5, 1.0, 1.5, 2.0, 3.0)
HEAD_FRACTIONS = tuple(top_k / 1024 for top_k in (25, 50, 100, 150, 200, 300))


def measure_accuracy(model: Model, plan: Plan | None, questions: Pope) -> float:
    """Return the accuracy on `questions` in percent. A `plan` of None measures the base model.

    The prediction is the sign of the first token's yes margin, so each image takes one forward pass.
    """
    with disable_progress():
        completions = generate_cached(
            TorchGenerator("", model, plan), questions.make_requests(), Decoding(max_new_tokens=1)
        )
    predicted_yes = [(answer.yes_margin or 0) > 0 for answer in questions.collect_answers(completions)]
    return 100 * float(np.mean(predicted_yes == questions.present))


def search_grid(
    model: Model, plan: Plan, questions: Pope, layers: tuple[int, int] | None = None
) -> list[GridResult]:
    """Return the accuracy of the paper's recipe at each of `ALPHAS` × `HEAD_FRACTIONS`.

    Args:
        model: The base model.
        plan: Supplies the shifts and the head ranking.
        questions: The yes/no questions to score.
        layers: The inclusive range of layers to steer, by default all.
    """
    head_counts = dict.fromkeys(resolve_top_k(fraction, plan.strengths.size) for fraction in HEAD_FRACTIONS)
    return [
        GridResult(
            alpha=alpha,
            top_k=top_k,
            accuracy=measure_accuracy(model, plan.with_top_heads(alpha, top_k, layers), questions),
        )
        for alpha, top_k in track_progress(list(product(ALPHAS, head_counts)), "α × K grid", unit="plan")
    ]


def select_best_result(results: list[GridResult]) -> GridResult:
    """Return the most accurate of `results`. The smallest `alpha * top_k` breaks ties."""
    return max(results, key=lambda result: (result.accuracy, -result.alpha * result.top_k))
