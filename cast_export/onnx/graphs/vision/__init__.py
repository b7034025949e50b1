"""Vision encoder graphs, from the processor's pixels to one feature vector per image token.

Each builder takes a `LayerBuilder` and the multimodal base model, on the meta device.
"""

from cast_export.onnx.graphs.vision import qwen, tiled

LLAVA_VISION_TOWERS = ("clip_vision_model", "siglip_vision_model")
VISION_BUILDERS = {
    "idefics3": tiled.build_idefics3,
    "smolvlm": tiled.build_idefics3,
    "llava": tiled.build_llava,
    "llava_next": tiled.build_llava_next,
    "internvl": tiled.build_internvl,
    "gemma3": tiled.build_gemma3,
    "qwen2_vl": qwen.build_qwen_vl,
    "qwen2_5_vl": qwen.build_qwen_vl,
    "qwen3_vl": qwen.build_qwen_vl,
}
