"""Shrink any model type's default config until its model builds quickly, and run that model."""

import copy

import torch
import transformers
from torch.nn.functional import pad

VOCABULARY = 512
_DEPTHS = ("num_hidden_layers", "depth", "num_layers", "layers", "encoder_layers", "decoder_layers")
_HEADS = ("num_attention_heads", "num_heads", "attention_heads", "decoder_attention_heads")
_WIDTHS = ("hidden_size", "embed_dim", "d_model")
_CAPS = {
    "num_experts": 8,
    "num_local_experts": 8,
    "n_routed_experts": 8,
    "moe_num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_k": 2,
    "moe_top_k": 2,
    "n_group": 1,
    "topk_group": 1,
    "sliding_window": 8,
    "first_k_dense_replace": 1,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "encoder_attention_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "num_kv_shared_layers": 0,
    "max_position_embeddings": 4096,
}
# Defaults that do not build as they stand, or that tie one part's size to another's.
_IMAGE_VOCABULARY = {"<image>": 3, "<|extra_200|>": 4, "IMGIMGAZ": 5, "<|visual token 000000|>": 6}
_GLM = {"text_config": {"hidden_size": 512, "rope_parameters": {"partial_rotary_factor": 0.5}}}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_MOLMO = {"adapter_config": {"vision_feature_layer": [0]}}
_REPAIRS = {
    "apertus1p5": {
        "text_config": {"vocab_size": 266752, "hidden_size": 64},
        "vision_config": {"base_channels": 32, "latent_channels": 32},
        "audio_config": {"decoder_hidden_size": 64},
    },
    "chameleon": {"vocabulary_map": _IMAGE_VOCABULARY, "vq_config": {"channel_multiplier": [1]}},
    "cohere_compass": {
        "text_config": {"rope_parameters": {"full_attention": _ROPE, "sliding_attention": _ROPE}}
    },
    "deepseek_ocr2": {"text_config": {"mlp_layer_types": ["dense"] * 4}},
    "diffusion_gemma": {"text_config": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}},
    "emu3": {"vocabulary_map": _IMAGE_VOCABULARY, "vq_config": {"base_channels": 32, "hidden_size": 128}},
    "gemma3n": {
        "text_config": {"intermediate_size": [64] * 4},
        "vision_config": {"architecture": "mobilenetv5_base"},
        "audio_config": {"conf_num_hidden_layers": 1, "hidden_size": 64},
    },
    "granite4_vision": {
        "downsample_rate": "1/2",
        "deepstack_layer_map": [[-1, 0]],
        "spatial_target_layers": [0, 1, 2, 3],
    },
    "glm46v": _GLM,
    "glm4v": _GLM,
    "glm4v_moe": _GLM,
    "glmga": _GLM,
    "hunyuan_vl": {"text_config": {"head_dim": 128, "rope_parameters": {"mrope_section": [16] * 4}}},
    "inkling_mm_model": {
        "text_config": {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 2},
        "vision_config": {"n_layers": 1, "patch_size": 4},
    },
    "molmo2": _MOLMO,
    "molmo3": _MOLMO,
    "perception_lm": {
        "vision_config": {
            "architecture": "vit_pe_core_large_patch14_336",
            "model_args": {"embed_dim": 64, "depth": 1, "num_heads": 2},
        }
    },
    "pp_formulanet": {"vision_config": {"decoder_hidden_size": 128}},
    "qwen4_exp": {
        "text_config": {
            "indexer_n_heads": 2,
            "indexer_kv_heads": 1,
            "indexer_head_dim": 256,
            "indexer_budget": 16,
            "indexer_compress_ratio": 4,
        }
    },
    "qwen2_vl": {"vision_config": {"hidden_size": 512}},
    "qwen3_omni_moe_thinker": {"text_config": {"hidden_size": 512}},
    "step3p7": {"text_config": {"sliding_window": 8}},
}
# These models, and those with a Q-Former, take no prompt without an image.
_TEXT_MODULES = {"blip": "text_decoder", "kosmos-2": "text_model", "vision-encoder-decoder": "decoder"}


@torch.no_grad()
def compute_miniature_logits(model):
    """Return the logits of one forward pass on fixed tokens, with a random image if `model` requires one."""
    token_ids, config = torch.arange(10, 34)[None], model.config
    path = "language_model" if hasattr(model, "qformer") else _TEXT_MODULES.get(config.model_type, "")
    network = model.get_submodule(path)
    inputs = {"input_ids": token_ids}
    if network.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = token_ids
    generator = torch.Generator().manual_seed(0)
    match config.model_type:
        case "pix2struct":
            patches = torch.rand(1, 4, config.vision_config.patch_embed_hidden_size, generator=generator)
            inputs = {"flattened_patches": pad(patches, (2, 0), value=1), "decoder_input_ids": token_ids}
        case "pp_formulanet":
            side = config.vision_config.image_size
            pixels = torch.rand(1, 3, side, side, generator=generator)
            inputs = {"pixel_values": pixels, "decoder_input_ids": token_ids}
        case "udop":
            inputs["bbox"] = torch.rand(*token_ids.shape, 4, generator=generator)
        case "idefics":
            side = config.vision_config.image_size
            inputs["pixel_values"] = torch.rand(1, 1, 3, side, side, generator=generator)
            inputs["image_attention_mask"] = torch.ones(*token_ids.shape, 1, dtype=torch.long)
    return network(**inputs).logits


def build_miniature_config(model_type):
    config = transformers.AutoConfig.for_model(model_type).to_dict()
    _shrink_config(config, is_text=True)
    for part in filter(lambda value: isinstance(value, dict), config.values()):
        for field in part.keys() & {"out_hidden_size", "text_hidden_size"}:
            part[field] = config.get("text_config", config).get("hidden_size", part[field])
    _merge_config(config, copy.deepcopy(_REPAIRS.get(model_type, {})))
    return transformers.CONFIG_MAPPING[model_type].from_dict(config)


def _shrink_config(config, is_text):
    for field, value in config.items():
        if field == "per_layer_config" and value:
            config[field] = {3: next(iter(value.values()))}
        elif isinstance(value, dict):
            _shrink_config(
                value, is_text and any(word in field for word in ("text", "decoder", "llm", "encoder"))
            )
        elif type(value) is int and isinstance(field, str):
            config[field] = _cap_value(field, value)
    for field in filter(config.get, _DEPTHS):
        if type(layers := config[field]) is int:
            config[field] = kept = min(layers, 4 if is_text else 1)
            for name, value in config.items():
                if isinstance(value, list) and len(value) == layers > 3:
                    config[name] = value[:kept]
    heads = next((field for field in _HEADS if type(config.get(field)) is int), None)
    width = next((field for field in _WIDTHS if type(config.get(field)) is int), None)
    if heads and width:
        # Heads keep their size, which the rotary sections are cut to.
        config[width], config[heads] = config[width] // config[heads] * 4, 4
        if config.get("num_key_value_heads"):
            config["num_key_value_heads"] = 4 if "kv_lora_rank" in config else 2


def _cap_value(field, value):
    if "vocab" in field and "offset" not in field:
        return min(value, VOCABULARY)
    if field in ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"):
        return value if value < VOCABULARY else 0
    if any(word in field for word in ("intermediate", "ffn_dim", "mlp_dim")):
        return min(value, 64)
    return min(value, _CAPS.get(field, value))


def _merge_config(config, changes):
    for field, value in changes.items():
        if isinstance(value, dict) and isinstance(config.get(field), dict):
            _merge_config(config[field], value)
        else:
            config[field] = value
