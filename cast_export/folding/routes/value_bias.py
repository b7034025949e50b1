"""Routes that add the offset to the value bias. Attention weights sum to 1, so it reaches the head output."""

import torch
from torch.nn.functional import pad

from cast_export.architectures.config import Config
from cast_export.checkpoints.tensors import LazyTensor, Shape
from cast_export.folding.checkpoint import Checkpoint
from cast_export.folding.edits import add_to_bias, add_zero_biases
from cast_export.folding.routes.base import (
    FAILS,
    KEEPS,
    QWEN3_DECODERS,
    UNCHECKED,
    Route,
    RuntimeSupport,
    UnsupportedRouteError,
)
from cast_export.plan import Plan

_PLAIN_ATTENTION_MEMBERS = {"q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm", "rotary_emb"}


class ValueBiasRoute(Route):
    name = "value_bias"
    method = "adds to the value biases"

    def get_runtime_support(self) -> RuntimeSupport:
        # Qwen3's flag also adds output biases, which llama.cpp has no tensors for.
        return {
            **dict.fromkeys(("qwen2", "qwen2_vl_text", "qwen2_5_vl_text"), (KEEPS, KEEPS, KEEPS)),
            **dict.fromkeys(QWEN3_DECODERS, (KEEPS, KEEPS, FAILS)),
            "qwen": (("fails", "it removed this architecture after 0.23"), UNCHECKED, UNCHECKED),
        }.get(self.baked.config.model_type, super().get_runtime_support())

    def compute_config_changes(self) -> Config:
        if self.base.key_value_head_count != self.base.head_count:
            raise UnsupportedRouteError("its heads share their values")
        return {} if self.family.adapter.fused_qkv else self._enable_value_bias()

    def edit_tensors(self, checkpoint: Checkpoint, plan: Plan) -> None:
        add_zero_biases(checkpoint)
        for attention, offset in zip(self.base.attentions, torch.from_numpy(plan.offsets), strict=True):
            if fused_qkv := self.family.adapter.fused_qkv:
                add_to_bias(checkpoint, f"{attention}.{fused_qkv}", pad(offset, (2 * len(offset), 0)))
            else:
                add_to_bias(checkpoint, f"{attention}.v_proj", offset)

    def _enable_value_bias(self) -> Config:
        """A value bias reaches the output unchanged only if no gate, norm or attention sink lies between."""
        base = self.base
        attention = base.model.get_submodule(base.attentions[0])
        members = {
            name for name, _ in (*attention.named_children(), *attention.named_parameters(recurse=False))
        }
        if (
            not {"q_proj", "k_proj", "v_proj"} <= members <= _PLAIN_ATTENTION_MEMBERS
            or attention.q_proj.out_features != base.head_count * base.head_dim
        ):
            raise UnsupportedRouteError("its values do not pass through plain softmax attention")
        if attention.v_proj.bias is not None:
            return {}
        if getattr(base.config, "attention_bias", None) is False:
            _, layout = self.rebuild_model({"attention_bias": True})
            if f"{base.attentions[0]}.v_proj.bias" in layout.shapes:
                return {"attention_bias": True}
        raise UnsupportedRouteError("its values have no bias")


class ReplicateRoute(ValueBiasRoute):
    name = "replicate"
    method = "gives every head its own keys and values, and adds to the value biases"
    enlarges_model = True

    def compute_config_changes(self) -> Config:
        return self._enable_value_bias() | {"num_key_value_heads": self.base.head_count}

    def resize_tensor(self, tensor: LazyTensor, shape: Shape) -> LazyTensor:
        base = self.base

        def repeat_heads(tensor: torch.Tensor) -> torch.Tensor:
            by_head = tensor.unflatten(0, (base.key_value_head_count, -1))
            return by_head.repeat_interleave(base.head_count // base.key_value_head_count, dim=0).flatten(
                0, 1
            )

        return tensor.map_tensor(repeat_heads, shape)

    def edit_tensors(self, checkpoint: Checkpoint, plan: Plan) -> None:
        for name, shape in self.list_resized_parameters().items():
            checkpoint[name] = self.resize_tensor(checkpoint[name], shape)
        super().edit_tensors(checkpoint, plan)
