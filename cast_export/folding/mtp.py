"""Make the MTP layers, which runtimes build from the decoder's config, agree with the baked config."""

import torch

from cast_export.checkpoints.shards import Shard, merge_shards
from cast_export.checkpoints.tensors import LazyTensor, Shape
from cast_export.folding.routes.base import Route


def convert_mtp_layers(shards: list[Shard], mtp_keys: tuple[str, ...], route: Route) -> bool:
    """Give each MTP attention the baked decoder's shapes and biases, without changing its output.

    Args:
        shards: The checkpoint's tensors. They are edited in place.
        mtp_keys: The keys of the MTP tensors.
        route: The fold route.

    Returns:
        False, with `shards` unchanged, if `route` cannot convert these layers.
    """
    if route.baked is route.base:
        return True
    prefix = f"{route.base.attentions[0]}."
    base_shapes, baked_shapes = (
        {name.removeprefix(prefix): shape for name, shape in layout.shapes.items() if name.startswith(prefix)}
        for layout in (route.base, route.baked)
    )
    output_name = f"{route.base.projections[0].removeprefix(prefix)}.weight"
    attentions = [key.removesuffix(output_name) for key in mtp_keys if key.endswith(f".{output_name}")]
    tensors = merge_shards(shards)
    stored_shapes: dict[str, Shape] = {key: tensors[key].shape for key in mtp_keys}
    is_like_decoder = bool(attentions) and all(
        stored_shapes.get(attention + name) == shape
        for attention in attentions
        for name, shape in base_shapes.items()
    )
    if not (route.converts_mtp_layers and is_like_decoder):
        return False
    shard_by_key = {key: shard for shard in shards for key in shard}
    for attention in attentions:
        for name, shape in baked_shapes.items():
            key, output_key = attention + name, attention + output_name
            shard = shard_by_key.get(key, shard_by_key[output_key])
            if name not in base_shapes:
                shard[key] = LazyTensor.from_tensor(torch.zeros(shape, dtype=tensors[output_key].dtype))
            elif shape != base_shapes[name]:
                shard[key] = route.resize_tensor(tensors[key], shape)
    return True
