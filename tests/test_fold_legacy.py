"""Models that transformers has no class for: InternVL2's original layout, and Qwen-VL-Chat."""

import io
import json
import re

import pytest
import sentencepiece
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import linear, scaled_dot_product_attention
from transformers import AutoProcessor, Qwen2Tokenizer

from cast_export.architectures.source import resolve_model_source
from cast_export.checkpoints.native import open_native_source
from cast_export.errors import InputError
from tests.helpers import tiny_models
from tests.helpers.folding import assert_equals_hooks, edit_json, fold_random_plan, make_messages

SENTENCES = ["Is there a cat in the image?", "Yes, there are 2 cats.\nNo dog.", "Please describe this image."]
ADDED = ["<img>", "</img>", "<IMG_CONTEXT>"]
ORIGINAL_NAMES = {
    "vision_tower.": "vision_model.",
    "cls_token": "class_embedding",
    "position_embeddings": "position_embedding",
    "patch_embeddings.projection": "patch_embedding",
    "encoder.layer.": "encoder.layers.",
    "lambda_": "ls",
    "attention.projection_layer": "attn.proj",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "multi_modal_projector.layer_norm": "mlp1.0",
    "multi_modal_projector.linear_1": "mlp1.1",
    "multi_modal_projector.linear_2": "mlp1.3",
}
INTERNLM2_NAMES = {
    "embed_tokens": "tok_embeddings",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "lm_head": "output",
}


def write_internlm2_tokenizer(directory):
    """As in InternLM2, the chat tokens take over two unused pieces, and the image tokens come last."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(SENTENCES * 5),
        model_writer=model,
        model_type="bpe",
        vocab_size=320,
        byte_fallback=True,
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        user_defined_symbols=["[UNUSED_TOKEN_145]", "[UNUSED_TOKEN_146]"],
        minloglevel=2,
    )
    (directory / "tokenizer.model").write_bytes(model.getvalue())
    added = dict(enumerate(["<unk>", "<s>", "</s>", "<|im_end|>", "<|im_start|>"])) | dict(
        enumerate(ADDED, 320)
    )
    decoder = {index: {"content": token, "special": True} for index, token in added.items()}
    (directory / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": decoder}))


def write_qwen2_tokenizer(directory):
    core = tiny_models.build_tokenizer().backend_tokenizer.model
    core.save(str(directory))
    names = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *ADDED]
    first = len(json.loads((directory / "vocab.json").read_text()))
    decoder = {index: {"content": token, "special": True} for index, token in enumerate(names, first)}
    settings = {"added_tokens_decoder": decoder, "tokenizer_class": Qwen2Tokenizer.__name__}
    (directory / "tokenizer_config.json").write_text(json.dumps(settings))


def build_original_internvl(directory, decoder):
    """A tiny native model's tensors, and the same in the original layout."""
    text = tiny_models.make_text_config("llama" if decoder == "internlm2" else decoder)
    native = load_file(
        tiny_models.save_tiny_model(*tiny_models.build_internvl(text), directory / "native")
        / "model.safetensors"
    )
    tensors = {}
    for key, tensor in native.items():
        if re.search(r"\.[qkv]_proj", key) and (key.startswith("vision") or decoder == "internlm2"):
            q, k, v = (native[re.sub(r"[qkv]_proj", f"{part}_proj", key)] for part in "qkv")
            if key.startswith("vision"):
                key, tensor = re.sub(r"attention\.._proj", "attn.qkv", key), torch.cat([q, k, v])
            else:
                key = re.sub(r"self_attn\.._proj", "attention.wqkv", key)
                tensor = torch.cat([q[:32], k[:16], v[:16], q[32:], k[16:], v[16:]])
        for new, old in (ORIGINAL_NAMES | (INTERNLM2_NAMES if decoder == "internlm2" else {})).items():
            key = key.replace(new, old)
        tensors[key] = tensor
    original = directory / "original"
    original.mkdir()
    save_file(tensors, original / "model.safetensors")
    config = {
        "model_type": "internvl_chat",
        "template": "internlm2-chat",
        "ps_version": "v2",
        "select_layer": -1,
        "downsample_ratio": 0.5,
        "max_dynamic_patch": 2,
        "llm_config": text | {"model_type": decoder},
        "vision_config": tiny_models.make_vision_config(
            qkv_bias=True, qk_normalization=False, norm_type="layer_norm"
        ),
    }
    (original / "config.json").write_text(json.dumps(config))
    (write_internlm2_tokenizer if decoder == "internlm2" else write_qwen2_tokenizer)(original)
    return native, original


