"""Vision encoders for square tiles: SmolVLM, LLaVA, LLaVA-NeXT, InternVL and Gemma 3."""

from typing import Any

import numpy as np
import torch

from cast_export.onnx.graphs.graph import Value
from cast_export.onnx.graphs.layers import LayerBuilder
from cast_export.onnx.graphs.vision.common import (
    PaddingMask,
    add_bidirectional_attention,
    add_clip_block,
    compute_offsets,
    embed_patches,
    enumerate_segments,
    group_patches,
    prepend_class_token,
)
from cast_export.onnx.layout import TILE_AXIS


def build_idefics3(builder: LayerBuilder, model: Any) -> None:
    graph, tower = builder.graph, model.vision_model
    pixels = graph.add_input("pixel_values", np.float32, "batch_size", "num_images", 3, "height", "width")
    mask = graph.add_input("pixel_attention_mask", bool, "batch_size", "num_images", "height", "width")
    grid_size = pixels.size(-1) // tower.patch_size
    pixels = pixels.reshape(-1, 3, pixels.size(-2), pixels.size(-1))
    is_valid_tile = graph.Abs(pixels).reduce("Max", 1, 2, 3) > 0.0  # padding tiles are all zero
    pixels = graph.Compress(pixels, is_valid_tile, axis=0)
    mask = graph.Compress(mask.reshape(-1, 1, mask.size(-2), mask.size(-1)), is_valid_tile, axis=0)
    patch_shape = [tower.patch_size] * 2
    pooled_mask = graph.MaxPool(mask.cast(np.float32), kernel_shape=patch_shape, strides=patch_shape)
    patch_mask = pooled_mask.take(0, axis=1)

    # Position ids are scaled to the unpadded region of each tile.
    bucket_count = tower.embeddings.num_patches_per_side
    boundaries = torch.arange(1 / bucket_count, 1.0, 1 / bucket_count).numpy()

    def compute_buckets(edge_mask: Value) -> Value:
        fractions = graph.arange(grid_size).cast(np.float32) * (1.0 / edge_mask.reduce("Sum", 1)).unsqueeze(1)
        return (graph.Min(fractions, 1 - 1e-6).unsqueeze(2) >= boundaries).cast(np.int64).reduce("Sum", 2)

    rows, columns = compute_buckets(patch_mask.take(0, axis=2)), compute_buckets(patch_mask.take(0, axis=1))
    positions = rows.unsqueeze(2) * bucket_count + columns.unsqueeze(1)
    positions = (positions * patch_mask.cast(np.int64)).reshape(0, -1)
    x = embed_patches(builder, pixels, tower.embeddings.patch_embedding)
    x = x + builder.add_parameter(tower.embeddings.position_embedding.weight).take(positions)
    padding = PaddingMask(patch_mask.reshape(0, -1) > 0.0)
    for block in tower.encoder.layers:
        x = add_clip_block(builder, x, block, padding)
    x = builder.add_norm(x, tower.post_layernorm)
    x = group_patches(x, grid_size, model.config.scale_factor, tower.config.hidden_size)
    features = builder.add_linear(x.reshape(0, 0, -1), model.connector.modality_projection.proj)
    _add_features_output(features, model)


def build_llava(builder: LayerBuilder, model: Any) -> None:
    _add_features_output(_add_llava_features(builder, _add_tiles_input(builder, model), model), model)


