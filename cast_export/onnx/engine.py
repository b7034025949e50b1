"""Run the three graphs of an export: from pixels and token ids to logits."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from cast_export.errors import InputError
from cast_export.generation.prompts import compute_common_prefix_length
from cast_export.onnx import layout
from cast_export.onnx.selection import read_graph_sets
from cast_export.onnx.sessions import CPU, CPU_DEVICE, Provider, get_tensor_devices, open_session

type Arrays = dict[str, np.ndarray]
_NUMPY_DTYPES = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(int64)": np.int64,
    "tensor(bool)": np.bool_,
}
_LAST_LOGITS_ONLY = {"num_logits_to_keep": np.array(1, np.int64)}


@dataclass(frozen=True)
class PrefillResult:
    """The decoder's state after a batch of prompts."""

    logits: np.ndarray  # [row_count, vocab_size], for the next token
    cache: Sequence[np.ndarray]  # keys and values, each [row_count, kv_head_count, token_count, head_dim]
    mask: np.ndarray  # [row_count, token_count]
    next_positions: np.ndarray  # [row_count]


class Engine:
    """The inference sessions of one export.

    Args:
        directory: The ONNX export.
        provider: Runs the vision encoder and the decoder. The embedding runs on the CPU.
        thread_count: Intra-op threads, or None for the default.
        graph_set: The graphs to load. The default is the export's first precision.
    """

    def __init__(
        self,
        directory: Path,
        provider: Provider,
        thread_count: int | None,
        graph_set: layout.GraphSet | None = None,
    ) -> None:
        self.provider = provider
        graph_set = graph_set or read_graph_sets(directory)[0]
        self.graph_paths = {graph: directory / graph_set.get_path(graph) for graph in layout.GRAPHS}
        self.vision = open_session(self.graph_paths[layout.VISION], provider, thread_count)
        self.embedding = open_session(self.graph_paths[layout.EMBEDDING], Provider(CPU), 1)
        self.decoder = open_session(self.graph_paths[layout.DECODER], provider, thread_count)
        self._inputs = {tensor.name: tensor for tensor in self.decoder.get_inputs()}
        self.past_names = [name for name in self._inputs if name.startswith("past_key_values.")]
        self.present_names = [name.replace("past_key_values", "present") for name in self.past_names]
        metadata = self.decoder.get_modelmeta().custom_metadata_map
        devices = get_tensor_devices(self.decoder)
        self.cache_devices = [devices.get(name, CPU_DEVICE) for name in self.past_names]
        # IOBinding copies an input from any other device once, at binding, and would miss in-place updates.
        self.writes_in_place = metadata["operators"] == "fused" and all(
            past in devices and devices[past] == devices.get(present)
            for past, present in zip(self.past_names, self.present_names, strict=True)
        )
        self.context_length = int(metadata["context_length"])
        self.image_token_id = int(metadata["image_token_id"])
        self._spatial_merge_size = int(
            metadata.get("spatial_merge_size", 0)
        )  # 0 unless positions have three axes

    def encode_images(self, inputs: Mapping[str, np.ndarray]) -> Arrays:
        """Return the vision encoder's outputs and `grids`, [image_count, 3], for a processor's `inputs`.

        The result is empty if `inputs` has no image.
        """
        if "pixel_values" not in inputs:
            return {}
        feed: Arrays = {
            tensor.name: np.asarray(inputs[tensor.name], _NUMPY_DTYPES[tensor.type])
            for tensor in self.vision.get_inputs()
        }
        try:
            chunk_results = [self.vision.run(None, chunk) for chunk in self._split_tiles(feed)]
        except InvalidArgument as error:
            raise InputError(
                f"The vision encoder rejects the processor's output: {error}. Check processor_args=SETTINGS."
            ) from error
        names = (tensor.name for tensor in self.vision.get_outputs())
        results = map(np.concatenate, zip(*chunk_results, strict=True))
        return dict(zip(names, results, strict=True)) | {
            "grids": feed.get("image_grid_thw", np.empty((0, 3)))
        }

    def _split_tiles(self, feed: Arrays) -> list[Arrays]:
        """Return the vision encoder's `feed` as one feed per tile, if it runs on a CPU and has such tiles.

        One tile's activations fit in a CPU's cache, and peak memory does not grow with the tile count.
        """
        if self.provider.name != CPU or self.vision.get_outputs()[0].shape[0] != layout.TILE_AXIS:
            return [feed]
        pixels = feed["pixel_values"]
        is_padded = "pixel_attention_mask" in feed  # SmolVLM pads each prompt's tiles with all-zero ones
        tile_indices = [
            index for index in np.ndindex(pixels.shape[:-3]) if not is_padded or pixels[index].any()
        ]
        return [
            {name: array[tuple(slice(start, start + 1) for start in index)] for name, array in feed.items()}
            for index in tile_indices
        ] or [feed]

    def _make_token_inputs(
        self, input_ids: np.ndarray, positions: np.ndarray, image_outputs: Arrays
    ) -> Arrays:
        """Return the decoder's per-token inputs.

        Args:
            input_ids: Shape [row_count, token_count].
            positions: The same shape, with a leading axis of 3 for multi-axis positions.
            image_outputs: The result of `encode_images`.
        """
        (embeds,) = self.embedding.run(None, {"input_ids": input_ids})
        is_image = (input_ids == self.image_token_id) & bool(image_outputs)
        feed = {"inputs_embeds": embeds, "position_ids": positions}
        if "token_type_ids" in self._inputs:
            feed["token_type_ids"] = is_image.astype(np.int64)
        if "deepstack_embeds" in self._inputs:
            feed["deepstack_embeds"] = np.zeros(
                (*input_ids.shape, *self._inputs["deepstack_embeds"].shape[2:]), np.float32
            )
        if image_outputs:
            features = image_outputs["image_features"].reshape(-1, embeds.shape[-1])
            if len(features) != is_image.sum():
                raise InputError(
                    f"The prompt has {is_image.sum()} image tokens and the vision encoder returned "
                    f"{len(features)} features. Check processor_args=SETTINGS."
                )
            embeds[is_image] = features
            if "deepstack_embeds" in feed:
                feed["deepstack_embeds"][is_image] = image_outputs["deepstack_features"]
        return feed

    def make_prompt_inputs(self, input_ids: np.ndarray, mask: np.ndarray, image_outputs: Arrays) -> Arrays:
        """Return the decoder's per-token inputs for left-padded prompts.

        Args:
            input_ids: Shape [row_count, token_count].
            mask: The attention mask, in the same shape.
            image_outputs: The result of `encode_images`.
        """
        if not self._spatial_merge_size:
            return self._make_token_inputs(input_ids, np.maximum(mask.cumsum(axis=1) - 1, 0), image_outputs)
        grids = iter(image_outputs["grids"][:, 1:] // self._spatial_merge_size if image_outputs else ())
        positions = np.zeros((3, *input_ids.shape), np.int64)
        for row, is_valid in enumerate(mask.astype(bool)):
            positions[:, row, is_valid] = _compute_grid_positions(
                input_ids[row, is_valid] == self.image_token_id, grids
            )
        return self._make_token_inputs(input_ids, positions, image_outputs)

    def make_step_inputs(self, input_ids: np.ndarray, positions: np.ndarray) -> Arrays:
        """Return the decoder's inputs for one decode step. Both arguments have shape [row_count]."""
        positions = positions[:, None]
        return self._make_token_inputs(
            input_ids[:, None], np.stack([positions] * 3) if self._spatial_merge_size else positions, {}
        )

    def prefill(
        self, token_inputs: Arrays, mask: np.ndarray, prefix: PrefillResult | None = None
    ) -> PrefillResult:
        """Run the decoder on a batch of prompts.

        Args:
            token_inputs: The result of `make_prompt_inputs`.
            mask: The attention mask, shape [row_count, prefix_length + token_count].
            prefix: The state after the preceding tokens, if any.
        """
        past = prefix.cache if prefix else [self.make_empty_cache(len(mask), 0)] * len(self.past_names)
        feed = (
            token_inputs
            | dict(zip(self.past_names, past, strict=True))
            | {"attention_mask": mask}
            | _LAST_LOGITS_ONLY
        )
        logits, *cache = self.decoder.run(["logits", *self.present_names], feed)
        last_positions = token_inputs["position_ids"].max(axis=-1).reshape(-1, len(mask)).max(axis=0)
        return PrefillResult(logits[:, -1], cache, mask, last_positions + 1)

    def prefill_prompts(
        self, prompts: Sequence[Sequence[int]], image_outputs: Arrays
    ) -> Iterator[PrefillResult]:
        """Yield a one-row result for each of `prompts`. Their common prefix is computed once.

        Args:
            prompts: Token ids of prompts about the same images.
            image_outputs: The result of `encode_images`.
        """
        prefix_length = (
            compute_common_prefix_length([input_ids[:-1] for input_ids in prompts]) if len(prompts) > 1 else 0
        )
        prefix = None
        for prompt in prompts:
            input_ids = np.array([prompt], np.int64)
            mask = np.ones_like(input_ids)
            token_inputs = self.make_prompt_inputs(input_ids, mask, image_outputs)
            if prefix_length and prefix is None:
                prefix = self.prefill(
                    _slice_tokens(token_inputs, slice(prefix_length)), mask[:, :prefix_length]
                )
            yield self.prefill(_slice_tokens(token_inputs, slice(prefix_length, None)), mask, prefix)

    def make_empty_cache(self, row_count: int, length: int) -> np.ndarray:
        """Return zeros of shape [row_count, kv_head_count, length, head_dim], in the cache's dtype."""
        past = self._inputs[self.past_names[0]]
        return np.zeros((row_count, past.shape[1], length, past.shape[3]), _NUMPY_DTYPES[past.type])


def _slice_tokens(token_inputs: Arrays, span: slice) -> Arrays:
    return {
        name: array[..., span] if name == "position_ids" else array[:, span]
        for name, array in token_inputs.items()
    }


def _compute_grid_positions(is_image: np.ndarray, grids: Iterator[np.ndarray]) -> np.ndarray:
    """Return Qwen's (time, row, column) positions, shape [3, token_count].

    A text token's position is one more than the largest position before it.

    Args:
        is_image: Shape [token_count].
        grids: Yields each image's height and width in tokens.
    """
    positions = np.empty((3, len(is_image)), np.int64)
    index = start = 0
    while index < len(is_image):
        offsets = (
            np.indices((1, *next(grids))).reshape(3, -1) if is_image[index] else np.zeros((3, 1), np.int64)
        )
        positions[:, index : index + offsets.shape[1]] = start + offsets
        index, start = index + offsets.shape[1], start + int(offsets.max()) + 1
    return positions