@pytest.mark.parametrize("decoder", ["internlm2", "qwen2"])
def test_fold_original_internvl_is_converted(decoder, tmp_path):
    native, original = build_original_internvl(tmp_path, decoder)
    family, plan, _ = fold_random_plan(original, tmp_path / "baked")
    source = resolve_model_source(original)
    with open_native_source(source) as converted:
        assert converted.describe() == source.describe()
        tensors = load_file(converted.directory / "model.safetensors")
        assert tensors.keys() == native.keys()
        assert all(torch.equal(tensor, native[key]) for key, tensor in tensors.items())
        assert_equals_hooks(converted.directory, tmp_path / "baked", family, plan)
    assert not converted.directory.exists()


def test_internvl_converted_tokenizer_equals_sentencepiece(tmp_path):
    _, original = build_original_internvl(tmp_path, "internlm2")
    fold_random_plan(original, tmp_path / "baked")
    processor = AutoProcessor.from_pretrained(tmp_path / "baked")
    reference = sentencepiece.SentencePieceProcessor(str(original / "tokenizer.model"))
    for text in [*SENTENCES, "  Café 猫  there\n"]:
        ids = processor.tokenizer.encode(f"<|im_start|>{text}<|im_end|><IMG_CONTEXT>")
        assert ids == [1, 4, *reference.encode(text), 3, 322]
        assert processor.decode(ids, skip_special_tokens=True) == text
    prompt = processor.apply_chat_template(make_messages("Why?"), add_generation_prompt=True)
    assert prompt.startswith("<|im_start|>system\n")
    assert prompt.endswith("<|im_end|><|im_start|>user\n<IMG_CONTEXT>\nWhy?<|im_end|><|im_start|>assistant\n")


def test_internvl_unknown_template_is_rejected(tmp_path):
    _, original = build_original_internvl(tmp_path, "internlm2")
    edit_json(original / "config.json", lambda config: config.update(template="phi3-chat"))
    with pytest.raises(InputError, match="chat template is phi3-chat"):
        fold_random_plan(original, tmp_path / "baked")


def test_fold_qwen_vl_chat_runs_no_remote_code(tmp_path):
    base, torch_seed = tmp_path / "base", torch.Generator().manual_seed(0)
    base.mkdir()
    config = {"model_type": "qwen", "hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2}
    config |= {"visual": {}, "auto_map": {"AutoModelForCausalLM": "modeling_qwen.QWenLMHeadModel"}}
    (base / "config.json").write_text(json.dumps(config))
    (base / "modeling_qwen.py").write_text("from .visual import Tower\n")
    (base / "visual.py").write_text("raise RuntimeError('this must not run')\n")
    (base / "my_script.py").write_text("")
    shapes = {"c_attn.weight": (96, 32), "c_attn.bias": (96,), "c_proj.weight": (32, 32)}
    tensors = {
        f"transformer.h.{layer}.attn.{name}": torch.randn(shape, generator=torch_seed) / 6
        for layer in range(2)
        for name, shape in shapes.items()
    }
    torch.save(tensors, base / "pytorch_model.bin")
    hidden = torch.randn(7, 32, generator=torch_seed)

    def attend(weights, layer, offset=0):
        weight, bias, output = (weights[f"transformer.h.{layer}.attn.{name}"] for name in shapes)
        heads = linear(hidden, weight, bias).view(7, 3, 4, 8).permute(1, 2, 0, 3)
        mixed = scaled_dot_product_attention(*heads, is_causal=True).transpose(0, 1).flatten(1)
        return linear(mixed + offset, output)

    family, plan, summary = fold_random_plan(base, tmp_path / "baked")

    assert (family.loadable, summary["route"], summary["added_parameters"]) == (False, "value_bias", 0)
    assert {path.name for path in tmp_path.glob("baked/*.py")} == {"modeling_qwen.py", "visual.py"}
    baked = load_file(tmp_path / "baked/model.safetensors")
    for layer, offset in enumerate(torch.from_numpy(plan.offsets)):
        torch.testing.assert_close(attend(baked, layer), attend(tensors, layer, offset))
    assert (attend(baked, 0) - attend(tensors, 0)).abs().max() > 0.1
