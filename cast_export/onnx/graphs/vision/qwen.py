"""Vision encoders of Qwen2-VL, Qwen2.5-VL and Qwen3-VL: images of any size, as one patch sequence."""

from typing import Any

import numpy as np

from cast_export.onnx.graphs.graph import Value
from cast_export.onnx.graphs.layers import LayerBuilder, RotaryEmbedding
from cast_export.onnx.graphs.vision.common import (
    PaddingMask,
    add_bidirectional_attention,
    compute_offsets,
    enumerate_segments,
)


class _AttentionGroups:
    """Pads patches to [group_count, slot_count], which restricts attention to an image or a window.

    Args:
        group_ids: Each patch's group, shape [patch_count].
        slot_indices: Each patch's index in its group, shape [patch_count].
    """

    def __init__(self, group_ids: Value, slot_indices: Value) -> None:
        graph = group_ids.graph
        group_count, slot_count = group_ids.reduce("Max") + 1, slot_indices.reduce("Max") + 1
        self._padded_indices = group_ids * slot_count + slot_indices
        empty = graph.Expand(-1, graph.make_vector(group_count * slot_count))
        patch_indices = graph.ScatterElements(empty, self._padded_indices, graph.arange(group_ids.size(0)))
        self._patch_indices = patch_indices.reshape(group_count, slot_count)
        self._padding = PaddingMask(self._patch_indices >= 0)

    def add_attention(self, query: Value, key: Value, value: Value, head_count: int, width: int) -> Value:
        """Attend within each group. All tensors have shape [1, patch_count, width]."""
        query, key, value = (x.reshape(-1, width).take(self._patch_indices) for x in (query, key, value))
        y = add_bidirectional_attention(query, key, value, head_count, width, self._padding)
        return y.reshape(1, -1, width).take(self._padded_indices, axis=1)


