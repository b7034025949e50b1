"""Calibration options. This module does not import torch, so an invalid option is rejected at once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, get_args

from cast_export.calibration.prompts import CAPTION_QUERIES
from cast_export.datasets.readers import read_text
from cast_export.dialogue import Decoding
from cast_export.errors import InputError
from cast_export.plan import make_layer_mask, require_scale, resolve_top_k

Recipe = Literal["paper", "fitted"]
QueryMode = Literal["fixed", "search", "ensemble"]
Probe = Literal["svm", "logistic"]


@dataclass(frozen=True)
class CaptionOptions:
    """The captions to fit and check."""

    prompts: str | Sequence[str] | None = None  # by default several prompts
    max_new_tokens: int | None = None

    def __post_init__(self) -> None:
        prompts = (self.prompts,) if isinstance(self.prompts, str) else tuple(self.prompts or ())
        if not all(prompt.strip() for prompt in prompts):
            raise InputError("prompt=TEXT is empty. Give the prompt that the model will be run with.")
        if self.max_new_tokens is not None and self.max_new_tokens < 1:
            raise InputError(f"max_new_tokens={self.max_new_tokens} is not usable. Give a count from 1 up.")
        object.__setattr__(self, "prompts", prompts or None)

    def get_prompts(self, family_query: str) -> tuple[str, ...]:
        """Return the user's prompts, or else `family_query` and other requests for a full description."""
        return tuple(self.prompts or (family_query, *(CAPTION_QUERIES[index] for index in (0, 1, 5, 10))))

    def get_decoding(self, default: Decoding) -> Decoding:
        """Return `default` with the user's token limit, if there is one."""
        return replace(default, max_new_tokens=self.max_new_tokens or default.max_new_tokens)


@dataclass(frozen=True)
class CalibrationOptions:
    recipe: Recipe | None = None  # by default fitted, unless `alpha`, `top_k` or `grid` is set
    alpha: float | None = None
    top_k: float | None = None
    grid: bool = False
    layers: tuple[int, int] | None = None
    probe: Probe = "svm"
    query: QueryMode | None = None  # by default the family's own query, or a search of the user's pool
    queries: str | Path | Sequence[str] | None = None  # a pool, or a file with one query per line
    caution: float | None = None
    scale: float = 1.0
    seed: int = 0
    captions: CaptionOptions = field(default_factory=CaptionOptions)

    def __post_init__(self) -> None:
        for name, literal_type in (("recipe", Recipe), ("query", QueryMode), ("probe", Probe)):
            if (value := getattr(self, name)) not in (None, *get_args(literal_type)):
                raise InputError(f"{name}={value} is unknown. Use {' or '.join(get_args(literal_type))}.")
        if self.recipe == "fitted" and self._has_paper_option:
            raise InputError("alpha=VALUE, top_k=COUNT and grid=True belong to recipe=paper. Leave them out.")
        if self.grid and (self.alpha is not None or self.top_k is not None):
            raise InputError("grid=True selects α and K itself. Leave out alpha=VALUE and top_k=COUNT.")
        if self.alpha is not None and not (math.isfinite(self.alpha) and self.alpha):
            raise InputError(f"alpha={self.alpha} is not usable. Give a finite number other than 0.")
        require_scale(self.scale)
        if self.caution is not None and not (self.is_fitted and 0 <= self.caution < math.inf):
            raise InputError(
                f"caution={self.caution} is not usable. It takes a finite number from 0 up, "
                "and belongs to recipe=fitted."
            )
        object.__setattr__(self, "queries", _read_query_pool(self.queries))
        if self.query == "fixed" and (query_count := len(self.get_query_pool(""))) > 1:
            raise InputError(
                f"query=fixed takes one query, and queries=POOL has {query_count}. "
                "Use query=search or query=ensemble."
            )

    @property
    def is_fitted(self) -> bool:
        return self.recipe == "fitted" or not (self.recipe or self._has_paper_option)

    def get_query_pool(self, family_query: str) -> tuple[str, ...]:
        """Return the caption queries to search or to ensemble. `family_query` is the default."""
        if self.queries:
            return tuple(map(str, self.queries))  # type: ignore[arg-type]
        return CAPTION_QUERIES if self.query in ("search", "ensemble") else (family_query,)

    def require_shape(self, layer_count: int, head_count: int) -> None:
        """Raise `InputError` if `top_k` or `layers` exceeds a model with `head_count` heads per layer."""
        if self.top_k is not None:
            resolve_top_k(self.top_k, layer_count * head_count)
        if self.layers is not None:
            make_layer_mask(self.layers, (layer_count, head_count))

    @property
    def _has_paper_option(self) -> bool:
        return self.alpha is not None or self.top_k is not None or self.grid


def _read_query_pool(queries: str | Path | Sequence[str] | None) -> tuple[str, ...] | None:
    if queries is None:
        return None
    lines = read_text(Path(queries)).splitlines() if isinstance(queries, str | Path) else queries
    if pool := tuple(dict.fromkeys(" ".join(line.split()) for line in lines if line.strip())):
        return pool
    raise InputError("queries=POOL holds no query. Write one caption query on each line.")
