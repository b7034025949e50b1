"""Estimate VTI's visual and textual directions from demonstrations, through the tensor cache."""

import zlib
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from cast_export.dialogue import ImageSource
from cast_export.errors import InputError
from cast_export.evaluation.demonstrations import Demonstration
from cast_export.evaluation.layers import find_decoder_layers, find_vision_layers, record_outputs
from cast_export.inference.generation import require_finite
from cast_export.inference.model import Model
from cast_export.inference.packing import EncodedRequest
from cast_export.inference.tensor_cache import TensorCache
from cast_export.utils.progress import track_progress

MASKED_FRACTION = 0.99
MASK_COUNT = 2  # per image
VISUAL_IMAGE_COUNT = 16
_CHANNEL_COUNT = 3


@torch.no_grad()
def compute_visual_directions(model: Model, images: Sequence[ImageSource]) -> Tensor:
    """Return the direction from an image's hidden states to their mean over masked copies of it.

    Returns:
        Shape [layer_count, position_count, hidden_size]. `position_count` is 1 unless the vision encoder
        has the same token count for every tile of `images`.
    """
    images = images[:VISUAL_IMAGE_COUNT]
    cache = TensorCache("vti visual", model.image_encoder.key, MASKED_FRACTION, MASK_COUNT)
    key = [image.key for image in images]
    if entry := cache.get(key):
        return entry["directions"]
    differences = [
        _compute_visual_difference(model, image) for image in track_progress(images, "VTI visual directions")
    ]
    if len({difference.shape for difference in differences}) > 1:
        differences = [difference.mean(1, keepdim=True) for difference in differences]
    directions = [
        compute_principal_direction(torch.stack([difference[:, position] for difference in differences]))
        for position in range(differences[0].shape[1])
    ]
    return cache.put(key, {"directions": torch.stack(directions, dim=1)})["directions"]


@torch.no_grad()
def compute_textual_directions(model: Model, demonstrations: Sequence[Demonstration]) -> Tensor:
    """Return the direction from a hallucinated to a correct caption, shape [layer_count, 1, hidden_size]."""
    cache = TensorCache("vti textual", model.key)
    key = [(image.key, *texts) for image, *texts in demonstrations]
    if entry := cache.get(key):
        return entry["directions"]
    differences = [
        _compute_textual_difference(model, demonstration)
        for demonstration in track_progress(demonstrations, "VTI textual directions")
    ]
    directions = compute_principal_direction(torch.stack(differences))[:, None]
    return cache.put(key, {"directions": directions})["directions"]


def compute_principal_direction(differences: Tensor) -> Tensor:
    """Return the mean of `differences` plus their first principal component, signed to agree with it.

    Args:
        differences: Shape [sample_count, layer_count, hidden_size]. The result omits the first axis.
    """
    samples = differences.flatten(1).float()
    require_finite(samples.abs())
    mean = samples.mean(0)
    centered = samples - mean
    # The Gram matrix has the same spectrum as the covariance, and is far smaller.
    weights = torch.linalg.eigh(centered @ centered.T).eigenvectors[:, -1]
    component = torch.nn.functional.normalize(weights @ centered, dim=0)
    return (mean + component * (component @ mean).sign()).view(differences.shape[1:])


def mask_patches(seed_key: str, patch_size: int, pixels: Tensor) -> Tensor:
    """Return `pixels` with `MASKED_FRACTION` of each tile's patches set to that tile's mean color.

    Args:
        seed_key: Seeds the selection of patches.
        patch_size: The side of a patch, in pixels.
        pixels: Shape [..., 3, height, width], or [patch_count, 3 * values_per_channel] as in Qwen.
    """
    generator = torch.Generator().manual_seed(zlib.crc32(seed_key.encode()))

    def sample_mask(*shape: int) -> Tensor:
        ranks = torch.rand(shape, generator=generator).argsort(-1)
        return ranks < int(MASKED_FRACTION * shape[-1])

    if pixels.ndim == 2:
        patches = pixels.unflatten(1, (_CHANNEL_COUNT, -1))
        is_masked = sample_mask(len(patches))[:, None, None]
        return torch.where(is_masked, patches.mean((0, 2), keepdim=True), patches).flatten(1)
    if pixels.ndim < 4 or pixels.shape[-3] != _CHANNEL_COUNT:
        raise InputError(
            f"compare=vti cannot mask pixel values of shape {list(pixels.shape)}. "
            "Give compare=vti:0,STRENGTH for the textual direction alone."
        )
    rows, columns = (torch.arange(size) // patch_size for size in pixels.shape[-2:])
    patch_indices = rows[:, None] * (columns[-1] + 1) + columns
    is_masked = sample_mask(*pixels.shape[:-3], 1, int(patch_indices.max()) + 1)[..., patch_indices]
    return torch.where(is_masked, pixels.mean((-2, -1), keepdim=True), pixels)


def _compute_visual_difference(model: Model, image: ImageSource) -> Tensor:
    """Return the masked minus the clean hidden states, shape [layer_count, position_count, hidden_size]."""
    layers = find_vision_layers(model.network, model.family)
    patch_size = int(torch.tensor(model.network.config.vision_config.patch_size).max())  # one or two sides
    transforms: list[Callable[[Tensor], Tensor]] = [torch.clone]
    transforms += [partial(mask_patches, f"{image.key} {index}", patch_size) for index in range(MASK_COUNT)]
    states = []
    for transform_pixels in transforms:
        with record_outputs(layers) as outputs:
            model.image_encoder.encode_uncached(image, transform_pixels)
        # The mean is over tiles, or over all patches if the encoder has no tile axis.
        states.append(torch.stack([torch.atleast_2d(output.float().mean(0)) for output in outputs]))
    clean, *masked = states
    return (torch.stack(masked).mean(0) - clean).bfloat16()  # 16 bits, because all images' stay in memory


def _compute_textual_difference(model: Model, demonstration: Demonstration) -> Tensor:
    """Return the correct minus the hallucinated caption's last states, shape [layer_count, hidden_size]."""
    image_source, prompt, *captions = demonstration
    (image,) = model.image_encoder.encode_images([image_source])
    tokenizer = model.prompt_encoder.tokenizer
    sequences = [
        model.encode_prompt(image, prompt, tokenizer.encode(caption, add_special_tokens=False))
        for caption in captions
    ]
    packed = model.pack_requests([EncodedRequest(image, sequences)])
    indices = packed.get_last_indices()
    with record_outputs(find_decoder_layers(model.network, model.family), indices) as outputs:
        model.compute_logits(packed, indices)
    correct, hallucinated = torch.stack(list(outputs), dim=1).float()
    return correct - hallucinated
