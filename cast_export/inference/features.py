"""Encode each image once, and cache the features that the decoder receives."""

import copy
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from cast_export.dialogue import ImageSource
from cast_export.errors import InputError
from cast_export.generation.image_errors import make_image_error
from cast_export.generation.prompts import PromptEncoder, PromptTemplateEncoding
from cast_export.inference.tensor_cache import TensorCache
from cast_export.utils.cache import compute_digest

POSITION_OFFSET = "position_offset"
"""The `Tokens` key of each token's rotary position minus its index, shape [token_count, axis_count]."""

_DECODER_INPUTS = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "visual_pos_masks"}


@dataclass(frozen=True)
class EncodedImageFeatures:
    """`features[0]` replaces the image tokens' embeddings. Further feature levels feed deeper layers."""

    template_encoding: PromptTemplateEncoding
    features: Tensor | None  # [level_count, image_token_count, hidden_size]; None without an image


class _DecoderInputCaptured(Exception):
    """Aborts a forward pass at the decoder input. `args[0]` holds the decoder's keyword arguments."""


class ImageEncoder:
    """Captures image features at the decoder input, so it needs no family-specific code."""

    def __init__(
        self, network: Any, decoder: nn.Module, prompt_encoder: PromptEncoder, weights_digest: str
    ) -> None:
        self._network, self._decoder, self._prompt_encoder = network, decoder, prompt_encoder
        self._weights_digest = weights_digest  # of every parameter outside the decoder

    @cached_property
    def key(self) -> str:
        """Excludes the decoder, so that a base model and its baked copies share cached features."""
        processor = self._prompt_encoder.processor
        config = self._network.config.to_dict()
        config_fields = {
            name: value
            for name, value in config.items()
            if name not in ("text_config", "transformers_version", "_name_or_path") and "cast" not in name
        }
        return compute_digest(
            [
                self._weights_digest,
                _hash_tokenizer(self._prompt_encoder.tokenizer),
                config_fields,
                processor.to_dict() | {"image_processor": processor.image_processor.to_dict()},
                processor.chat_template,
                self._text_only_features.template_encoding.tokens["input_ids"].tolist(),
                self._network.dtype,
                self._network.device.type,
            ]
        )

    def encode_images(self, images: Sequence[ImageSource | None]) -> Iterator[EncodedImageFeatures]:
        """Yield the features of `images` in order. The next image is preprocessed in a background thread."""
        with ThreadPoolExecutor(1) as executor:
            next_future = None
            for image, next_image in zip(images, [*images[1:], None], strict=False):
                future, next_future = next_future, None
                if next_image is not None and not self._cache.has(next_image.key):
                    next_future = executor.submit(self._preprocess_image, next_image)
                if image is None:
                    yield self._text_only_features
                elif entry := self._cache.get(image.key):
                    features = entry.pop("features")
                    yield EncodedImageFeatures(
                        PromptTemplateEncoding(
                            {name: column.numpy() for name, column in entry.items()}, {}, True
                        ),
                        features,
                    )
                else:
                    encoded = self.compute_features(
                        future.result() if future else self._prompt_encoder.encode_template(image), [image]
                    )
                    assert encoded.features is not None
                    token_tensors = {
                        name: torch.from_numpy(column)
                        for name, column in encoded.template_encoding.tokens.items()
                    }
                    self._cache.put(image.key, token_tensors | {"features": encoded.features})
                    yield encoded

    def encode_uncached(
        self, image: ImageSource, transform_pixels: Callable[[Tensor], Tensor] = torch.clone
    ) -> EncodedImageFeatures:
        """Return features without reading or writing the cache.

        Args:
            image: The image to encode.
            transform_pixels: Applied to the processor's `pixel_values`. It must keep their shape.
        """
        template = self._prompt_encoder.encode_template(image)
        pixels = transform_pixels(torch.from_numpy(template.image_inputs["pixel_values"])).numpy()
        return self.compute_features(
            PromptTemplateEncoding(template.tokens, template.image_inputs | {"pixel_values": pixels}, True),
            [image],
        )

    @cached_property
    def _cache(self) -> TensorCache:
        return TensorCache("features", self.key)

    @cached_property
    def _text_only_features(self) -> EncodedImageFeatures:
        return self.compute_features(self._prompt_encoder.encode_template(None), [])

    @cached_property
    def _background_prompt_encoder(self) -> PromptEncoder:
        return copy.deepcopy(self._prompt_encoder)  # tokenizers are not thread-safe

    def _preprocess_image(self, image: ImageSource) -> PromptTemplateEncoding:
        return self._background_prompt_encoder.encode_template(image)

    def compute_features(
        self, template: PromptTemplateEncoding, images: Sequence[ImageSource]
    ) -> EncodedImageFeatures:
        """Run the vision encoder on `template`, the processor's output for `images`, without the cache."""
        arrays = {name: column[None] for name, column in template.tokens.items()} | template.image_inputs
        try:
            decoder_inputs = self._capture_decoder_inputs(move_to_device(arrays, self._network))
        except (ValueError, RuntimeError, ZeroDivisionError) as error:
            if not images or "memory" in str(error):  # the caller handles an out-of-memory error
                raise
            raise make_image_error(images, error) from error
        ids = template.tokens["input_ids"]
        token_indices = np.arange(len(ids))[:, None]
        positions = decoder_inputs.get("position_ids")
        offsets = (
            0 * token_indices
            if positions is None
            else positions.reshape(-1, len(ids)).T.cpu().numpy() - token_indices
        )
        positioned = PromptTemplateEncoding(
            template.tokens | {POSITION_OFFSET: offsets}, {}, template.has_image
        )
        if not template.has_image:
            return EncodedImageFeatures(positioned, None)
        is_image = ids == getattr(self._network.config, "image_token_id", None)
        tensor_names = {name for name, value in decoder_inputs.items() if isinstance(value, Tensor)}
        if not is_image.any() or "inputs_embeds" not in tensor_names or tensor_names - _DECODER_INPUTS:
            raise InputError(
                f"{self._network.config.model_type} does not pass images to its decoder as token embeddings "
                "alone, so it cannot be calibrated or evaluated. `cast-export fold` still takes a plan."
            )
        feature_levels = [
            decoder_inputs["inputs_embeds"][0, is_image],
            *(decoder_inputs.get("deepstack_visual_embeds") or ()),
        ]
        return EncodedImageFeatures(positioned, torch.stack([level.cpu() for level in feature_levels]))

    @torch.no_grad()
    def _capture_decoder_inputs(self, inputs: dict[str, Tensor]) -> dict[str, Any]:
        """Return the decoder's keyword arguments for `inputs`, the processor's output as a batch of one."""

        def capture_inputs(_decoder: nn.Module, _args: Any, kwargs: dict[str, Any]) -> None:
            raise _DecoderInputCaptured(kwargs)

        try:
            with self._decoder.register_forward_pre_hook(capture_inputs, with_kwargs=True):
                self._network(**inputs, attention_mask=torch.ones_like(inputs["input_ids"]), use_cache=False)
        except _DecoderInputCaptured as captured:
            return captured.args[0]
        raise InputError("The adapter's decoder is not run by this model. Correct its `decoder` path.")


def _hash_tokenizer(tokenizer: Any) -> str:
    """Hash the vocabulary, merges, added tokens, normalizer and special tokens."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    definition = backend.to_str() if backend else str(sorted(tokenizer.get_vocab().items()))
    return xxhash.xxh3_128_hexdigest(f"{definition} {tokenizer.special_tokens_map}".encode())


def move_to_device(arrays: dict[str, Any], network: Any) -> dict[str, Tensor]:
    """Convert `arrays` of any shape to tensors on `network`'s device, casting floats to its dtype."""
    tensors = {name: torch.as_tensor(value) for name, value in arrays.items()}
    return {
        name: value.to(network.device, network.dtype if value.is_floating_point() else None)
        for name, value in tensors.items()
    }
