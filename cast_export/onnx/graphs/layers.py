"""Layers that vision towers and decoders share, built from transformers modules on the meta device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from cast_export.errors import InputError
from cast_export.onnx.graphs.graph import Graph, Value
from cast_export.onnx.graphs.precision import Role, add_matmul, add_range_scaled_matmul, get_attention_dtype

_GELU_APPROXIMATIONS = {
    "GELU": "none",
    "GELUActivation": "none",
    "GELUTanh": "tanh",
    "NewGELUActivation": "tanh",
}
_SIGMOID_GATE_SCALES = {"SiLU": 1.0, "SiLUActivation": 1.0, "QuickGELUActivation": 1.702}


@dataclass(frozen=True)
class LayerBuilder:
    """Adds the equivalent of a torch module to `graph`. `x` is [batch_size, token_count, width]."""

    graph: Graph
    read_parameter: Callable[[Any], np.ndarray]  # a parameter's float32 value in the checkpoint
    role: Role

    def add_parameter(self, parameter: Any) -> Value:
        return self.graph.add_weight(self.read_parameter(parameter))

    def add_linear(self, x: Value, *modules: Any, may_overflow: bool = False) -> Value:
        """Apply all `modules` to `x` in one matmul, with their outputs concatenated on the last axis.

        Set `may_overflow` if no normalization bounds `x`, as in an MLP's output projection.
        """
        weight = np.concatenate([self.read_parameter(module.weight) for module in modules])
        weight = weight.reshape(len(weight), -1)
        y = (
            add_range_scaled_matmul(x, weight, self.role)
            if may_overflow
            else add_matmul(x, weight, self.role)
        )
        bias = np.concatenate([self.read_bias(module) for module in modules])
        return y + self.graph.add_weight(bias) if bias.any() else y

    def read_bias(self, module: Any) -> np.ndarray:
        if module.bias is None:
            return np.zeros(len(module.weight), np.float32)
        return self.read_parameter(module.bias)

    def add_norm(self, x: Value, module: Any) -> Value:
        graph = self.graph
        if isinstance(module, nn.Identity):
            return x
        if isinstance(module, nn.LayerNorm):
            scale, bias = self.add_parameter(module.weight), self.add_parameter(module.bias)
            return graph.LayerNormalization(x, scale, bias, epsilon=module.eps)
        if type(module).__name__ == "Gemma3RMSNorm":
            scale, epsilon = graph.add_weight(1 + self.read_parameter(module.weight)), module.eps
        else:
            scale, epsilon = self.add_parameter(module.weight), module.variance_epsilon
        if graph.fused:
            return graph.SimplifiedLayerNormalization(x, scale, epsilon=epsilon)
        return x / graph.Sqrt(graph.ReduceMean(x * x, [-1]) + epsilon) * scale

    def add_activation(self, x: Value, module: Any) -> Value:
        graph, name = self.graph, type(module).__name__
        if name in _GELU_APPROXIMATIONS:
            return graph.Gelu(x, approximate=_GELU_APPROXIMATIONS[name])
        if name not in _SIGMOID_GATE_SCALES:
            raise InputError(f"The activation {name} has no ONNX export. Use the baked checkpoint instead.")
        if graph.fused:
            return graph.QuickGelu(x, alpha=_SIGMOID_GATE_SCALES[name], contrib=True)
        return x * graph.Sigmoid(x * _SIGMOID_GATE_SCALES[name])

    def add_mlp(self, x: Value, input_linear: Any, activation: Any, output_linear: Any) -> Value:
        return self.add_linear(
            self.add_activation(self.add_linear(x, input_linear), activation),
            output_linear,
            may_overflow=True,
        )

    def add_gated_mlp(self, x: Value, mlp: Any) -> Value:
        gate, up = self.add_linear(x, mlp.gate_proj, mlp.up_proj).split([mlp.up_proj.out_features] * 2)
        return self.add_linear(self.add_activation(gate, mlp.act_fn) * up, mlp.down_proj, may_overflow=True)


class RotaryEmbedding:
    """Rotary position embedding.

    Args:
        angles: Shape [batch_size, token_count, half_dim].
        half_dim: Half of `head_dim`.
        scale: The factor applied to the cosines and sines.
    """

    def __init__(self, angles: Value, half_dim: int, scale: float = 1.0) -> None:
        graph = angles.graph
        self._half_dim = half_dim
        self._tables = [graph.Cos(angles) * float(scale), graph.Sin(angles) * float(scale)]
        if graph.fused:
            # The kernel indexes a table by position. One row per token supports any position scheme.
            batch_size, token_count = angles.size(0), angles.size(1)
            row_indices = graph.arange(batch_size * token_count).reshape(batch_size, token_count)
            self._tables = [row_indices, *(table.reshape(-1, half_dim) for table in self._tables)]
        else:
            self._tables = [table.unsqueeze(2) for table in self._tables]

    def __call__(self, x: Value) -> Value:
        """Rotate every head of `x`, shape [batch_size, token_count, head_count * head_dim]."""
        graph = x.graph
        if graph.fused:
            return graph.RotaryEmbedding(x, *self._tables, contrib=True)
        cos, sin = self._tables
        low, high = x.reshape(0, 0, -1, 2 * self._half_dim).split([self._half_dim] * 2)
        return graph.Concat(low * cos - high * sin, high * cos + low * sin, axis=-1).reshape(0, 0, -1)


def cast_to_attention_dtype(*tensors: Value) -> list[Value]:
    dtype = get_attention_dtype(tensors[0].graph)
    return [tensor if dtype is np.float32 else tensor.cast(dtype) for tensor in tensors]


def cast_from_attention_dtype(x: Value) -> Value:
    return x if get_attention_dtype(x.graph) is np.float32 else x.cast(np.float32)


def make_attention_bias(is_allowed: Value) -> Value:
    """Return the additive bias for the boolean mask `is_allowed`, in the same shape.

    The bias is finite, so a padding token whose keys are all masked produces no NaN.
    """
    dtype = get_attention_dtype(is_allowed.graph)
    return is_allowed.graph.Where(is_allowed, dtype(0), dtype(np.finfo(dtype).min / 2))


def split_heads(x: Value, head_count: int) -> Value:
    """Reshape `x` from [batch_size, token_count, width] to [batch_size, head_count, token_count, -1]."""
    return x.reshape(0, 0, head_count, -1).transpose(0, 2, 1, 3)


def add_standard_attention(query: Value, key: Value, value: Value, scale: float, bias: Value | None) -> Value:
    """Compute attention with standard operators. The result has the shape and dtype of `query`.

    Args:
        query: Shape [..., query_count, head_dim].
        key: Transposed, shape [..., head_dim, key_count].
        value: Shape [..., key_count, head_dim].
        scale: The factor applied to the scores.
        bias: Added to the scores; broadcasts to [..., query_count, key_count].
    """
    graph = query.graph
    # Scores can exceed the float16 range, so they are float32, as in the fused kernels.
    scores = (cast_from_attention_dtype(query) * float(scale)) @ cast_from_attention_dtype(key)
    scores = scores + cast_from_attention_dtype(bias) if bias else scores
    return cast_to_attention_dtype(graph.Softmax(scores, axis=-1))[0] @ value
