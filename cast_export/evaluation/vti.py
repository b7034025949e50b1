"""VTI (Liu, Ye and Zou, 2024): steer every layer of the vision encoder and of the decoder."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from torch.nn.functional import normalize

from cast_export.architectures import Family
from cast_export.benchmarks.comparison import format_count
from cast_export.dialogue import Request
from cast_export.evaluation.demonstrations import create_demonstrations
from cast_export.evaluation.intervention import Intervention
from cast_export.evaluation.layers import find_decoder_layers, find_vision_layers, get_hidden_states, get_mlp
from cast_export.evaluation.methods import Method
from cast_export.evaluation.truncation import get_recall_key
from cast_export.evaluation.vti_directions import compute_textual_directions, compute_visual_directions
from cast_export.inference.generator import TorchGenerator
from cast_export.inference.kv_cache import CachedDecoder
from cast_export.inference.model import Model
from cast_export.inference.packing import EncodedRequest
from cast_export.utils.cache import compute_digest

CAPTION_STRENGTH, DEFAULT_STRENGTH = 0.4, 0.9
_STRENGTH_UNIT = 0.1  # of a hidden state's norm


def require_vti_support(method: Method, family: Family) -> None:
    """Raise `InputError` unless `family` has the layers that `method` steers. No weights are loaded."""
    visual_strength, _ = _get_strengths(method)
    find_decoder_layers(family.layout.model, family)
    if visual_strength:
        find_vision_layers(family.layout.model, family)


def create_vti_intervention(method: Method, model: Model) -> Intervention:
    """Return VTI, with the directions that `method.demonstration_data` gives for `model`."""
    dataset = method.demonstration_data
    assert dataset is not None
    visual_strength, textual_strength = _get_strengths(method)
    demonstrations = create_demonstrations(TorchGenerator("VTI demonstrations", model), dataset)
    visual = textual = None
    if visual_strength:
        images = [demonstration.image for demonstration in demonstrations]
        visual = Steering(compute_visual_directions(model, images), visual_strength)
    if textual_strength:
        textual = Steering(compute_textual_directions(model, demonstrations), textual_strength)
    return Intervention(
        decoder_factory=partial(VtiDecoder, visual, textual),
        decoder_key=compute_digest(["vti", visual and visual.key, textual and textual.key]),
        decoder_encodes_images=visual is not None,
        note=f"VTI: visual strength {visual_strength:g}, textual strength {textual_strength:g}, from "
        f"{format_count(len(demonstrations), 'image')} of {dataset.name}.",
    )


class Steering:
    """Rotates each layer's MLP output towards that layer's direction, and keeps its norm.

    Args:
        directions: Shape [layer_count, position_count, hidden_size]. An input with another token count
            gets their mean over positions.
        strength: The paper's α or β.
    """

    def __init__(self, directions: Tensor, strength: float) -> None:
        self.key = [xxhash.xxh3_128_hexdigest(directions.numpy().tobytes()), strength]
        self._offsets = [
            [_STRENGTH_UNIT * strength * normalize(vectors, dim=-1) for vectors in (layer, layer.mean(0))]
            for layer in directions
        ]

    @contextmanager
    def apply(self, layers: nn.ModuleList) -> Iterator[None]:
        """Steer `layers` within the block."""
        with ExitStack() as hooks:
            for index, layer in enumerate(layers):
                hooks.enter_context(get_mlp(layer).register_forward_hook(partial(self._steer_output, index)))
            yield

    def _steer_output(self, layer_index: int, _mlp: nn.Module, _args: Any, output: Any) -> Any:
        states = get_hidden_states(output)
        self._offsets[layer_index] = [offset.to(states.device) for offset in self._offsets[layer_index]]
        by_position, pooled = self._offsets[layer_index]
        offset = by_position if len(by_position) == states.shape[-2] else pooled
        norm = states.norm(dim=-1, keepdim=True, dtype=torch.float32)
        steered = (norm * normalize(states + norm * offset, dim=-1)).to(states.dtype)
        return (steered, *output[1:]) if isinstance(output, tuple) else steered


class VtiDecoder:
    """Encodes the images under `visual` steering, and decodes under `textual` steering. None omits either."""

    def __init__(
        self,
        visual: Steering | None,
        textual: Steering | None,
        model: Model,
        requests: Sequence[Request],
        encoded_requests: Sequence[EncodedRequest],
    ) -> None:
        if visual:
            # Uncached, because the feature cache's key does not include the steering.
            with visual.apply(find_vision_layers(model.network, model.family)):
                encoded_requests = [
                    EncodedRequest(model.image_encoder.encode_uncached(request.image), encoded.sequences)
                    if request.image
                    else encoded
                    for request, encoded in zip(requests, encoded_requests, strict=True)
                ]
        layers = find_decoder_layers(model.network, model.family)
        self._apply_steering: Any = partial(textual.apply, layers) if textual else nullcontext
        with self._apply_steering():
            self._decoder = CachedDecoder(model, model.pack_requests(encoded_requests))

    @property
    def logits(self) -> Tensor:
        """Next-token logits, shape [sequence_count, vocab_size]."""
        return self._decoder.logits

    def decode_step(self, tokens: Tensor) -> None:
        """Append `tokens`, shape [sequence_count]."""
        with self._apply_steering():
            self._decoder.decode_step(tokens)

    def filter_rows(self, rows: Tensor) -> None:
        """Keep only the sequences that the 1-D tensor `rows` indexes."""
        self._decoder.filter_rows(rows)


def _get_strengths(method: Method) -> tuple[float, float]:
    """Return the visual and the textual strength."""
    default = CAPTION_STRENGTH if get_recall_key(method.benchmark) else DEFAULT_STRENGTH
    strengths = method.strengths or (default,)
    return strengths[0], strengths[-1]
