"""The interface of a fold route."""

from abc import ABC, abstractmethod
from typing import ClassVar

from cast_export.architectures import Family
from cast_export.architectures.config import REMOVE, Config
from cast_export.architectures.layout import DecoderLayout
from cast_export.checkpoints.tensors import LazyTensor, Shape
from cast_export.folding.checkpoint import Checkpoint
from cast_export.folding.edits import pad_tensor
from cast_export.plan import Plan
from cast_export.schemas import FoldSummary

QWEN3_DECODERS = ("qwen3", "qwen3_moe", "qwen3_vl_text", "qwen3_vl_moe_text")
GATED_DECODERS = ("qwen3_5_text", "qwen3_5_moe_text")  # a sigmoid scales each head's output
OTHER_RUNTIMES = ("vLLM", "SGLang", "llama.cpp")

# A runtime's verdict on a baked model, with any note on it.
KEEPS, DROPS, FAILS, UNCHECKED = ("keeps", ""), ("drops", ""), ("fails", ""), ("unchecked", "")
_WARNINGS = {"drops": "the steering would be lost", "fails": "it does not load"}

type RuntimeSupport = tuple[tuple[str, str], tuple[str, str], tuple[str, str]]
"""For each of `OTHER_RUNTIMES`: keeps, limited, drops, fails or unchecked, and a note. From its source."""


class UnsupportedRouteError(Exception):
    """The reason that a route cannot be exact for a model."""


class OtherFamilyError(UnsupportedRouteError):
    """A reason that is reported only if the route was requested by name."""


class Route(ABC):
    """One way to write a plan into the checkpoints of `family`. Raises `UnsupportedRouteError`.

    Attributes:
        base: The base model's layout.
        baked: The baked model's layout.
        config: The baked config.json.
    """

    name: ClassVar[str]
    method: str  # completes "the fold ..."
    caveat: ClassVar[str] = ""
    is_exact: ClassVar[bool] = True  # equal to constant hooks
    enlarges_model: ClassVar[bool] = False  # by more than its biases
    converts_mtp_layers: ClassVar[bool] = True  # `resize_tensor` and zero biases are all that they need

    def __init__(self, family: Family) -> None:
        self.family, self.base = family, family.layout
        self.config, self.baked = self.rebuild_model(self.compute_config_changes())

    @abstractmethod
    def compute_config_changes(self) -> Config:
        """Return the changes to the decoder's config."""

    @abstractmethod
    def edit_tensors(self, checkpoint: Checkpoint, plan: Plan) -> None:
        """Edit `checkpoint` so that `plan.offsets[l]` is added to the input of output projection l."""

    def resize_tensor(self, tensor: LazyTensor, shape: Shape) -> LazyTensor:
        """Return an attention weight or bias in its baked `shape`. The layer's output is unchanged."""
        return pad_tensor(tensor, shape)

    def get_runtime_support(self) -> RuntimeSupport:
        return UNCHECKED, UNCHECKED, UNCHECKED

    def rebuild_model(self, changes: Config) -> tuple[Config, DecoderLayout]:
        assert self.family.rebuild is not None, "a route needs the family from `identify_family`"
        return self.family.rebuild(changes)

    def list_resized_parameters(self) -> dict[str, Shape]:
        """Return the new shape of every parameter that grows, tied ones included."""
        before, after = (layout.model.state_dict() for layout in (self.base, self.baked))
        return {name: tuple(after[name].shape) for name in before if after[name].shape != before[name].shape}

    def summarize(self) -> FoldSummary:
        """Return the route's cost, and each runtime's support for it."""
        base, baked = self.base, self.baked
        added_count = baked.parameter_count - base.parameter_count
        cache_ratio = (
            baked.key_value_head_count * baked.head_dim / (base.key_value_head_count * base.head_dim)
        )
        cost = "Adds no parameters"
        if added_count:
            cost = f"Adds {added_count:,} parameters ({added_count / base.parameter_count:.2%})"
        cost += (
            f"; the key-value cache is {cache_ratio:.4g}× as large." if cache_ratio != 1 else " and no cache."
        )
        support = {"transformers": KEEPS} | dict(zip(OTHER_RUNTIMES, self.get_runtime_support(), strict=True))
        runtimes = {name: verdict for name, (verdict, _) in support.items()}
        warnings = [
            f"Do not run this model in {' or '.join(names)}: {consequence}."
            for verdict, consequence in _WARNINGS.items()
            if (names := [name for name in runtimes if runtimes[name] == verdict])
        ]
        if warnings and self.family.loadable:
            warnings.append("The weight route runs wherever the base model does.")
        return FoldSummary(
            family=self.family.name,
            route=self.name,
            is_exact=self.is_exact,
            method=self.method,
            cost=f"{cost} {self.caveat}".strip(),
            added_parameter_count=added_count,
            cache_ratio=cache_ratio,
            runtimes=runtimes,
            runtime_notes={name: note for name, (_, note) in support.items() if note},
            warning=" ".join(warnings) or None,
        )


def format_rope_fields(rope: Config) -> Config:
    """Return `rope_parameters` in the older spelling, which every transformers release and runtime reads."""
    scaling = {field: value for field, value in rope.items() if field != "rope_theta"}
    is_unscaled = scaling["rope_type"] == "default" and "mrope_section" not in scaling
    return {
        "rope_parameters": REMOVE,
        "rope_theta": rope["rope_theta"],
        "rope_scaling": None if is_unscaled else scaling,
    }
