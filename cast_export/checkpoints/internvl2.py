"""Rewrite InternVL's original layout as a checkpoint of the native class."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

from cast_export.architectures.config import Config, read_config, read_json, write_json
from cast_export.architectures.internvl2 import IMAGE_TOKEN, TEMPLATES, convert_config, read_added_tokens
from cast_export.architectures.source import ModelSource
from cast_export.architectures.transformers_compat import generate_merges
from cast_export.checkpoints.auxiliary_files import LICENSE_PATTERNS, copy_matching_files
from cast_export.checkpoints.shards import Shard, read_shards, write_shards
from cast_export.checkpoints.tensors import LazyTensor
from cast_export.errors import InputError

_RENAMES = {
    r"^vision_model\.": "vision_tower.",
    r"\.class_embedding$": ".cls_token",
    r"\.position_embedding$": ".position_embeddings",
    r"\.patch_embedding\.": ".patch_embeddings.projection.",
    r"\.encoder\.layers\.": ".encoder.layer.",
    r"\.ls(\d)$": r".lambda_\1",
    r"\.attn\.proj\.": ".attention.projection_layer.",
    r"\.attn\.": ".attention.",
    r"\.norm1\.": ".layernorm_before.",
    r"\.norm2\.": ".layernorm_after.",
    r"^mlp1\.0\.": "multi_modal_projector.layer_norm.",
    r"^mlp1\.1\.": "multi_modal_projector.linear_1.",
    r"^mlp1\.3\.": "multi_modal_projector.linear_2.",
    r"\.tok_embeddings\.": ".embed_tokens.",
    r"\.attention\.wo\.": ".self_attn.o_proj.",
    r"\.feed_forward\.w1\.": ".mlp.gate_proj.",
    r"\.feed_forward\.w2\.": ".mlp.down_proj.",
    r"\.feed_forward\.w3\.": ".mlp.up_proj.",
    r"\.attention_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"^language_model\.output\.": "language_model.lm_head.",
}
_IMAGE_TOKENS = {
    "start_image_token": "<img>",
    "end_image_token": "</img>",
    "context_image_token": IMAGE_TOKEN,
    "video_token": "<video>",
}
_CHAT_TEMPLATE = (
    "{% if messages[0]['role'] != 'system' %}{{ '<|im_start|>system\nSYSTEM_MESSAGETURN_END' }}{% endif %}"
    "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\n' }}"
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}"
    "{% for part in message['content'] %}"
    "{{ part['text'] if part['type'] == 'text' else '<IMG_CONTEXT>\n' }}"
    "{% endfor %}{% endif %}{{ 'TURN_END' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def convert_checkpoint(source: ModelSource, directory: Path) -> None:
    """Write `source` into the empty `directory`, in the native layout."""
    original = read_config(source)
    config = convert_config(source, original)
    processor = _build_processor(source, original, config)
    processor.save_pretrained(directory)
    tokenizer = processor.tokenizer
    eos_token_ids = sorted({tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids("<|im_end|>")})
    write_json(
        directory / "generation_config.json",
        {"eos_token_id": eos_token_ids, "pad_token_id": tokenizer.pad_token_id},
    )
    write_json(directory / "config.json", config)
    copy_matching_files(source.directory, directory, (*LICENSE_PATTERNS, "README.md"))
    write_shards(
        [_convert_shard(shard, config["text_config"]) for shard in read_shards(source.directory)], directory
    )


def _convert_shard(shard: Shard, text: Config) -> Shard:
    native = {}
    for key, weight in shard.items():
        for pattern, replacement in _RENAMES.items():
            key = re.sub(pattern, replacement, key)
        if ".attention.qkv." in key:
            rows = weight.shape[0] // 3
            for index, part in enumerate("qkv"):
                native[key.replace("qkv", f"{part}_proj")] = weight.slice_rows(
                    index * rows, (index + 1) * rows
                )
        elif ".attention.wqkv." in key:
            for part, piece in _split_groups(weight, text).items():
                native[key.replace("attention.wqkv", f"self_attn.{part}_proj")] = piece
        else:
            native[key] = weight
    return native


def _split_groups(fused: LazyTensor, text: Config) -> dict[str, LazyTensor]:
    """InternLM2 stores, for each key-value head in turn, its queries, its key and its value."""
    group_count = text["num_key_value_heads"]
    query_count = text["num_attention_heads"] // group_count
    head_dim = fused.shape[0] // group_count // (query_count + 2)

    def select_heads(tensor: torch.Tensor, first: int, count: int) -> torch.Tensor:
        return tensor.unflatten(0, (group_count, -1, head_dim))[:, first : first + count].flatten(0, 2)

    return {
        part: fused.map_tensor(
            partial(select_heads, first=first, count=count), (group_count * count * head_dim, fused.shape[1])
        )
        for part, first, count in (("q", 0, query_count), ("k", query_count, 1), ("v", query_count + 1, 1))
    }


def _build_processor(source: ModelSource, original: Config, config: Config) -> Any:
    image_size = config["vision_config"]["image_size"]
    images = transformers.GotOcr2ImageProcessor(
        size={"height": image_size, "width": image_size},
        image_mean=transformers.image_utils.IMAGENET_DEFAULT_MEAN,
        image_std=transformers.image_utils.IMAGENET_DEFAULT_STD,
        min_patches=original.get("min_dynamic_patch", 1),
        max_patches=original.get("max_dynamic_patch", 12),
    )
    system, turn_end = TEMPLATES[original["template"]]
    template = _CHAT_TEMPLATE.replace("SYSTEM_MESSAGE", system).replace("TURN_END", turn_end)
    video = transformers.InternVLVideoProcessor()
    return transformers.InternVLProcessor(
        images, _build_tokenizer(source), video, config["image_seq_length"], template
    )


def _build_tokenizer(source: ModelSource) -> Any:
    pieces, added = source.directory / "tokenizer.model", read_added_tokens(source)
    if IMAGE_TOKEN not in added or not (pieces.is_file() or (source.directory / "vocab.json").is_file()):
        raise InputError(f"{source.name}'s tokenizer files are incomplete. Download the model again.")
    if not pieces.is_file():
        return transformers.Qwen2Tokenizer.from_pretrained(
            source.directory, extra_special_tokens=_IMAGE_TOKENS
        )
    settings = read_json(source.directory / "tokenizer_config.json")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=_convert_sentencepiece(pieces, added),
        model_max_length=settings.get("model_max_length"),
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        unk_token="<unk>",
        extra_special_tokens=_IMAGE_TOKENS,
    )


def _convert_sentencepiece(path: Path, added: dict[str, int]) -> Tokenizer:
    """InternLM2 puts its chat tokens at the ids of unused pieces, which the stock converter cannot do."""
    model = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())  # type: ignore[attr-defined]
    names = dict(enumerate(piece.piece for piece in model.pieces)) | {i: token for token, i in added.items()}
    vocab = {token: index for index, token in names.items()}
    scores = {piece.piece: piece.score for piece in model.pieces if piece.type == piece.NORMAL}
    merges = generate_merges(vocab, {token: score for token, score in scores.items() if token in vocab})
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    prefix = model.normalizer_spec.add_dummy_prefix
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁")] * prefix + [normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * prefix)
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in added])
    user_defined = (piece.piece for piece in model.pieces if piece.type == piece.USER_DEFINED)
    tokenizer.add_tokens(
        [AddedToken(token, normalized=False) for token in user_defined if token in vocab and "▁" not in token]
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", vocab["<s>"])]
    )
    return tokenizer
