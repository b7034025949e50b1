"""Visual contrastive decoding (Leng et al., 2024): contrast the logits of an image and a noised copy."""

import zlib
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from cast_export.dialogue import Request
from cast_export.evaluation.contrast import LogitContrast
from cast_export.inference.kv_cache import CachedDecoder
from cast_export.inference.model import Model
from cast_export.inference.packing import EncodedRequest

CONTRAST_WEIGHT = 1.0  # the paper's α
NOISE_STEP_COUNT = 500  # of 1,000


class ContrastiveDecoder(LogitContrast):
    """Decodes each request twice in lockstep: with its image, and with a noised copy."""

    def __init__(
        self, model: Model, requests: Sequence[Request], encoded_requests: Sequence[EncodedRequest]
    ) -> None:
        noisy_requests = [
            EncodedRequest(
                model.image_encoder.encode_uncached(image, partial(add_noise, image.key)), encoded.sequences
            )
            if (image := request.image)
            else encoded
            for request, encoded in zip(requests, encoded_requests, strict=True)
        ]
        clean, noisy = (
            CachedDecoder(model, model.pack_requests(batch)) for batch in (encoded_requests, noisy_requests)
        )
        super().__init__(clean, noisy, CONTRAST_WEIGHT)


def add_noise(key: str, pixels: Tensor) -> Tensor:
    """Apply forward diffusion on VCD's sigmoid schedule.

    Args:
        key: The image's key. It seeds the noise, so an image always gets the same noise.
        pixels: Normalized pixel values of any shape. The result has the same shape.
    """
    variances = torch.linspace(-6, 6, 1000).sigmoid() * (5e-3 - 1e-5) + 1e-5
    signal_fraction = (1 - variances[: NOISE_STEP_COUNT + 1]).prod()
    noise = torch.randn(pixels.shape, generator=torch.Generator().manual_seed(zlib.crc32(key.encode())))
    return signal_fraction.sqrt() * pixels + (1 - signal_fraction).sqrt() * noise
