"""Tiny random checkpoints with working processors, one per adapter and decoder variant."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from cast_export.plan import Plan

WINDOW = 12
WORDS = ["Yes", "No", "yes", "no", "ĠYes", "ĠNo", "Ġyes", "Ġno"]
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
MROPE = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 3, 3]}


def build_tokenizer(*special, **named):
    """Byte-level, so any text tokenizes; yes and no are single tokens."""
    vocab = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    merges = [("e", "s"), ("Y", "es"), ("N", "o"), ("y", "es"), ("n", "o")]
    merges += [("Ġ", word) for word in WORDS[:4]]
    vocab += ["es", *WORDS]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(vocab)}, merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens([*vocab[:3], *special, *named.values()])
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>", **named
    )


def make_chat_template(image):
    return (
        "<s>{% for message in messages %}{{ message['role'] }}: "
        "{% if message['content'] is string %}{{ message['content'] }}{% else %}"
        "{% for part in message['content'] %}{% if part['type'] == 'image' %}" + image + "{% else %}"
        "{{ part['text'] }}{% endif %}{% endfor %}{% endif %}{{ '\n' }}{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )


def make_text_config(model_type, vocab_size=384, **changes):
    return {
        "model_type": model_type,
        "vocab_size": vocab_size,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    } | changes


def make_vision_config(**changes):
    return {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": 32,
        "patch_size": 8,
    } | changes


def make_square_size(side=32):
    return {"height": side, "width": side}


def build_llava(text):
    tokens = build_tokenizer("<image>")
    images = tf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=make_square_size())
    processor = tf.LlavaProcessor(
        images, tokens, 8, "default", make_chat_template("<image>"), num_additional_image_tokens=1
    )
    vision = make_vision_config(model_type="clip_vision_model")
    return processor, tf.LlavaConfig(
        text_config=text,
        vision_config=vision,
        image_token_index=processor.image_token_id,
        image_seq_length=16,
    )


def build_llava_next(text):
    grids = [[16, 32], [32, 16]]
    images = tf.LlavaNextImageProcessor(
        size={"shortest_edge": 16}, crop_size=make_square_size(16), image_grid_pinpoints=grids
    )
    processor = tf.LlavaNextProcessor(
        images,
        build_tokenizer("<image>"),
        8,
        "default",
        make_chat_template("<image>"),
        num_additional_image_tokens=1,
    )
    return processor, tf.LlavaNextConfig(
        text_config=text,
        vision_config=make_vision_config(model_type="clip_vision_model", image_size=16),
        image_token_index=processor.image_token_id,
        image_grid_pinpoints=grids,
    )


def build_llava_onevision(text):
    grids = [[16, 32], [32, 16]]
    images = tf.LlavaOnevisionImageProcessor(size=make_square_size(16), image_grid_pinpoints=grids)
    processor = tf.LlavaOnevisionProcessor(
        images,
        build_tokenizer("<image>", "<video>"),
        tf.LlavaOnevisionVideoProcessor(),
        4,
        "full",
        make_chat_template("<image>"),
    )
    return processor, tf.LlavaOnevisionConfig(
        text_config=text,
        vision_config=make_vision_config(
            model_type="siglip_vision_model", image_size=16, vision_use_head=False
        ),
        image_token_index=processor.image_token_id,
        video_token_index=processor.video_token_id,
        image_grid_pinpoints=grids,
    )


def build_idefics2(text):
    images = tf.Idefics2ImageProcessor(size={"shortest_edge": 24, "longest_edge": 32})
    processor = tf.Idefics2Processor(images, build_tokenizer(), 6, make_chat_template("<image>"))
    perceiver = {"hidden_size": 64, "resampler_n_latents": 6, "resampler_depth": 1, "resampler_n_heads": 2}
    return processor, tf.Idefics2Config(
        text_config=text,
        vision_config=make_vision_config(),
        perceiver_config=perceiver | {"resampler_head_dim": 16, "num_key_value_heads": 1},
        image_token_id=processor.image_token_id,
    )


def build_idefics3(text, prefix="Idefics3"):
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokens = build_tokenizer(
        "<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>", *tiles
    )
    images = getattr(tf, f"{prefix}ImageProcessor")(
        size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
    )
    video = [tf.SmolVLMVideoProcessor()] if prefix == "SmolVLM" else []
    processor = getattr(tf, f"{prefix}Processor")(
        images, tokens, *video, image_seq_len=4, chat_template=make_chat_template("<image>")
    )
    return processor, getattr(tf, f"{prefix}Config")(
        text_config=text,
        vision_config=make_vision_config(),
        image_token_id=processor.image_token_id,
        scale_factor=2,
        pad_token_id=0,
    )


def build_qwen(text, prefix, processor_prefix, **vision):
    tokens = build_tokenizer("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
    images = tf.Qwen2VLImageProcessor(size={"shortest_edge": 32 * 32, "longest_edge": 64 * 64}, patch_size=8)
    video = tf.Qwen3VLVideoProcessor() if processor_prefix == "Qwen3VL" else tf.Qwen2VLVideoProcessor()
    processor = getattr(tf, f"{processor_prefix}Processor")(
        images, tokens, video, make_chat_template(QWEN_IMAGE)
    )
    return processor, getattr(tf, f"{prefix}Config")(
        text_config=text,
        vision_config={"depth": 2, "num_heads": 2, "patch_size": 8} | vision,
        image_token_id=processor.image_token_id,
        video_token_id=processor.video_token_id,
        vision_start_token_id=tokens.convert_tokens_to_ids("<|vision_start|>"),
        vision_end_token_id=tokens.convert_tokens_to_ids("<|vision_end|>"),
    )


def build_qwen2_vl(text):
    return build_qwen(text, "Qwen2VL", "Qwen2VL", embed_dim=32, hidden_size=text["hidden_size"])


def build_qwen3(model_type, prefix, vision=(), **changes):
    rope = MROPE | {"mrope_section": [4, 2, 2], "mrope_interleaved": True}
    text = make_text_config(
        model_type, **{"head_dim": 16, "hidden_size": 48, "rope_parameters": rope} | changes
    )
    sizes = {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 48, "num_position_embeddings": 16}
    return build_qwen(text, prefix, "Qwen3VL", **sizes, **dict(vision))


def build_qwen3_5(model_type, prefix, **changes):
    return build_qwen3(
        model_type,
        prefix,
        head_dim=32,
        rope_parameters=MROPE
        | {"mrope_section": [4, 2, 2], "mrope_interleaved": True, "partial_rotary_factor": 0.5},
        num_hidden_layers=4,
        layer_types=["linear_attention", "full_attention"] * 2,
        linear_key_head_dim=8,
        linear_value_head_dim=8,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        **changes,
    )


def build_internvl(text):
    tokens = build_tokenizer(
        start_image_token="<img>",
        end_image_token="</img>",
        context_image_token="<IMG_CONTEXT>",
        video_token="<video>",
    )
    images = tf.GotOcr2ImageProcessor(size=make_square_size(), max_patches=2)
    processor = tf.InternVLProcessor(
        images, tokens, tf.InternVLVideoProcessor(), 4, make_chat_template("<IMG_CONTEXT>")
    )
    return processor, tf.InternVLConfig(
        text_config=text,
        vision_config=make_vision_config(attention_bias=True),
        image_token_id=processor.image_token_id,
        image_seq_length=4,
        tie_word_embeddings=False,
    )


def build_gemma3(text):
    tokens = build_tokenizer(
        boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft_token>"
    )
    processor = tf.Gemma3Processor(
        tf.Gemma3ImageProcessor(size=make_square_size()),
        tokens,
        make_chat_template("<start_of_image>"),
        image_seq_length=4,
    )
    return processor, tf.Gemma3Config(
        text_config=text,
        vision_config=make_vision_config(vision_use_head=False),
        mm_tokens_per_image=4,
        boi_token_index=tokens.boi_token_id,
        eoi_token_index=tokens.eoi_token_id,
        image_token_index=tokens.image_token_id,
    )


def build_paligemma(text):
    images = tf.SiglipImageProcessor(size=make_square_size())
    images.image_seq_length = 16
    processor = tf.PaliGemmaProcessor(images, build_tokenizer("<image>"))
    return processor, tf.PaliGemmaConfig(
        text_config=text | {"vocab_size": 1440, "head_dim": 24},
        vision_config=make_vision_config(model_type="siglip_vision_model", vision_use_head=False),
        image_token_index=processor.image_token_id,
        projection_dim=64,
        hidden_size=64,
    )


def build_mistral3(text):
    images = tf.PixtralImageProcessor(size={"longest_edge": 48}, patch_size=8)
    tokens = build_tokenizer("[IMG]", "[IMG_BREAK]", "[IMG_END]")
    processor = tf.PixtralProcessor(images, tokens, 8, 2, make_chat_template("[IMG]"))
    return processor, tf.Mistral3Config(
        text_config=text,
        vision_config=make_vision_config(model_type="pixtral", image_size=48, head_dim=16),
        image_token_index=processor.image_token_id,
        tie_word_embeddings=False,
    )


_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_DEEPSTACK = {"deepstack_visual_indexes": [0]}
_WINDOWED = {
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "query_pre_attn_scalar": 20,
}
_BUILDERS = {
    "llava": lambda: build_llava(make_text_config("llama")),
    "idefics3": lambda: build_idefics3(make_text_config("llama")),
    "llava_phi3": lambda: build_llava(make_text_config("phi3", sliding_window=WINDOW)),
    "llava_next": lambda: build_llava_next(make_text_config("llama")),
    "llava_next_mistral": lambda: build_llava_next(make_text_config("mistral", sliding_window=None)),
    "llava_onevision": lambda: build_llava_onevision(make_text_config("qwen2")),
    "idefics2": lambda: build_idefics2(make_text_config("mistral", sliding_window=WINDOW)),
    "smolvlm": lambda: build_idefics3(make_text_config("llama"), "SmolVLM"),
    "qwen2_vl": lambda: build_qwen2_vl(make_text_config("qwen2_vl_text", rope_parameters=dict(MROPE))),
    "qwen2_5_vl": lambda: build_qwen(
        make_text_config("qwen2_5_vl_text", rope_parameters=dict(MROPE)),
        "Qwen2_5_VL",
        "Qwen2_5_VL",
        hidden_size=32,
        intermediate_size=48,
        out_hidden_size=64,
        window_size=32,
        fullatt_block_indexes=[1],
    ),
    "qwen3_vl": lambda: build_qwen3("qwen3_vl_text", "Qwen3VL", _DEEPSTACK),
    "qwen3_vl_moe": lambda: build_qwen3("qwen3_vl_moe_text", "Qwen3VLMoe", _DEEPSTACK, **_EXPERTS),
    "qwen3_5": lambda: build_qwen3_5("qwen3_5_text", "Qwen3_5"),
    "qwen3_5_moe": lambda: build_qwen3_5(
        "qwen3_5_moe_text", "Qwen3_5Moe", shared_expert_intermediate_size=16, **_EXPERTS
    ),
    "internvl": lambda: build_internvl(make_text_config("qwen2")),
    "internvl_qwen3": lambda: build_internvl(make_text_config("qwen3", head_dim=24)),
    "gemma3": lambda: build_gemma3(make_text_config("gemma3_text", head_dim=24, **_WINDOWED)),
    "paligemma": lambda: build_paligemma(make_text_config("gemma")),
    "paligemma2": lambda: build_paligemma(
        make_text_config("gemma2", attn_logit_softcapping=5.0, **_WINDOWED)
    ),
    "mistral3": lambda: build_mistral3(make_text_config("mistral", head_dim=24, sliding_window=None)),
}
TINY_FAMILIES = list(_BUILDERS)


def randomize_weights(model, seed=0):
    """Weights at which every input, bias and norm matters to the logits."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim > 1:
                fan_in = parameter.shape[-1] if parameter.ndim < 4 else parameter[0].numel()
                parameter.copy_(noise * fan_in**-0.5)
            else:
                parameter.add_(noise * 0.1)
    return model.eval()


