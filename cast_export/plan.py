"""The steering plan and its file format."""

import hashlib
import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from cast_export.errors import InputError
from cast_export.schemas import FailedCheck, PlanMetadata
from cast_export.staging import stage_file

FORMAT_VERSION = 1
PAPER_ALPHA = 1.5
PAPER_HEAD_FRACTION = 100 / 1024
SIGNATURE_WIDTH = 8

type Float32Array = NDArray[np.float32]
_TENSOR_NAMES = ("shifts", "strengths", "probe_accuracy", "probe_margin", "gates", "caption_shifts")


def compute_weight_signature(first_rows: Iterable[ArrayLike]) -> list[list[float]]:
    """Return weights that identify a model regardless of its name or files: [layer_count, SIGNATURE_WIDTH].

    Args:
        first_rows: Row 0 of each layer's output projection, shape [head_count * head_dim].
    """
    return [np.asarray(row, dtype=np.float32)[:SIGNATURE_WIDTH].tolist() for row in first_rows]


@dataclass(frozen=True, eq=False)
class Plan:
    """Head h of attention layer l gets `strengths[l, h] * shifts[l, h]` added to its output.

    Args:
        shifts: Steering vectors, shape [layer_count, head_count, head_dim].
        strengths: Their multipliers, shape [layer_count, head_count].
        probe_accuracy: Accuracy of each head's probe, shape [layer_count, head_count].
        probe_margin: Held-out margin of each head's probe, in the same shape.
        metadata: Any JSON object. `PlanMetadata` lists the keys that cast-export reads.
        gates: For the weight route and the LoRA, vectors whose product with each output projection's input
            is about 1, shape [layer_count, head_count * head_dim].
        caption_shifts: CAST's measured shifts, if `shifts` holds trained directions. In the same shape.
    """

    shifts: Float32Array
    strengths: Float32Array
    probe_accuracy: Float32Array | None = None
    probe_margin: Float32Array | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    gates: Float32Array | None = None
    caption_shifts: Float32Array | None = None

    def __post_init__(self) -> None:
        for name, tensor in self._get_tensors().items():
            object.__setattr__(self, name, np.ascontiguousarray(tensor, dtype=np.float32))
        if self.shifts.ndim != 3 or not self.shifts.size:
            raise InputError(
                f"The plan's shifts have shape {list(self.shifts.shape)}. "
                "Give them the shape [layers, heads, head_dim]."
            )
        for name, tensor in self._get_tensors().items():
            axes, shape = "layers, heads", self.shifts.shape[:2]
            if name == "gates":
                axes, shape = "layers, heads * head_dim", (len(self.shifts), self.shifts[0].size)
            elif name.endswith("shifts"):
                axes, shape = "layers, heads, head_dim", self.shifts.shape
            if tensor.shape != shape:
                raise InputError(
                    f"The plan's {name} has shape {list(tensor.shape)}. "
                    f"Give it the shape [{axes}], here {list(shape)}."
                )
            if not np.isfinite(tensor).all():
                raise InputError(
                    f"The plan's {name} holds NaN or infinity. Calibrate again with dtype='float32'."
                )
        # The tensors may have been edited after the measurement, in Python or in the file.
        # This does not use `info`, so that a plan with any metadata loads.
        effect = self.metadata.get("effect", {})
        if effect.get("plan", self.key) != self.key or effect.get("gates") not in (None, self.gates_key):
            object.__setattr__(self, "metadata", self._omit_metadata("effect"))

    @property
    def info(self) -> PlanMetadata:
        """A typed, read-only view of `metadata`."""
        return PlanMetadata.from_dict(self.metadata, "The plan's metadata")

    @property
    def offsets(self) -> Float32Array:
        """The addend of each output projection's input, shape [layer_count, head_count * head_dim]."""
        return (self.strengths[..., None] * self.shifts).reshape(len(self.shifts), -1)

    @property
    def measured_shifts(self) -> Float32Array:
        """CAST's shifts under either recipe, shape [layer_count, head_count, head_dim]."""
        return self.shifts if self.caption_shifts is None else self.caption_shifts

    @property
    def key(self) -> str:
        """A digest of the steering: plans with equal keys give equal outputs."""
        return hashlib.sha256(self.offsets.data).hexdigest()[:32]

    @property
    def gates_key(self) -> str | None:
        """A digest of the gates, or None if there are none."""
        return None if self.gates is None else hashlib.sha256(self.gates.data).hexdigest()[:32]

    def require_gates(self) -> Float32Array:
        if self.gates is None:
            raise InputError(
                "The plan has no gates, which the weight route and the LoRA need. "
                "Give it to `bake` as plan=FILE, which adds them."
            )
        return self.gates

    @property
    def steered_head_count(self) -> int:
        return int(np.count_nonzero(self.strengths))

    @property
    def processor_args(self) -> dict[str, Any]:
        """The processor settings that the plan was calibrated with."""
        return self.info.processor_args

    @property
    def regressions(self) -> list[str]:
        """The regressions measured for this steering or, if it is unmeasured, for a weaker form of it."""
        info = self.info
        if info.validation is not None:
            return list(info.validation.regressions)
        for failed_check in info.failed_checks:
            if self._is_at_least(np.asarray(failed_check.strengths, np.float32)):
                return list(failed_check.regressions)
        return []

    def _is_at_least(self, strengths: Float32Array) -> bool:
        """Return whether the steering's norm is at least that under `strengths`, and it is not opposed to it.

        Args:
            strengths: Shape [layer_count, head_count].
        """
        if strengths.shape != self.strengths.shape:
            return False
        shift_norms = np.linalg.norm(self.shifts.astype(np.float64), axis=-1)
        actual, reference = self.strengths * shift_norms, strengths * shift_norms
        is_aligned = np.vdot(actual, reference) > 0
        return bool(is_aligned and np.linalg.norm(actual) >= (1 - 1e-6) * np.linalg.norm(reference))

    def rank_heads(self) -> NDArray[np.intp]:
        """Return flat head indices by descending `probe_accuracy`; `probe_margin` breaks ties."""
        if self.probe_accuracy is None:
            raise InputError("This plan has no probe accuracies. Make one with `cast-export calibrate`.")
        margin = self.probe_accuracy if self.probe_margin is None else self.probe_margin
        return np.lexsort((-margin.ravel(), -self.probe_accuracy.ravel()))

    def with_top_heads(
        self,
        alpha: float = PAPER_ALPHA,
        top_k: float = PAPER_HEAD_FRACTION,
        layers: tuple[int, int] | None = None,
    ) -> Plan:
        """Return the plan under the paper's recipe: one strength on the heads with the best probes.

        Args:
            alpha: The strength of each selected head.
            top_k: The number of heads or, if below 1, their fraction of all heads.
            layers: The first and last layer to select from, inclusive. By default all layers.
        """
        ranked_indices = self.rank_heads()
        selected_count = resolve_top_k(top_k, self.strengths.size)
        if layers is not None:
            ranked_indices = ranked_indices[
                make_layer_mask(layers, self.strengths.shape).ravel()[ranked_indices]
            ]
        strengths = np.zeros_like(self.strengths)
        strengths.flat[ranked_indices[:selected_count]] = alpha
        return self._restore_shifts().with_strengths(
            strengths, recipe="paper", alpha=alpha, top_k=selected_count, layers=layers
        )

    def _restore_shifts(self) -> Plan:
        if self.caption_shifts is None:
            return self
        return replace(self.without_effect(), shifts=self.caption_shifts, caption_shifts=None)

    def with_vectors(self, vectors: Float32Array, **recipe_fields: Any) -> Plan:
        """Return the plan that adds `vectors` to the head outputs.

        Each direction takes the norm of the head's measured shift, and the sign that agrees with it, so that
        strengths are comparable between the recipes.

        Args:
            vectors: Shape [layer_count, head_count, head_dim].
            recipe_fields: The new `metadata["recipe"]`.
        """
        measured = self.measured_shifts
        shift_norms, signs = np.linalg.norm(measured, axis=-1), np.copysign(1, np.vecdot(vectors, measured))
        strengths = signs * np.linalg.norm(vectors, axis=-1) / np.where(shift_norms, shift_norms, 1)
        divisors = strengths[..., None]
        shifts = np.divide(vectors, divisors, out=measured.copy(), where=divisors != 0)
        plan = replace(self.without_effect(), shifts=shifts, caption_shifts=measured)
        return plan.with_strengths(strengths, **recipe_fields)

    def with_strengths(self, strengths: Float32Array, **recipe_fields: Any) -> Plan:
        """Return the plan with other strengths. The measured effect is kept only if they are equal.

        Args:
            strengths: Shape [layer_count, head_count].
            recipe_fields: The new `metadata["recipe"]`.
        """
        plan = self if np.array_equal(strengths, self.strengths) else self.without_effect()
        return replace(plan, strengths=strengths).with_metadata(recipe=recipe_fields)

    def with_scale(self, scale: float) -> Plan:
        """Return the plan with its steering multiplied by `scale`."""
        require_scale(scale)
        recipe, recipe_fields = self.info.recipe, dict(self.metadata.get("recipe", {}))
        if scale != 1 and recipe.alpha is not None:
            recipe_fields["alpha"] = recipe.alpha * scale
        elif scale != 1:
            recipe_fields["scale"] = recipe.scale * scale
        return self.with_strengths(self.strengths * np.float32(scale), **recipe_fields)

    def with_effect(self, effect: dict[str, Any]) -> Plan:
        """Return the plan with `effect`, a `ValidationResult`. A failed check is also recorded separately."""
        return self.with_metadata(effect=effect)._record_failed_check()

    def _record_failed_check(self) -> Plan:
        info = self.info
        if info.validation is None or not info.validation.regressions:
            return self
        failed_check = FailedCheck(strengths=self.strengths.tolist(), regressions=info.validation.regressions)
        if failed_check in info.failed_checks:
            return self
        return self.with_metadata(stopped=[check.to_dict() for check in (*info.failed_checks, failed_check)])

    def without_effect(self) -> Plan:
        """Return the plan without its measured effect. A failed check stays recorded."""
        return self._record_failed_check().without_metadata("effect")

    def without_metadata(self, *keys: str) -> Plan:
        return replace(self, metadata=self._omit_metadata(*keys))

    def _omit_metadata(self, *keys: str) -> dict[str, Any]:
        return {key: value for key, value in self.metadata.items() if key not in keys}

    def with_metadata(self, **entries: Any) -> Plan:
        return replace(self, metadata=self.metadata | entries)

    def require_shape(self, layer_count: int, head_count: int, head_dim: int) -> None:
        if self.shifts.shape != (layer_count, head_count, head_dim):
            raise InputError(
                f"The plan is for another model: its [layers, heads, head_dim] is "
                f"{list(self.shifts.shape)} and the model's is {[layer_count, head_count, head_dim]}. "
                "Calibrate a plan for this model."
            )

    def require_weights(self, signature: list[list[float]]) -> None:
        """Raise `InputError` unless `signature` (see `compute_weight_signature`) equals the stored one."""
        # This does not use `info`, because `steer` calls it for every completion.
        expected = self.metadata.get("weight_signature")
        # The tolerance is bfloat16's rounding, so a copy in another precision is the same model.
        if expected is not None and not np.allclose(signature, expected, rtol=2**-7, atol=1e-7):
            raise self.make_mismatch_error()

    def make_mismatch_error(self) -> InputError:
        name = base.name if (base := self.info.base) else "another model"
        return InputError(
            f"The plan is for another model: it was calibrated on {name}, whose weights differ from these. "
            "Calibrate a plan for this model, or measure this one on it by passing plan=PLAN to `bake`."
        )

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write the plan to `path` atomically. `overwrite` replaces an existing plan, and no other file."""
        with stage_file(path, overwrite=overwrite, is_replaceable=is_plan_file) as staged_path:
            self.write(staged_path)

    def write(self, path: Path) -> None:
        """Write directly to `path`, which must already be staged."""
        header = {"format_version": str(FORMAT_VERSION), "cast": json.dumps(self.metadata)}
        # `save_file` would leave the file readable by its owner only.
        path.write_bytes(save(self._get_tensors(), header))

    @classmethod
    def load(cls, path: str | Path) -> Plan:
        """Read the safetensors file at `path`. Only `shifts` and `strengths` are required."""
        try:
            with safe_open(path, framework="numpy") as file:
                header = file.metadata() or {}
                if int(header.get("format_version", FORMAT_VERSION)) > FORMAT_VERSION:
                    raise InputError(
                        f"{path} is in plan format {header['format_version']}, newer than format "
                        f"{FORMAT_VERSION}. Upgrade cast-export to open it."
                    )
                tensors = {name: file.get_tensor(name) for name in _TENSOR_NAMES if name in file.keys()}  # noqa: SIM118
                metadata = dict(json.loads(header.get("cast", "{}")))
        except (OSError, SafetensorError, ValueError, TypeError) as error:
            raise InputError(
                f"Cannot read the plan {path}: {error}. "
                "Give a safetensors file with float32 `shifts` and `strengths`."
            ) from error
        if missing_names := {"shifts", "strengths"} - tensors.keys():
            raise InputError(
                f"{path} is not a plan: it has no {' or '.join(sorted(missing_names))} tensor. "
                "Make one with `cast-export calibrate`."
            )
        return cls(**tensors, metadata=metadata)

    def _get_tensors(self) -> dict[str, Float32Array]:
        return {name: getattr(self, name) for name in _TENSOR_NAMES if getattr(self, name) is not None}


def resolve_plan(plan: Plan | str | Path) -> Plan:
    return plan if isinstance(plan, Plan) else Plan.load(plan)


def is_plan_file(path: Path) -> bool:
    try:
        Plan.load(path)
    except InputError:
        return False
    return True


def require_scale(scale: float) -> None:
    if not (math.isfinite(scale) and scale):
        raise InputError(f"scale={scale} is not usable. Give a finite number other than 0.")


def resolve_top_k(top_k: float, head_count: int) -> int:
    """Return `top_k`, a count or a fraction of the model's `head_count` heads, as a count."""
    if not 0 < top_k <= head_count or (top_k > 1 and top_k != int(top_k)):
        raise InputError(
            f"top_k={top_k:g} is not usable. Give a count from 1 to {head_count}, "
            "or a fraction between 0 and 1."
        )
    return int(top_k) if top_k >= 1 else max(1, round(top_k * head_count))