def build_llava_next(builder: LayerBuilder, model: Any) -> None:
    """Each image yields its base tile's features, then its unpadded rows, each with `image_newline`."""
    graph, config = builder.graph, model.config
    tile_size = config.vision_config.image_size
    grid_size = tile_size // config.vision_config.patch_size
    pixels = graph.add_input("pixel_values", np.float32, "num_images", "num_tiles", 3, tile_size, tile_size)
    image_sizes = graph.add_input("image_sizes", np.int64, "num_images", 2)
    tile_grid = _select_best_resolution(image_sizes, np.array(config.image_grid_pinpoints)) // tile_size
    tile_counts = tile_grid.reduce("Prod", 1) + 1
    image_index, tile_index = enumerate_segments(tile_counts)
    unpadded_pixels = pixels.reshape(-1, 3, tile_size, tile_size).take(
        image_index * pixels.size(1) + tile_index
    )
    hidden_size = config.text_config.hidden_size
    features = _add_llava_features(builder, unpadded_pixels, model).reshape(-1, hidden_size)
    features = graph.Concat(features, builder.add_parameter(model.image_newline).unsqueeze(0), axis=0)

    padded_size = tile_grid * grid_size
    scaled_size = graph.Min(
        padded_size, image_sizes * padded_size.take([1, 0], axis=1) // image_sizes.take([1, 0], axis=1)
    )
    margins = (padded_size - scaled_size) // 2
    unpadded_size = padded_size - margins * 2
    row_length = unpadded_size.take(1, axis=1) + 1
    image_index, index = enumerate_segments(
        unpadded_size.take(0, axis=1) * row_length + grid_size * grid_size
    )
    row_length, grid_index = row_length.take(image_index), graph.Max(index - grid_size * grid_size, 0)
    row = grid_index // row_length + margins.take(0, axis=1).take(image_index)
    column = grid_index % row_length + margins.take(1, axis=1).take(image_index)
    tile_index = row // grid_size * tile_grid.take(1, axis=1).take(image_index) + column // grid_size + 1
    feature_index = graph.Where(
        index < grid_size * grid_size,
        index,
        (tile_index * grid_size + row % grid_size) * grid_size + column % grid_size,
    )
    feature_index = feature_index + compute_offsets(tile_counts).take(image_index) * (grid_size * grid_size)
    feature_index = graph.Where(
        (grid_index % row_length).equals(row_length - 1) & (index >= grid_size * grid_size), -1, feature_index
    )
    graph.add_output("image_features", features.take(feature_index), np.float32, "num_tokens", hidden_size)


def build_internvl(builder: LayerBuilder, model: Any) -> None:
    config, tower, projector = model.config, model.vision_tower, model.multi_modal_projector
    embeddings, width = tower.embeddings, tower.config.hidden_size
    pixels = _add_tiles_input(builder, model)
    x = embed_patches(builder, pixels, embeddings.patch_embeddings.projection)
    x = prepend_class_token(builder, x, embeddings.cls_token, pixels.size(0))
    if embeddings.position_embeddings is not None:
        x = x + builder.add_parameter(embeddings.position_embeddings)
    blocks = tower.encoder.layer
    for block in blocks[: config.vision_feature_layer % (len(blocks) + 1)]:
        attention, mlp = block.attention, block.mlp
        y = builder.add_norm(x, block.layernorm_before)
        y = builder.add_linear(y, attention.q_proj, attention.k_proj, attention.v_proj)
        query, key, value = y.split([width] * 3)
        query, key = builder.add_norm(query, attention.q_norm), builder.add_norm(key, attention.k_norm)
        y = builder.add_linear(
            add_bidirectional_attention(query, key, value, attention.num_heads, width, None),
            attention.projection_layer,
        )
        x = x + y * builder.add_parameter(block.lambda_1)
        y = builder.add_mlp(builder.add_norm(x, block.layernorm_after), mlp.fc1, mlp.activation_fn, mlp.fc2)
        x = x + y * builder.add_parameter(block.lambda_2)
    if config.vision_feature_layer == -1:
        x = builder.add_norm(x, tower.layernorm)
    grid_size = embeddings.patch_embeddings.patch_shape[0]
    x = group_patches(x.slice_from(1, axis=1), grid_size, round(1 / config.downsample_ratio), width).reshape(
        0, 0, -1
    )
    x = builder.add_norm(x, projector.layer_norm)
    _add_features_output(builder.add_mlp(x, projector.linear_1, projector.act, projector.linear_2), model)


