"""Graph components that the vision towers share."""

from typing import Any

import numpy as np

from cast_export.onnx.graphs.graph import Value
from cast_export.onnx.graphs.layers import (
    LayerBuilder,
    add_standard_attention,
    cast_from_attention_dtype,
    cast_to_attention_dtype,
    make_attention_bias,
    split_heads,
)


class PaddingMask:
    """A key padding mask. `is_valid` is boolean, shape [batch_size, token_count], and false at padding."""

    def __init__(self, is_valid: Value) -> None:
        self.int_mask = is_valid.cast(np.int32)
        self.has_no_padding = self.int_mask.reduce("Min").cast(bool)
        self.is_valid = is_valid


def add_bidirectional_attention(
    query: Value, key: Value, value: Value, head_count: int, width: int, padding: PaddingMask | None
) -> Value:
    """Return unmasked or padding-masked attention, in the shape of `query`.

    Args:
        query: Shape [batch_size, token_count, width].
        key: The same shape.
        value: The same shape.
        head_count: The number of attention heads.
        width: `head_count * head_dim`.
        padding: The keys to mask, if any.
    """
    graph = query.graph
    query, key, value = cast_to_attention_dtype(query, key, value)
    if not graph.fused:
        bias = make_attention_bias(padding.is_valid.unsqueeze(1, 2)) if padding else None
        query, key, value = (split_heads(x, head_count) for x in (query, key, value))
        y = add_standard_attention(
            query, key.transpose(0, 1, 3, 2), value, (width // head_count) ** -0.5, bias
        )
        return cast_from_attention_dtype(y.transpose(0, 2, 1, 3).reshape(0, 0, width))

    def add_fused_attention(*mask: Value | None) -> Value:
        return graph.MultiHeadAttention(query, key, value, *mask, num_heads=head_count, contrib=True)

    if padding is None:
        return cast_from_attention_dtype(add_fused_attention())
    # With a mask, the kernel materializes the score matrix. Without one, it uses flash attention.
    return cast_from_attention_dtype(
        graph.add_if(
            padding.has_no_padding, add_fused_attention, lambda: add_fused_attention(None, padding.int_mask)
        )
    )


def embed_patches(builder: LayerBuilder, pixels: Value, conv: Any) -> Value:
    """Map `pixels`, [image_count, 3, height, width], by `conv` to [image_count, patch_count, hidden_size]."""
    weights = [builder.add_parameter(conv.weight), builder.graph.add_weight(builder.read_bias(conv))]
    feature_maps = builder.graph.Conv(pixels, *weights, strides=conv.stride)
    return feature_maps.reshape(0, 0, -1).transpose(0, 2, 1)


def prepend_class_token(builder: LayerBuilder, x: Value, token: Any, image_count: Value) -> Value:
    """Prepend the parameter `token` to each sequence of `x`, shape [image_count, patch_count, width]."""
    graph = builder.graph
    return graph.Concat(
        graph.Expand(builder.add_parameter(token), graph.make_vector(image_count, 1, 1)), x, axis=1
    )


def add_clip_block(builder: LayerBuilder, x: Value, block: Any, padding: PaddingMask | None = None) -> Value:
    """Apply a CLIP or SigLIP encoder layer to `x`, shape [image_count, token_count, width]."""
    attention, mlp = block.self_attn, block.mlp
    packed = builder.add_linear(
        builder.add_norm(x, block.layer_norm1), attention.q_proj, attention.k_proj, attention.v_proj
    )
    query, key, value = packed.split([attention.embed_dim] * 3)
    y = add_bidirectional_attention(query, key, value, attention.num_heads, attention.embed_dim, padding)
    x = x + builder.add_linear(y, attention.out_proj)
    return x + builder.add_mlp(builder.add_norm(x, block.layer_norm2), mlp.fc1, mlp.activation_fn, mlp.fc2)


def group_patches(x: Value, grid_size: int | Value, factor: int, width: int) -> Value:
    """Group a square patch grid into blocks of `factor` × `factor`.

    `x` is [image_count, grid_size², width]; the result is [image_count, block_count, factor², width].
    """
    grid = x.reshape(0, grid_size // factor, factor, grid_size // factor, factor, width)
    return grid.transpose(0, 1, 3, 2, 4, 5).reshape(0, -1, factor * factor, width)


def compute_offsets(lengths: Value) -> Value:
    """Return the exclusive cumulative sum of `lengths`, shape [segment_count]."""
    return lengths.graph.CumSum(lengths, 0, exclusive=1)


def enumerate_segments(lengths: Value) -> tuple[Value, Value]:
    """Return each item's segment id and its index in that segment, both of shape [sum(lengths)].

    `lengths`, shape [segment_count], gives the sizes of consecutive segments.
    """
    offsets = compute_offsets(lengths)
    item_indices = lengths.graph.arange(lengths.reduce("Sum"))
    segment_ids = (item_indices.unsqueeze(1) >= offsets).cast(np.int64).reduce("Sum", 1) - 1
    return segment_ids, item_indices - offsets.take(segment_ids)
