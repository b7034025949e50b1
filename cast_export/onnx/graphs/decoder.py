"""The token embedding graph, and the KV-cached decoder graph that all families share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from cast_export.onnx.graphs.graph import Graph, Value
from cast_export.onnx.graphs.layers import (
    LayerBuilder,
    RotaryEmbedding,
    add_standard_attention,
    cast_from_attention_dtype,
    cast_to_attention_dtype,
    make_attention_bias,
    split_heads,
)
from cast_export.onnx.graphs.precision import add_embedding_lookup, add_matmul, get_attention_dtype
from cast_export.onnx.layout import get_bias_name, get_projection_name

_MULTI_AXIS_ROPE_TYPES = ("qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text")
DECODER_TYPES = ("llama", "mistral", "smollm3", "qwen2", "qwen3", "gemma3_text", *_MULTI_AXIS_ROPE_TYPES)
_TOKEN_AXES = ("batch_size", "sequence_length")


def build_embedding(builder: LayerBuilder, model: Any) -> None:
    """Build the graph from `input_ids` to `inputs_embeds` for `model`, which is on the meta device."""
    graph, embedding = builder.graph, model.get_input_embeddings()
    input_ids = graph.add_input("input_ids", np.int64, *_TOKEN_AXES)
    if model.config.image_token_id >= embedding.num_embeddings:
        input_ids = graph.Where(input_ids.equals(model.config.image_token_id), 0, input_ids)
    embeds = add_embedding_lookup(input_ids, builder.read_parameter(embedding.weight))
    if hasattr(embedding, "scalar_embed_scale"):
        embeds = embeds * float(embedding.scalar_embed_scale)
    graph.add_output("inputs_embeds", embeds, np.float32, *_TOKEN_AXES, embedding.embedding_dim)


def build_decoder(builder: LayerBuilder, model: Any, added_biases: Sequence[np.ndarray] | None) -> None:
    """Build the graph from `inputs_embeds` and the KV cache to `logits` and the extended cache.

    Args:
        builder: Holds the graph and reads the weights.
        model: The transformers model, on the meta device.
        added_biases: Steering biases, one [hidden_size] array per layer, or None if the checkpoint's
            output projections already hold them.
    """
    graph, decoder = builder.graph, model.get_decoder()
    config = decoder.config
    x = graph.add_input("inputs_embeds", np.float32, *_TOKEN_AXES, config.hidden_size)
    context = _DecoderContext(graph, decoder)
    x = context.move_padding_last(x)
    graph.metadata["image_token_id"] = model.config.image_token_id
    graph.metadata["context_length"] = config.max_position_embeddings
    if config.model_type in _MULTI_AXIS_ROPE_TYPES:
        graph.metadata["spatial_merge_size"] = model.config.vision_config.spatial_merge_size
    level_count = len(getattr(model.config.vision_config, "deepstack_visual_indexes", ()))
    if level_count:
        deepstack = graph.add_input(
            "deepstack_embeds", np.float32, *_TOKEN_AXES, level_count, config.hidden_size
        )
        deepstack = context.move_padding_last(deepstack)
    for layer_index, block in enumerate(decoder.layers):
        projection = block.self_attn.o_proj
        head_outputs = _add_self_attention(
            builder, builder.add_norm(x, block.input_layernorm), block.self_attn, layer_index, context
        )
        bias = builder.read_bias(projection) + (0 if added_biases is None else added_biases[layer_index])
        y = add_matmul(
            head_outputs,
            builder.read_parameter(projection.weight),
            "decoder",
            get_projection_name(layer_index),
        )
        y = y + graph.add_constant(bias.astype(np.float32), get_bias_name(layer_index))
        if config.model_type == "gemma3_text":
            x = x + builder.add_norm(y, block.post_attention_layernorm)
            y = builder.add_gated_mlp(builder.add_norm(x, block.pre_feedforward_layernorm), block.mlp)
            x = x + builder.add_norm(y, block.post_feedforward_layernorm)
        else:
            x = x + y
            x = x + builder.add_gated_mlp(builder.add_norm(x, block.post_attention_layernorm), block.mlp)
        if layer_index < level_count:
            x = x + deepstack.take(layer_index, axis=2)
    kept_states = context.take_last_tokens(x, graph.add_input("num_logits_to_keep", np.int64, default=0))
    logits = add_matmul(
        builder.add_norm(kept_states, decoder.norm), builder.read_parameter(model.lm_head.weight), "head"
    )
    graph.add_output("logits", logits, np.float32, "batch_size", "kept_length", model.lm_head.out_features)
    for name, cache in context.present.items():
        graph.add_output(
            name, cache, get_attention_dtype(graph), *context.get_cache_shape("total_sequence_length")
        )


class _DecoderContext:
    """The attention biases, rotary embeddings and lengths that all layers share, each built once.

    Fused causal attention takes no `attention_bias`, which would rule out the flash attention kernels. It
    takes each row's length instead, so a row's padding is moved behind its tokens, also in the KV cache.
    """

    def __init__(self, graph: Graph, decoder: Any) -> None:
        self.graph, self.config = graph, decoder.config
        self.head_dim = decoder.layers[0].self_attn.head_dim
        self.present: dict[str, Value] = {}
        self._mask = graph.add_input("attention_mask", np.int64, "batch_size", "total_sequence_length")
        axes = [3] if self.config.model_type in _MULTI_AXIS_ROPE_TYPES else []
        self._positions = graph.add_input("position_ids", np.int64, *axes, *_TOKEN_AXES)
        # Gemma 3's image tokens attend to each other bidirectionally.
        self.is_causal = self.config.model_type != "gemma3_text"
        if not self.is_causal:
            self._token_types = graph.add_input("token_type_ids", np.int64, *_TOKEN_AXES)
        self._rotary = type(decoder.rotary_emb)(self.config)  # the meta-device module has no frequencies
        self._biases: dict[int | None, Value] = {}
        self._rotary_embeddings: dict[str, RotaryEmbedding] = {}
        self._total_length = self._mask.size(1)
        self._past_length = self._total_length - self._positions.size(-1)
        self.uses_bias = not (graph.fused and self.is_causal)
        if not graph.fused:
            return
        if self.uses_bias:
            # The bias masks padding, so the kernel receives the padded length for every row.
            padding_counts = graph.Expand(0, graph.make_vector(self._mask.size(0)))
        else:
            is_padding = 1 - self._mask
            is_new_padding = is_padding.slice_from(self._past_length, 1)
            padding_counts = is_padding.reduce("Sum", 1) - is_new_padding.reduce("Sum", 1)
            self._sorted_indices, self._source_indices = _compute_padding_permutation(is_new_padding)
        last_indices = self._total_length - 1 - padding_counts
        self.lengths = (last_indices.cast(np.int32), self._total_length.cast(np.int32))

    def move_padding_last(self, x: Value) -> Value:
        """Return `x`, shape [batch_size, sequence_length, ...], in the token order that attention needs."""
        return x if self.uses_bias else _take_tokens(x, self._source_indices)

    def take_last_tokens(self, x: Value, token_count: Value) -> Value:
        """Invert `move_padding_last`, and return the last `token_count` tokens, or all for 0."""
        if self.uses_bias:
            return x.slice_from(0 - token_count, axis=1)
        return _take_tokens(x, self._sorted_indices.slice_from(0 - token_count, axis=1))

    def get_window_size(self, attention: Any) -> int | None:
        window_config = self.config if self.config.model_type == "mistral" else attention
        return getattr(window_config, "sliding_window", None)

    def get_cache_shape(self, length: str) -> tuple[int | str, ...]:
        return ("batch_size", self.config.num_key_value_heads, length, self.head_dim)

    def get_bias(self, attention: Any) -> Value:
        """Return the bias for `attention`, shape [batch_size, 1, sequence_length, total_sequence_length]."""
        window_size = self.get_window_size(attention)
        if window_size not in self._biases:
            key_indices = self.graph.arange(self._total_length)
            is_allowed = key_indices <= key_indices.slice_from(self._past_length, 0).unsqueeze(1)
            if not self.is_causal:
                is_allowed = is_allowed | self._make_same_image_mask()
            is_allowed = is_allowed & (self._mask > 0).unsqueeze(1)
            if window_size:
                token_counts = self.graph.CumSum(self._mask, 1)
                is_allowed = is_allowed & (
                    token_counts.slice_from(self._past_length, 1).unsqueeze(2) - token_counts.unsqueeze(1)
                    < window_size
                )
            self._biases[window_size] = make_attention_bias(is_allowed.unsqueeze(1))
        return self._biases[window_size]

    def get_rotary_embedding(self, attention: Any) -> RotaryEmbedding:
        prefix = f"{attention.layer_type}_" if self.config.model_type == "gemma3_text" else ""
        if prefix not in self._rotary_embeddings:
            frequencies = getattr(self._rotary, f"{prefix}inv_freq").numpy()
            if self.config.model_type in _MULTI_AXIS_ROPE_TYPES:
                positions = self._positions.transpose(1, 2, 0).take(self._compute_frequency_axes(), axis=2)
            else:
                positions = self._positions.unsqueeze(2)
            scale = getattr(self._rotary, f"{prefix}attention_scaling")
            self._rotary_embeddings[prefix] = RotaryEmbedding(
                self.move_padding_last(positions.cast(np.float32)) * frequencies, len(frequencies), scale
            )
        return self._rotary_embeddings[prefix]

    def _compute_frequency_axes(self) -> np.ndarray:
        """Return each rotary frequency's position axis: time (0), row (1) or column (2)."""
        axes = torch.arange(3)[:, None].repeat(1, self.head_dim // 2)
        return self._rotary.recomposition_frequencies(axes)[: self.head_dim // 2].numpy()

    def _make_same_image_mask(self) -> Value:
        """Return whether a query and a key are in the same image: [batch_size, query_count, key_count]."""
        graph = self.graph
        is_image = self._token_types.equals(1)
        # The cumulative text token count is constant within an image, and differs between images.
        image_index = graph.CumSum(1 - is_image.cast(np.int64), 1)
        key_image_index = graph.Pad(
            graph.Where(is_image, image_index, -1), graph.make_vector(0, self._past_length, 0, 0), -1
        )
        return graph.Where(is_image, image_index, -2).unsqueeze(2).equals(key_image_index.unsqueeze(1))


def _compute_padding_permutation(is_padding: Value) -> tuple[Value, Value]:
    """Return each token's index after a stable sort by `is_padding`, and the inverse permutation.

    `is_padding` holds 0 and 1. All three are int64, shape [batch_size, sequence_length].
    """
    graph, is_token = is_padding.graph, 1 - is_padding
    token_indices = graph.CumSum(is_token, 1, exclusive=1)
    padding_indices = graph.CumSum(is_padding, 1, exclusive=1)
    token_counts = is_token.reduce("Sum", 1).unsqueeze(1)
    sorted_indices = is_token * token_indices + is_padding * (token_counts + padding_indices)
    original_indices = token_indices + padding_indices
    return sorted_indices, graph.ScatterElements(original_indices, sorted_indices, original_indices, axis=1)


def _take_tokens(x: Value, indices: Value) -> Value:
    """Return `x[row, indices[row]]` for every row. `indices` is [batch_size, token_count]."""
    return x.graph.GatherND(x, indices.unsqueeze(2), batch_dims=1)


def _add_self_attention(
    builder: LayerBuilder, x: Value, attention: Any, layer_index: int, context: _DecoderContext
) -> Value:
    """Map `x`, [batch_size, sequence_length, hidden_size], to its concatenated head outputs."""
    graph, head_dim = builder.graph, context.head_dim
    head_count, kv_head_count = context.config.num_attention_heads, context.config.num_key_value_heads
    packed = builder.add_linear(x, attention.q_proj, attention.k_proj, attention.v_proj)
    query, key, value = packed.split(
        [head_count * head_dim, kv_head_count * head_dim, kv_head_count * head_dim]
    )
    if hasattr(attention, "q_norm"):
        query = builder.add_norm(query.reshape(0, 0, head_count, head_dim), attention.q_norm)
        query = query.reshape(0, 0, -1)
        key = builder.add_norm(key.reshape(0, 0, kv_head_count, head_dim), attention.k_norm)
        key = key.reshape(0, 0, -1)
    if getattr(attention, "use_rope", True):
        query, key = map(context.get_rotary_embedding(attention), (query, key))
    query, key, value = cast_to_attention_dtype(query, key, value)
    shape = context.get_cache_shape("past_sequence_length")
    past = [
        graph.add_input(f"past_key_values.{layer_index}.{part}", get_attention_dtype(graph), *shape)
        for part in ("key", "value")
    ]
    if graph.fused:
        attributes = {"num_heads": head_count, "kv_num_heads": kv_head_count, "scale": attention.scaling}
        inputs: list[Value | None] = [query, key, value, *past, *context.lengths]
        if context.uses_bias:
            attributes["causal"] = 0
            inputs += [None, None, None, context.get_bias(attention)]
        elif window_size := context.get_window_size(attention):
            attributes["local_window_size"] = window_size
        y, key, value = graph.add_multi_output_node(
            3, "GroupQueryAttention", *inputs, contrib=True, **attributes
        )
    else:
        key = graph.Concat(past[0], split_heads(key, kv_head_count), axis=2)
        value = graph.Concat(past[1], split_heads(value, kv_head_count), axis=2)
        grouped_query = query.reshape(0, 0, kv_head_count, -1, head_dim).transpose(0, 2, 3, 1, 4)
        transposed_key = key.transpose(0, 1, 3, 2).unsqueeze(2)
        bias = context.get_bias(attention).unsqueeze(1)
        y = add_standard_attention(grouped_query, transposed_key, value.unsqueeze(2), attention.scaling, bias)
        y = y.transpose(0, 3, 1, 2, 4).reshape(0, 0, head_count * head_dim)
    context.present |= {f"present.{layer_index}.key": key, f"present.{layer_index}.value": value}
    return cast_from_attention_dtype(y)
