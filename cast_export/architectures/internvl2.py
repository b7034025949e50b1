"""InternVL's original config, as the native class's. Its own code cannot generate on transformers 5."""

from cast_export.architectures.config import Config, read_json
from cast_export.architectures.source import ModelSource
from cast_export.errors import InputError

ORIGINAL_INTERNVL = "internvl_chat"
IMAGE_TOKEN = "<IMG_CONTEXT>"
_INTERNVL2_SYSTEM = "你是由上海人工智能实验室联合商汤科技开发的书生多模态大模型，英文名叫InternVL, 是一个有用无害的人工智能助手。"  # noqa: E501, RUF001
_INTERNVL2_5_SYSTEM = "你是书生·万象，英文名是InternVL，是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"  # noqa: E501, RUF001
# The system message and the end of a turn that each of the models' templates was trained with.
TEMPLATES = {
    "internlm2-chat": (_INTERNVL2_SYSTEM, "<|im_end|>"),
    "Hermes-2": (_INTERNVL2_SYSTEM, "<|im_end|>"),
    "internvl2_5": (_INTERNVL2_5_SYSTEM, "<|im_end|>\n"),
}
_DECODERS = {"internlm2": "Llama", "llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3"}
_TEXT_FIELDS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "hidden_act", "max_position_embeddings", "rms_norm_eps"),
    *("rope_theta", "rope_scaling", "pad_token_id", "bos_token_id", "eos_token_id", "attention_bias"),
    *("use_sliding_window", "sliding_window", "max_window_layers"),
)
_VISION_FIELDS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "hidden_act"),
    *("layer_norm_eps", "image_size", "patch_size"),
)


def read_added_tokens(source: ModelSource) -> dict[str, int]:
    path = source.directory / "tokenizer_config.json"
    added = read_json(path).get("added_tokens_decoder", {}) if path.is_file() else {}
    return {token["content"]: int(index) for index, token in added.items()}


def convert_config(source: ModelSource, original: Config) -> Config:
    text, vision = original.get("llm_config", {}), original.get("vision_config", {})
    for component, value, supported in (
        ("decoder", text.get("model_type"), _DECODERS),
        ("chat template", original.get("template"), TEMPLATES),
        ("pixel shuffle", original.get("ps_version"), ["v2"]),
        ("decoder bias", bool(text.get("bias")), [False]),
    ):
        if value not in supported:
            raise InputError(
                f"{source.name} cannot be converted to the native class: its {component} is {value}. "
                "Use one of the InternVL models whose names end in -hf."
            )
    decoder = _DECODERS[text["model_type"]]
    is_tied = text.get("tie_word_embeddings", False)
    tokens_per_side = int(vision["image_size"] // vision["patch_size"] * original["downsample_ratio"])
    return {
        "model_type": "internvl",
        "architectures": ["InternVLForConditionalGeneration"],
        "torch_dtype": original.get("dtype") or original.get("torch_dtype"),
        "downsample_ratio": original["downsample_ratio"],
        "vision_feature_layer": original["select_layer"],
        "image_seq_length": tokens_per_side**2,
        "image_token_id": read_added_tokens(source).get(IMAGE_TOKEN, 0),
        "tie_word_embeddings": is_tied,
        "text_config": {field: text[field] for field in _TEXT_FIELDS if field in text}
        | {
            "model_type": decoder.lower(),
            "architectures": [f"{decoder}ForCausalLM"],
            "tie_word_embeddings": is_tied,
        },
        "vision_config": {field: vision[field] for field in _VISION_FIELDS if field in vision}
        | {
            "attention_bias": vision.get("qkv_bias", False),
            "use_qk_norm": vision.get("qk_normalization", True),
            "norm_type": vision.get("norm_type", "rms_norm"),
        },
    }
