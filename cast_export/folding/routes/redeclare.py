"""Declare the decoder as an equivalent class that has attention biases."""

from cast_export.architectures import Family
from cast_export.architectures.config import REMOVE, Config
from cast_export.folding.checkpoint import Checkpoint
from cast_export.folding.routes.base import UnsupportedRouteError, format_rope_fields
from cast_export.folding.routes.output_bias import ExistingBiasRoute
from cast_export.plan import Plan

LLAMA_EQUIVALENTS = ("mistral", "qwen2", "phi3")
_LLAMA_FIELDS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "hidden_act", "max_position_embeddings", "rms_norm_eps"),
    *("pad_token_id", "bos_token_id", "eos_token_id", "tie_word_embeddings"),
)
_FUSED_MODULES = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


class RedeclareRoute(ExistingBiasRoute):
    name = "redeclare"
    converts_mtp_layers = False

    def __init__(self, family: Family) -> None:
        super().__init__(family)
        decoder = self.baked.config.model_type
        self.method = f"declares the decoder as {decoder}, which computes the same and has attention biases"

    def compute_config_changes(self) -> Config:
        config = self.base.config
        if config.model_type == "ministral3":
            raise UnsupportedRouteError(
                "ministral3 scales its queries past its original context length, and llama does not"
            )
        if config.model_type not in LLAMA_EQUIVALENTS:
            raise UnsupportedRouteError(f"its decoder, {config.model_type}, does not compute what llama does")
        rope = dict(config.rope_parameters)
        if rope.pop("partial_rotary_factor", 1) != 1:
            raise UnsupportedRouteError("llama rotates the whole of each head")
        changes = {field: getattr(config, field) for field in _LLAMA_FIELDS} | format_rope_fields(rope)
        changes |= {"head_dim": self.base.head_dim, "attention_bias": True, "mlp_bias": False}
        window = config.sliding_window
        uniform_types = ["sliding_attention" if window else "full_attention"] * config.num_hidden_layers
        layer_types = config.layer_types if config.model_type == "qwen2" else uniform_types
        if "sliding_attention" in layer_types:
            changes |= {"model_type": "smollm3", "architectures": ["SmolLM3ForCausalLM"]}
            changes |= {"layer_types": layer_types, "use_sliding_window": True, "sliding_window": window}
            changes["no_rope_layers"] = [1] * len(layer_types)
        else:
            changes |= {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
            changes |= dict.fromkeys(
                ("sliding_window", "use_sliding_window", "max_window_layers", "layer_types"), REMOVE
            )
        if not self.rebuild_model(changes)[1].has_output_bias:
            raise UnsupportedRouteError("the model's class fixes its decoder")
        return changes

    def edit_tensors(self, checkpoint: Checkpoint, plan: Plan) -> None:
        shapes = self.baked.shapes
        for name in self.base.shapes:
            for fused, modules in _FUSED_MODULES.items():
                if name.endswith(f".{fused}.weight") and name not in shapes:
                    start = 0
                    for part in (name.replace(fused, module) for module in modules):
                        checkpoint[part] = checkpoint[name].slice_rows(
                            start, start := start + shapes[part][0]
                        )
                    checkpoint.pop(name)
        super().edit_tensors(checkpoint, plan)
