"""Train one linear probe per head to classify caption queries against questions, by image-only output."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import sklearn
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.svm import LinearSVC
from threadpoolctl import threadpool_limits

from cast_export.errors import InputError
from cast_export.plan import Float32Array
from cast_export.utils import distributed
from cast_export.utils.progress import track_progress

FOLD_COUNT = 3


def probe_heads(
    features: Float32Array, image_keys: list[str], probe: str = "svm", seed: int = 0
) -> tuple[Float32Array, Float32Array]:
    """Return each head's cross-validated accuracy and margin, each of shape [layer_count, head_count].

    Args:
        features: Shape [layer_count, head_count, sample_count, prompt_count, head_dim]. A sample's first
            prompt is its question, and the others are caption queries.
        image_keys: Each sample's image. All samples of an image are in one fold.
        probe: "svm" or "logistic".
        seed: Seeds the fold assignment.
    """
    layer_count, head_count, _, prompt_count, _ = features.shape
    _, image_indices = np.unique(image_keys, return_inverse=True)
    if image_indices.max() < 1:
        raise InputError("Probing needs at least two different images. Give more, or raise samples=COUNT.")
    fold_ids = np.random.default_rng(seed).permutation(image_indices.max() + 1)[image_indices] % FOLD_COUNT
    is_caption = np.tile(np.arange(prompt_count) > 0, len(image_keys))

    def score_head(head_index: int) -> tuple[float, float]:
        rows = features[divmod(head_index, head_count)].reshape(len(is_caption), -1)
        return cross_validate_probe(rows, is_caption, np.repeat(fold_ids, prompt_count), probe)

    local_heads = distributed.shard_items(range(layer_count * head_count))
    with threadpool_limits(1), ThreadPoolExecutor(os.cpu_count()) as executor:
        scores = distributed.gather_shards(
            list(track_progress(executor.map(score_head, local_heads), "Probing", len(local_heads), "head"))
        )
    accuracy, margin = np.array(scores, dtype=np.float32).T.reshape(2, layer_count, head_count)
    return accuracy, margin


def cross_validate_probe(
    rows: Float32Array, is_caption: NDArray[np.bool_], fold_ids: NDArray[np.intp], probe: str
) -> tuple[float, float]:
    """Return the accuracy and the mean signed distance from the decision boundary, both class-balanced.

    Args:
        rows: Features, shape [row_count, head_dim].
        is_caption: Class labels, shape [row_count].
        fold_ids: Each row's fold, shape [row_count].
        probe: "svm" or "logistic".
    """
    distances = np.zeros(len(rows))
    weights = 0.5 / np.where(is_caption, is_caption.mean(), 1 - is_caption.mean())
    with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
        for fold in np.unique(fold_ids):
            is_held_out = fold_ids == fold
            train_rows = rows[~is_held_out]
            # Head scales differ by a factor of 1,000, so a single C suits all only after standardization.
            scaled = (rows - train_rows.mean(0)) / np.maximum(train_rows.std(0), 1e-12).astype(np.float64)
            classifier = _make_classifier(probe).fit(
                scaled[~is_held_out], is_caption[~is_held_out], weights[~is_held_out]
            )
            normal = classifier.coef_[0]
            distances[is_held_out] = (scaled[is_held_out] @ normal + classifier.intercept_) / (
                np.linalg.norm(normal) or 1
            )
    accuracy = np.average((distances > 0) == is_caption, weights=weights)
    return float(accuracy), float(np.average(np.where(is_caption, distances, -distances), weights=weights))


def _make_classifier(probe: str) -> Any:
    if probe == "logistic":
        return LogisticRegression(solver="newton-cholesky", tol=1e-3)
    return LinearSVC(dual=False, tol=1e-3)  # the primal solver uses no RNG, so it is thread-safe
