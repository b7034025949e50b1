"""Routes that add `W_o · offset` to the output projections' biases."""

from cast_export.architectures.config import Config
from cast_export.folding.checkpoint import Checkpoint
from cast_export.folding.edits import add_to_bias, add_zero_biases, compute_output_biases
from cast_export.folding.routes.base import (
    DROPS,
    FAILS,
    GATED_DECODERS,
    KEEPS,
    QWEN3_DECODERS,
    UNCHECKED,
    Route,
    RuntimeSupport,
    UnsupportedRouteError,
)
from cast_export.plan import Plan


class ExistingBiasRoute(Route):
    name = "existing_bias"
    method = "adds to the output projections' biases"

    def get_runtime_support(self) -> RuntimeSupport:
        # llama.cpp rejects a file with an output bias that its architecture has no tensor for.
        return {
            "llama": (KEEPS, KEEPS, KEEPS),
            "smollm3": (UNCHECKED, UNCHECKED, FAILS),
            "gemma3_text": (KEEPS, KEEPS, FAILS),
            **dict.fromkeys(QWEN3_DECODERS, (DROPS, KEEPS, FAILS)),
            **dict.fromkeys(GATED_DECODERS, (DROPS, DROPS, FAILS)),
        }.get(self.baked.config.model_type, super().get_runtime_support())

    def compute_config_changes(self) -> Config:
        if not self.base.has_output_bias:
            raise UnsupportedRouteError("the output projections have no bias")
        return {}

    def edit_tensors(self, checkpoint: Checkpoint, plan: Plan) -> None:
        add_zero_biases(checkpoint)
        for projection, bias in zip(
            self.base.projections, compute_output_biases(checkpoint, plan), strict=True
        ):
            add_to_bias(checkpoint, projection, bias)


class AttentionBiasRoute(ExistingBiasRoute):
    name = "attention_bias"
    method = "turns on the decoder's attention biases"

    def compute_config_changes(self) -> Config:
        """A flag's name proves nothing, so each is tried, and the model that it builds is inspected."""
        if self.base.has_output_bias:
            return {}
        flags = [
            field for field, value in vars(self.base.config).items() if "bias" in field and value is False
        ]
        before = self.base.shapes
        for flag in sorted(flags):
            _, layout = self.rebuild_model({flag: True})
            after = layout.shapes
            adds_only_biases = all(name.endswith(".bias") for name in after.keys() - before.keys())
            if layout.has_output_bias and adds_only_biases and before.items() <= after.items():
                return {flag: True}
        raise UnsupportedRouteError("no config flag gives the output projections a bias")
