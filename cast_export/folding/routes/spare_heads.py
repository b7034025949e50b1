"""Add heads without weights. They output their value bias, which their columns turn into the steering."""

from cast_export.architectures.config import Config
from cast_export.folding.checkpoint import Checkpoint
from cast_export.folding.edits import add_zero_biases, compute_output_biases, write_bias_columns
from cast_export.folding.routes.base import (
    DROPS,
    FAILS,
    GATED_DECODERS,
    QWEN3_DECODERS,
    OtherFamilyError,
    Route,
    RuntimeSupport,
)
from cast_export.plan import Plan


class SpareHeadsRoute(Route):
    name = "spare_heads"
    method = "adds one group of heads whose output is constant"
    caveat = "Existing LoRAs do not fit the new head count."
    enlarges_model = True

    def get_runtime_support(self) -> RuntimeSupport:
        note = f"tensor parallelism must fit {self.baked.key_value_head_count} key-value heads"
        if self.base.config.model_type in GATED_DECODERS:
            return ("limited", note), DROPS, FAILS
        return ("limited", note), ("limited", note), FAILS

    def compute_config_changes(self) -> Config:
        base = self.base
        if base.config.model_type not in QWEN3_DECODERS + GATED_DECODERS:
            raise OtherFamilyError("spare_heads is for Qwen3 and Qwen3.5 decoders")
        # vLLM reads Qwen3.5's query, key and value biases under a flag of its own.
        flags = (
            ["attention_bias", "qkv_bias"] if base.config.model_type in GATED_DECODERS else ["attention_bias"]
        )
        return dict.fromkeys(flags, True) | {
            "num_attention_heads": base.head_count + base.head_count // base.key_value_head_count,
            "num_key_value_heads": base.key_value_head_count + 1,
            "head_dim": base.head_dim,
        }

    def edit_tensors(self, checkpoint: Checkpoint, plan: Plan) -> None:
        base, biases = self.base, compute_output_biases(checkpoint, plan)
        for name, shape in self.list_resized_parameters().items():
            checkpoint[name] = self.resize_tensor(checkpoint[name], shape)
        add_zero_biases(checkpoint)
        if base.config.model_type in GATED_DECODERS:
            biases = [2 * bias for bias in biases]  # an output gate without weights is sigmoid(0)
        write_bias_columns(
            checkpoint, biases, base.key_value_head_count * base.head_dim, base.head_count * base.head_dim
        )