def build_gemma3(builder: LayerBuilder, model: Any) -> None:
    tower, projector = model.vision_tower, model.multi_modal_projector
    x = _add_clip_encoder(builder, _add_tiles_input(builder, model), tower, len(tower.encoder.layers))[-1]
    x = builder.add_norm(x, tower.post_layernorm)
    x = group_patches(x, projector.patches_per_image, projector.kernel_size, tower.config.hidden_size)
    x = builder.add_norm(x.reduce("Mean", 2), projector.mm_soft_emb_norm)
    _add_features_output(x @ builder.add_parameter(projector.mm_input_projection_weight), model)


def _add_tiles_input(builder: LayerBuilder, model: Any) -> Value:
    height, width = np.broadcast_to(model.config.vision_config.image_size, 2).tolist()
    return builder.graph.add_input("pixel_values", np.float32, "num_tiles", 3, height, width)


def _add_features_output(features: Value, model: Any) -> None:
    """Declare `features`, shape [tile_count, tokens_per_tile, hidden_size], as the graph's output."""
    shape = (TILE_AXIS, "tokens_per_tile", model.config.text_config.hidden_size)
    features.graph.add_output("image_features", features, np.float32, *shape)


def _add_clip_encoder(builder: LayerBuilder, pixels: Value, tower: Any, layer_count: int) -> list[Value]:
    """Return the embeddings of `pixels`, then the output of each of the first `layer_count` layers.

    `pixels` is [tile_count, 3, height, width]; each result is [tile_count, token_count, width].
    """
    embeddings = tower.embeddings
    x = embed_patches(builder, pixels, embeddings.patch_embedding)
    if hasattr(embeddings, "class_embedding"):
        x = prepend_class_token(builder, x, embeddings.class_embedding, pixels.size(0))
    x = x + builder.add_parameter(embeddings.position_embedding.weight)
    hidden_states = [builder.add_norm(x, tower.pre_layrnorm) if hasattr(tower, "pre_layrnorm") else x]
    for block in tower.encoder.layers[:layer_count]:
        hidden_states.append(add_clip_block(builder, hidden_states[-1], block))
    return hidden_states


def _add_llava_features(builder: LayerBuilder, pixels: Value, model: Any) -> Value:
    """Map `pixels`, [tile_count, 3, height, width], to [tile_count, tokens_per_tile, hidden_size]."""
    config, tower, projector = model.config, model.vision_tower, model.multi_modal_projector
    layer_indices = np.atleast_1d(config.vision_feature_layer) % (tower.config.num_hidden_layers + 1)
    hidden_states = _add_clip_encoder(builder, pixels, tower, layer_indices.max())
    x = builder.graph.Concat(*(hidden_states[layer_index] for layer_index in layer_indices), axis=-1)
    if config.vision_feature_select_strategy == "default":
        x = x.slice_from(1, axis=1)
    return builder.add_mlp(x, projector.linear_1, projector.act, projector.linear_2)


def _select_best_resolution(image_sizes: Value, resolutions: np.ndarray) -> Value:
    """Return, per image, the smallest of the resolutions that preserve the most pixels.

    Args:
        image_sizes: Heights and widths, shape [image_count, 2], like the result.
        resolutions: The candidates, shape [resolution_count, 2].
    """
    graph = image_sizes.graph
    # In float64 and in the processor's order of operations, since the truncation decides ties.
    float_sizes = image_sizes.cast(np.float64).unsqueeze(1)
    scale = (graph.add_constant(resolutions.astype(np.float64)) / float_sizes).reduce("Min", 2).unsqueeze(2)
    pixel_counts = graph.Min(
        (float_sizes * scale).cast(np.int64).reduce("Prod", 2), image_sizes.reduce("Prod", 1).unsqueeze(1)
    )
    areas = resolutions.prod(axis=1)
    best_index = graph.ArgMax(pixel_counts * int(areas.max() + 1) - areas, axis=1, keepdims=0)
    return graph.add_constant(resolutions).take(best_index)