def build_tiny_model(name, directory, dtype=torch.float32, **save_options):
    """Save a seeded checkpoint and its processor in `directory`, and return that directory."""
    return save_tiny_model(*_BUILDERS[name](), directory, dtype, **save_options)


def save_tiny_model(processor, config, directory, dtype=torch.float32, **save_options):
    torch.manual_seed(0)
    model = randomize_weights(tf.AutoModelForImageTextToText.from_config(config))
    model.generation_config = tf.GenerationConfig(pad_token_id=0, bos_token_id=1, eos_token_id=2)
    model.to(dtype).save_pretrained(directory, **save_options)
    processor.save_pretrained(directory)
    return Path(directory)


def make_random_plan(family, seed=0):
    """Steers about half of the heads, and always the first."""
    random = np.random.default_rng(seed)
    shape = (len(family.projections), family.head_count)
    steered = random.random(shape) < 0.5
    steered[0, 0] = True
    return Plan(random.normal(0, 0.5, (*shape, family.head_dim)), steered * random.uniform(0.5, 2, shape))


def add_random_gates(plan, seed=0):
    """A random model has no constant input, so these gates only give `gate · x` a magnitude near 1."""
    layer_count, width = plan.offsets.shape
    gates = np.random.default_rng(seed).normal(0, 2 * width**-0.5, (layer_count, width))
    return replace(plan, gates=gates.astype(np.float32))