def make_layer_mask(layers: tuple[int, int], shape: tuple[int, ...]) -> NDArray[np.bool_]:
    """Return a mask of `shape`, [layer_count, head_count], that is True in the inclusive range `layers`."""
    first, last = layers
    if not 0 <= first <= last < shape[0]:
        raise InputError(f"layers=({first}, {last}) is not usable. Give a range within 0-{shape[0] - 1}.")
    mask = np.zeros(shape, dtype=bool)
    mask[first : last + 1] = True
    return mask


def apply_recipe_overrides(
    plan: Plan, recipe: str | None, alpha: float | None, top_k: float | None, layers: tuple[int, int] | None
) -> Plan:
    """Return `plan` unchanged or, with any override, under the paper's recipe.

    Args:
        plan: The plan to change.
        recipe: "paper" allows fitted strengths to be discarded. None keeps the plan's recipe.
        alpha: See `Plan.with_top_heads`. None keeps the stored value, as for `top_k` and `layers`.
        top_k: See `Plan.with_top_heads`.
        layers: See `Plan.with_top_heads`.
    """
    stored = plan.info.recipe
    if recipe not in (None, "paper", stored.name):
        raise InputError(f"recipe={recipe!r} needs calibration. An existing plan takes only recipe='paper'.")
    if recipe != "paper":
        if (alpha, top_k, layers) == (None, None, None):
            return plan
        if stored.name != "paper" and plan.strengths.any():
            raise InputError(
                "alpha=ALPHA, top_k=K and layers=RANGE would replace this plan's strengths with the paper's "
                "recipe. Use scale=FACTOR to weaken or strengthen the plan, or confirm with recipe='paper'."
            )
    if stored.name == "paper":
        alpha = stored.alpha if alpha is None else alpha
        top_k = stored.top_k if top_k is None else top_k
    return plan.with_top_heads(
        PAPER_ALPHA if alpha is None else alpha,
        PAPER_HEAD_FRACTION if top_k is None else top_k,
        layers or stored.layers,
    )