def build_qwen_vl(builder: LayerBuilder, model: Any) -> None:
    """Build the graph from patches and `image_grid_thw` to image features and any DeepStack features."""
    graph, tower = builder.graph, model.visual
    merge_size, head_count = tower.spatial_merge_size, tower.config.num_heads
    patch_projection = tower.patch_embed.proj
    width = patch_projection.out_channels
    pixels = graph.add_input("pixel_values", np.float32, "num_patches", patch_projection.weight[0].numel())
    grids = graph.add_input("image_grid_thw", np.int64, "num_images", 3)
    heights, widths = grids.take(1, axis=1), grids.take(2, axis=1)

    # Patches are ordered by merge block. Each block becomes one token.
    image_index, patch_index = enumerate_segments(heights * widths)
    block_index = patch_index // (merge_size * merge_size)
    blocks_per_row = (widths // merge_size).take(image_index)
    row = block_index // blocks_per_row * merge_size + patch_index // merge_size % merge_size
    column = block_index % blocks_per_row * merge_size + patch_index % merge_size

    patch_weight = builder.read_parameter(patch_projection.weight).reshape(width, -1)
    x = (pixels @ graph.add_weight(patch_weight.T)).unsqueeze(0)
    x = x + graph.add_weight(builder.read_bias(patch_projection))
    if hasattr(tower, "pos_embed"):
        x = x + _interpolate_position_embeddings(
            builder, tower, (row, heights.take(image_index)), (column, widths.take(image_index))
        )
    frequencies = type(tower.rotary_emb)(tower.config).inv_freq.numpy()
    angles = [axis.cast(np.float32).unsqueeze(0, 2) * frequencies for axis in (row, column)]
    rotate = RotaryEmbedding(graph.Concat(*angles, axis=-1), 2 * len(frequencies))

    image_groups = window_groups = _AttentionGroups(image_index, patch_index)
    if hasattr(tower, "window_size"):
        window_size = tower.window_size // merge_size // tower.patch_size * merge_size
        row_count, column_count = ((sizes + (window_size - 1)) // window_size for sizes in (heights, widths))
        window_index = (
            compute_offsets(row_count * column_count).take(image_index)
            + row // window_size * column_count.take(image_index)
            + column // window_size
        )
        window_groups = _AttentionGroups(window_index, row % window_size * window_size + column % window_size)

    deepstack_layers = getattr(tower, "deepstack_visual_indexes", [])
    deepstack = []
    for layer_index, block in enumerate(tower.blocks):
        groups = image_groups if layer_index in getattr(tower, "fullatt_block_indexes", ()) else window_groups
        packed = builder.add_linear(builder.add_norm(x, block.norm1), block.attn.qkv)
        query, key, value = packed.split([width] * 3)
        x = x + builder.add_linear(
            groups.add_attention(rotate(query), rotate(key), value, head_count, width), block.attn.proj
        )
        x = x + _add_feed_forward(builder, builder.add_norm(x, block.norm2), block.mlp)
        if layer_index in deepstack_layers:
            merger = tower.deepstack_merger_list[deepstack_layers.index(layer_index)]
            deepstack.append(_merge_patches(builder, x, merger).unsqueeze(1))
    hidden_size = model.config.text_config.hidden_size
    graph.add_output(
        "image_features", _merge_patches(builder, x, tower.merger), np.float32, "num_tokens", hidden_size
    )
    if deepstack:
        stacked = graph.Concat(*deepstack, axis=1)
        graph.add_output("deepstack_features", stacked, np.float32, "num_tokens", len(deepstack), hidden_size)


def _add_feed_forward(builder: LayerBuilder, x: Value, mlp: Any) -> Value:
    if hasattr(mlp, "gate_proj"):
        return builder.add_gated_mlp(x, mlp)
    if hasattr(mlp, "fc1"):
        return builder.add_mlp(x, mlp.fc1, mlp.act, mlp.fc2)
    return builder.add_mlp(x, mlp.linear_fc1, mlp.act_fn, mlp.linear_fc2)


def _merge_patches(builder: LayerBuilder, x: Value, merger: Any) -> Value:
    """Apply `merger` to `x`, shape [1, patch_count, width]. The result is [token_count, hidden_size]."""
    if hasattr(merger, "ln_q"):
        x, mlp = builder.add_norm(x, merger.ln_q), merger.mlp
    else:
        x = builder.add_norm(x.reshape(1, -1, *merger.norm.normalized_shape), merger.norm)
        mlp = (merger.linear_fc1, merger.act_fn, merger.linear_fc2)
    return builder.add_mlp(x.reshape(1, -1, merger.hidden_size), *mlp).take(0)


def _interpolate_position_embeddings(builder: LayerBuilder, tower: Any, *axes: tuple[Value, Value]) -> Value:
    """Return Qwen3-VL's position embeddings, bilinearly interpolated, shape [patch_count, width].

    Each of `axes` holds every patch's index on that axis and the axis length, both [patch_count].
    """
    graph, grid_size = builder.graph, tower.num_grid_per_side
    neighbor_indices, weights = [], []
    for patch_index, length in axes:
        scaled_index = (patch_index * (grid_size - 1)).cast(np.float32)
        coordinates = scaled_index / graph.Max(length - 1, 1).cast(np.float32)
        neighbors = coordinates.cast(np.int64).unsqueeze(1) + np.arange(2)
        neighbor_indices.append(graph.Min(neighbors, grid_size - 1))
        weights.append(1.0 - graph.Abs(coordinates.unsqueeze(1) - neighbors.cast(np.float32)))
    corners = builder.add_parameter(tower.pos_embed.weight).take(
        neighbor_indices[0].unsqueeze(2) * grid_size + neighbor_indices[1].unsqueeze(1)
    )
    return (corners * weights[0].unsqueeze(2, 3) * weights[1].unsqueeze(1, 3)).reduce("Sum", 1, 2)
