"""The `transformers.exporters` baseline for SmolVLM: its export, its quantizer, and greedy decoding.

The exporter writes one graph per component and leaves the generation loop to its caller.
"""

from pathlib import Path

import onnxruntime as ort
import torch
from PIL import Image
from safetensors import safe_open
from transformers import AutoModelForImageTextToText, AutoProcessor, DynamicCache
from transformers.exporters import (
    ExportedModel,
    OnnxConfig,
    OnnxExporter,
    OnnxRuntimeDynamicConfig,
    OnnxRuntimeQuantizer,
)


class ImageEncoder(torch.nn.Module):
    """The vision tower and the connector, which `export_for_generation` omits for SmolVLM."""

    def __init__(self, model):
        super().__init__()
        self.tower, self.connector = model.model.vision_model, model.model.connector

    def forward(self, pixel_values):
        return self.connector(self.tower(pixel_values=pixel_values).last_hidden_state)


def export_traced(baked: Path, output_directory: Path):
    """Export `baked` in float32, with dynamic shapes and ONNX Runtime's CPU fusions."""
    model = AutoModelForImageTextToText.from_pretrained(baked, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(baked, do_image_splitting=False)
    # Two images, because tracing makes an axis of size 1 static.
    images = [Image.new("RGB", (64, 48), "red")] * 2
    inputs = dict(processor(text="<image><image>Hi", images=images, return_tensors="pt"))
    exporter, config = OnnxExporter(), OnnxConfig(dynamic=True, ort_fusions="cpu")
    exported = exporter.export_for_generation(model, inputs, config)
    exported.components["image_encoder"] = export_image_encoder(model, inputs["pixel_values"][0])
    exported.save_pretrained(output_directory)


def export_image_encoder(model, tiles):
    """Trace the encoder on `tiles`, [tile_count, 3, height, width]. Only `tile_count` is dynamic."""
    config = OnnxConfig(
        dynamic=True, dynamic_shapes={"pixel_values": {0: torch.export.Dim.AUTO}}, ort_fusions="cpu"
    )
    return OnnxExporter().export(ImageEncoder(model), {"pixel_values": tiles}, config).components["model"]


def quantize_traced(float_directory: Path, output_directory: Path):
    """Apply the exporter's dynamic int8 quantizer to each graph, as `OnnxConfig(quantizer=...)` would."""
    exported = ExportedModel.from_pretrained(float_directory, device="cpu")
    # Without `reduce_range`, the products saturate on an x86 processor that lacks VNNI.
    config = OnnxRuntimeDynamicConfig(op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=True)
    for component in exported.components.values():
        component.program = OnnxRuntimeQuantizer(config).quantize(
            component.program, {}, exported.export_format
        )
    exported.save_pretrained(output_directory)


class TracedModel:
    """The graphs of `export_traced` on the exporter's own runners, with the token embedding of `baked`."""

    def __init__(self, directory: Path, baked: Path, thread_count: int):
        options = ort.SessionOptions()
        options.intra_op_num_threads = thread_count
        options.add_session_config_entry("session.force_spinning_stop", "1")  # as in cast-export
        self._exported = ExportedModel.from_pretrained(directory, device="cpu", session_options=options)
        with safe_open(baked / "model.safetensors", "pt") as weights:
            self._embedding = weights.get_tensor("model.text_model.embed_tokens.weight")

    def prefill(self, inputs):
        """Return the next-token logits, [vocab_size], for the processor's `inputs` for one prompt."""
        runners, config, input_ids = self._exported.runners, self._exported.config, inputs["input_ids"]
        embeds, self._position = self._embedding[input_ids].float(), input_ids.shape[1]
        features = runners["image_encoder"](pixel_values=inputs["pixel_values"][0])
        embeds[input_ids == config.image_token_id] = features.flatten(0, 1)
        output = runners["language_model"](
            inputs_embeds=embeds,
            position_ids=torch.arange(self._position)[None],
            cache=DynamicCache(config=config),
        )
        self._cache = output.cache
        return runners["lm_head"](input=output.last_hidden_state[:, -1:])[0, 0]

    def decode_step(self, token):
        """Append the token id `token` to the last prompt, and return the next-token logits."""
        output = self._exported.runners["decode"](
            input_ids=torch.tensor([[token]]),
            position_ids=torch.tensor([[self._position]]),
            cache=self._cache,
        )
        self._cache, self._position = output.cache, self._position + 1
        return output.logits[0, 0]

    def stream_tokens(self, inputs, token_count):
        """Yield `token_count` greedy token ids for `inputs`."""
        yield (token := self.prefill(inputs).argmax().item())
        for _ in range(token_count - 1):
            yield (token := self.decode_step(token).argmax().item())
