"""Cluster bootstrap. Each statistic is computed for all resamples at once."""

from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

# Shape [1 + resample_count]: the observed value, then the value in each resample.
type BootstrapSamples = NDArray[np.float64]


class ClusterBootstrap:
    """Resamples whole clusters (images) with replacement. Variants share one, which pairs the comparison.

    Every array argument of its methods has shape [item_count]. A `mask` is boolean and selects the items
    that a statistic is computed on; None selects all.
    """

    def __init__(self, cluster_ids: Sequence[Hashable], resample_count: int) -> None:
        indices: dict[Hashable, int] = {}
        self._cluster_indices = np.array([indices.setdefault(key, len(indices)) for key in cluster_ids])
        cluster_count = len(indices)
        self._weights = np.ones((resample_count + 1, cluster_count))
        if resample_count:
            resamples = np.random.default_rng(0).integers(cluster_count, size=(resample_count, cluster_count))
            for row, resample in enumerate(resamples, 1):
                self._weights[row] = np.bincount(resample, minlength=cluster_count)

    def count_clusters(self, mask: ArrayLike | None = None) -> int:
        """Return the count of clusters that have an item in `mask`."""
        indices = self._cluster_indices if mask is None else self._cluster_indices[np.asarray(mask, bool)]
        return len(np.unique(indices))

    def compute_sum(self, values: ArrayLike) -> BootstrapSamples:
        """Return the sum of `values`."""
        return self._weights @ np.bincount(self._cluster_indices, np.asarray(values, dtype=float))

    def compute_mean(self, values: ArrayLike, mask: ArrayLike | None = None) -> BootstrapSamples:
        """Return the mean of `values` over `mask`, or NaN where `mask` selects no item."""
        weights = np.ones(len(self._cluster_indices)) if mask is None else np.asarray(mask, dtype=float)
        return divide_or_nan(self.compute_sum(np.asarray(values) * weights), self.compute_sum(weights))

    def compute_percent(self, values: ArrayLike, mask: ArrayLike | None = None) -> BootstrapSamples:
        """Return 100 times the mean of `values` over `mask`."""
        return 100 * self.compute_mean(values, mask)

    def compute_group_accuracy(
        self, is_correct: ArrayLike, group_ids: Sequence[Hashable], mask: ArrayLike | None = None
    ) -> BootstrapSamples:
        """Return the percentage of groups whose items are all correct.

        Args:
            is_correct: Whether each item is correct, shape [item_count].
            group_ids: Each item's group. A group must lie within one cluster.
            mask: Selects the groups by their first item, shape [item_count].
        """
        first_indices: dict[Hashable, int] = {}
        groups = np.array([first_indices.setdefault(key, index) for index, key in enumerate(group_ids)])
        error_counts = np.bincount(groups, ~np.asarray(is_correct, bool), len(groups))
        is_first = groups == np.arange(len(groups))
        return self.compute_percent(
            error_counts == 0, is_first if mask is None else is_first & np.asarray(mask)
        )

    def compute_auc(
        self, scores: NDArray[np.float64], is_positive: NDArray[np.bool_], strata: Sequence[NDArray[np.bool_]]
    ) -> BootstrapSamples:
        """Return the percentage of same-stratum pairs in which the positive outscores the negative.

        Strata are weighted as in van Elteren's test, so that one large class does not dominate.

        Args:
            scores: Each item's score, shape [item_count]. A tie counts as half.
            is_positive: Each item's label, shape [item_count].
            strata: One mask per stratum, each of shape [item_count].
        """
        concordant_weight, pair_weight = np.zeros((2, len(self._weights)))
        for stratum in strata:
            positives, negatives = (
                np.flatnonzero(stratum & is_positive),
                np.flatnonzero(stratum & ~is_positive),
            )
            negatives = negatives[np.argsort(scores[negatives])]
            cumulative_counts = np.zeros((len(self._weights), len(negatives) + 1))
            np.cumsum(
                self._weights[:, self._cluster_indices[negatives]], axis=1, out=cumulative_counts[:, 1:]
            )
            doubled_ranks = sum(
                cumulative_counts[:, np.searchsorted(scores[negatives], scores[positives], side)]
                for side in ("left", "right")
            )
            weights = self._weights[:, self._cluster_indices[positives]]
            positive_count, negative_count = weights.sum(axis=1), cumulative_counts[:, -1]
            normalizer = positive_count + negative_count + 1
            concordant_weight += (weights * doubled_ranks).sum(axis=1) / 2 / normalizer
            pair_weight += positive_count * negative_count / normalizer
        return 100 * divide_or_nan(concordant_weight, pair_weight)


def divide_or_nan(numerator: BootstrapSamples, denominator: BootstrapSamples) -> BootstrapSamples:
    """Divide two arrays of shape [1 + resample_count], with NaN where `denominator` is zero."""
    return np.divide(numerator, denominator, out=np.full_like(numerator, np.nan), where=denominator != 0)
