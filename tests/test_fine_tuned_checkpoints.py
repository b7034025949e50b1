"""What fine-tuning tools save either bakes like a clean checkpoint, or is refused before calibration."""

import json
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

import cast_export
from cast_export.architectures.source import resolve_model_source
from cast_export.checkpoints.mtp import disable_mtp_layers
from cast_export.errors import InputError
from cast_export.inference.loading import load_network
from tests.helpers.checkpoints import read_tensors, rename_keys, update_config, update_tensors
from tests.helpers.folding import assert_equals_hooks, edit_json, fold_random_plan, load_with_transformers

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
LAYER = "model.layers.0"


@pytest.fixture
def copy_model(get_tiny_model, tmp_path):
    return lambda name: shutil.copytree(get_tiny_model(name), tmp_path / "base")


@pytest.fixture
def base(copy_model):
    return copy_model("qwen2_5_vl")


@pytest.fixture
def bake(data_file, tmp_path):
    def bake_model(model, route):
        return cast_export.bake(model, tmp_path / "baked", data_file, top_k=4, check=False, route=route)

    return bake_model


def read_config(directory):
    return json.loads((directory / "config.json").read_text())


@pytest.mark.parametrize("route", ["weight", "widen", "replicate"])
@pytest.mark.parametrize("storage", ["twice", "head_only", "trained_apart"])
def test_fold_tied_head_equals_hooks(storage, route, base, tmp_path):
    update_config(base, tie_word_embeddings=True)
    embedding = read_tensors(base)[EMBEDDING]
    changes = {"twice": {HEAD: embedding}, "head_only": {HEAD: embedding, EMBEDDING: None}}
    update_tensors(base, changes.get(storage, {}))
    family, plan, _ = fold_random_plan(base, tmp_path / "baked", route=route)
    assert_equals_hooks(base, tmp_path / "baked", family, plan)
    config = read_config(tmp_path / "baked")
    is_tied = storage != "trained_apart"
    assert config["tie_word_embeddings"] is config["text_config"]["tie_word_embeddings"] is is_tied
    assert torch.equal(read_tensors(tmp_path / "baked")[HEAD][:, :64], read_tensors(base)[HEAD])


@pytest.mark.parametrize("name", ["llava", "qwen3_vl", "gemma3"])
def test_bake_head_trained_apart_verifies(name, copy_model, bake):
    base = copy_model(name)
    update_config(base, tie_word_embeddings=True)
    tensors = read_tensors(base)
    embedding = next(tensors[key] for key in tensors if "embed_tokens" in key)
    head_key = next((key for key in tensors if "lm_head" in key), HEAD)
    update_tensors(base, {head_key: embedding.flip(0), "v_head.summary.bias": torch.ones(1)})
    result = bake(base, "weight")
    assert result.verification.passed
    assert torch.equal(load_with_transformers(result.folder).lm_head.weight, embedding.flip(0))
    assert not AutoConfig.from_pretrained(result.folder).tie_word_embeddings


@pytest.mark.parametrize("route", ["weight", "widen"])
def test_fold_unused_tensors_gives_the_clean_output(route, base, get_tiny_model, tmp_path, caplog):
    extra_tensors = {
        "v_head.summary.weight": torch.ones(1, 64),
        f"{LAYER}.self_attn.rotary_emb.inv_freq": torch.ones(8),
        "visual.rotary_pos_emb.inv_freq": torch.ones(4),
        f"{LAYER}.self_attn.o_proj.bias": torch.ones(64),
        f"{LAYER}.mlp._extra_state": torch.zeros(0, dtype=torch.uint8),
        "model.language_model.norm.weight": read_tensors(base)["model.norm.weight"],
    }
    update_tensors(base, extra_tensors)
    fold_random_plan(base, tmp_path / "baked", route=route)
    fold_random_plan(get_tiny_model("qwen2_5_vl"), tmp_path / "clean", route=route)
    actual, expected = (load_with_transformers(tmp_path / name).state_dict() for name in ("baked", "clean"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert len(read_tensors(tmp_path / "baked")) == len(read_tensors(tmp_path / "clean"))
    assert "6 tensors that transformers does not load" in caplog.text


LEFTOVER_FIELDS = {
    "training": {"use_cache": False, "gradient_checkpointing": True, "keys_to_ignore_at_inference": ["a"]},
    "unsloth": {"unsloth_fixed": True, "unsloth_version": "2026.1.4", "quantization_config": None},
    "remote_code": {"auto_map": {"AutoConfig": "absent.Config"}, "_name_or_path": "/home/name/run"},
    "attention": {"_attn_implementation_autoset": True, "attn_implementation": "eager"},
    "outputs": {"output_hidden_states": True, "output_router_logits": False},
    "generation": {"max_length": 20, "num_beams": 1, "do_sample": False, "temperature": 1.0},
    "dtype": {"torch_dtype": "bfloat16", "dtype": "float32"},
    "fsdp": {"architectures": ["FSDPQwen2_5_VLForConditionalGeneration"]},
}


@pytest.mark.parametrize("fields", LEFTOVER_FIELDS.values(), ids=LEFTOVER_FIELDS)
def test_bake_leftover_config_fields_verifies(fields, base, bake):
    update_config(base, **fields)
    edit_json(base / "generation_config.json", lambda config: config.update(use_cache=False, temperature=0.1))
    update_tensors(base, {"v_head.summary.bias": torch.ones(1)})
    result = bake(base, "widen")
    assert result.verification.passed
    assert read_config(result.folder)["architectures"] == ["Qwen2_5_VLForConditionalGeneration"]


def test_fold_flat_and_nested_decoder_fields_equals_hooks(base, tmp_path):
    """transformers 4.52 to 4.57 save the decoder's fields twice, and DeepSpeed adds `hidden_size`."""
    edit_json(base / "config.json", lambda config: config.update(config["text_config"] | config))
    family, plan, _ = fold_random_plan(base, tmp_path / "baked", route="widen")
    assert_equals_hooks(base, tmp_path / "baked", family, plan)


def test_fold_top_level_hidden_size_follows_the_decoder(base, tmp_path):
    edit_json(base / "config.json", lambda config: config.update(hidden_size=64))
    family, plan, _ = fold_random_plan(base, tmp_path / "baked", route="widen")
    assert_equals_hooks(base, tmp_path / "baked", family, plan)
    assert read_config(tmp_path / "baked")["hidden_size"] == 96


def add_mtp_layer(directory, prefix, count_field):
    """Store a copy of decoder layer 1 under `prefix`."""
    tensors = read_tensors(directory)
    layer = {prefix + key.partition(".layers.1.")[2]: tensors[key] for key in tensors if ".layers.1." in key}
    update_tensors(directory, layer)
    update_config(directory, **{count_field: 1})


def run_attention(directory, prefix):
    """Run the attention stored under `prefix`, in a module built from the directory's config."""
    decoder = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(directory)).get_decoder()
    attention, prefix = decoder.layers[1].self_attn, f"{prefix}self_attn."
    tensors = read_tensors(directory)
    attention.load_state_dict({key.removeprefix(prefix): tensors[key] for key in tensors if prefix in key})
    hidden = torch.randn(1, 5, decoder.config.hidden_size, generator=torch.Generator().manual_seed(0))
    rotation = decoder.rotary_emb(hidden, torch.arange(5).expand(3, 1, 5))
    return attention(hidden, position_embeddings=rotation, attention_mask=None)[0]


@pytest.mark.parametrize(
    ("name", "route", "prefix", "count_field"),
    [
        ("qwen3_5", "weight", "mtp.layers.0.", "mtp_num_hidden_layers"),
        ("qwen3_5", "spare_heads", "mtp.layers.0.", "mtp_num_hidden_layers"),
        ("qwen3_5_moe", "attention_bias", "mtp.layers.0.", "mtp_num_hidden_layers"),
        ("qwen2_5_vl", "replicate", "model.mtp_layers.0.", "num_nextn_predict_layers"),
        ("qwen3_vl", "spare_heads", "model.language_model.layers.3.", "num_nextn_predict_layers"),
    ],
)
def test_fold_mtp_layer_fits_the_baked_config(name, route, prefix, count_field, copy_model, tmp_path):
    base = copy_model(name)
    add_mtp_layer(base, prefix, count_field)
    fold_random_plan(base, baked := tmp_path / "baked", route=route)
    load_network(resolve_model_source(baked), "cpu", torch.float32, exact_keys=True)
    assert read_config(baked)["text_config"][count_field] == 1
    torch.testing.assert_close(run_attention(baked, prefix), run_attention(base, prefix))


@pytest.mark.parametrize(("route", "has_tensors"), [("widen", True), ("weight", False)])
def test_fold_without_usable_mtp_tensors_declares_none(route, has_tensors, base, tmp_path):
    update_config(base, num_nextn_predict_layers=1)
    if has_tensors:
        add_mtp_layer(base, "model.mtp_layers.0.", "num_nextn_predict_layers")
    fold_random_plan(base, tmp_path / "baked", route=route)
    config = read_config(tmp_path / "baked")
    assert config["num_nextn_predict_layers"] == config["text_config"]["num_nextn_predict_layers"] == 0
    assert not [key for key in read_tensors(tmp_path / "baked") if "mtp" in key]


def test_disable_mtp_layers_trims_per_layer_lists():
    fields = {"num_hidden_layers": 2, "num_nextn_predict_layers": 1, "eos_token_id": [1, 2, 3]}
    config = AutoConfig.for_model("step3p7").to_dict() | {
        "text_config": fields | {"layer_types": ["full_attention"] * 3}
    }
    text_config = AutoConfig.for_model(**disable_mtp_layers(config)).text_config
    assert (text_config.num_nextn_predict_layers, text_config.eos_token_id) == (0, [1, 2, 3])
    assert text_config.layer_types == ["full_attention"] * 2


def set_tensor(key, tensor):
    return lambda directory: update_tensors(directory, {key: tensor})


def rename_weights_file(name):
    return lambda directory: (directory / "model.safetensors").rename(directory / name)


def add_index_without_metadata(directory):
    weight_map = dict.fromkeys(read_tensors(directory), "shard.safetensors")
    rename_weights_file("shard.safetensors")(directory)
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def save_training_state(directory):
    torch.save({"module": read_tensors(directory), "step": 3}, directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()


CORRUPTIONS = {
    "compiled": (
        lambda directory: rename_keys(directory, "model.layers", "_orig_mod.model.layers"),
        r"stores _orig_mod\.model\.layers\.0\.(\S+) where model\.language_model\.layers\.0\.\1 is expected",
    ),
    "nested_vision": (
        lambda directory: rename_keys(directory, "visual.", "model.language_model.visual."),
        r"stores model\.language_model\.visual\.(\S+) where model\.visual\.\1 is expected",
    ),
    "missing_mlp": (set_tensor(f"{LAYER}.mlp.up_proj.weight", None), "no tensor for .*0.mlp.up_proj.weight"),
    "missing_head": (set_tensor(HEAD, None), "no tensor for lm_head.weight.*`tie_word_embeddings`"),
    "added_tokens": (set_tensor(EMBEDDING, torch.ones(400, 64)), r"embed_tokens.*\[400, 64\].*`vocab_size`"),
    "zero3": (set_tensor("model.norm.weight", torch.ones(0)), r"model.norm.weight.*zero_to_fp32"),
    "int8": (
        set_tensor(f"{LAYER}.mlp.up_proj.weight", torch.ones(96, 64, dtype=torch.int8)),
        "quantized.*up_proj.weight is torch.int8",
    ),
    "unmerged_lora": (
        set_tensor(f"{LAYER}.mlp.up_proj.lora_A.default.weight", torch.ones(2, 64)),
        "unmerged PEFT adapter, such as .*up_proj.lora_A",
    ),
    "undeclared_layer": (
        set_tensor("model.layers.3.input_layernorm.weight", torch.ones(64)),
        "stores model.layers.3.*`num_hidden_layers`",
    ),
    "conflicting_keys": (
        set_tensor("model.language_model.norm.weight", torch.ones(64)),
        "language_model.norm.weight and model.norm.weight with different values",
    ),
    "quantization_field": (
        lambda directory: update_config(directory, quantization_config={"load_in_4bit": True}),
        "`quantization_config`.*delete that field",
    ),
    "return_dict": (lambda directory: update_config(directory, return_dict=False), "`return_dict`"),
    "pad_token_id": (lambda directory: update_config(directory, pad_token_id=9999), "Correct `pad_token_id`"),
    "dtype": (lambda directory: update_config(directory, dtype="auto"), "Correct `dtype` in that file"),
    "no_index": (rename_weights_file("model-00001-of-00002.safetensors"), "Restore model.safetensors.index"),
    "fsdp_shards": (
        rename_weights_file("model_world_size_2_rank_0.pt"),
        "model_world_size_2_rank_0.pt.*merger",
    ),
    "index_metadata": (add_index_without_metadata, "index.json has no `metadata`"),
    "training_state": (save_training_state, "pytorch_model.bin.*not a flat dictionary"),
}


@pytest.mark.parametrize(("corrupt", "message"), CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_unloadable_checkpoint_is_refused_before_loading(corrupt, message, base, bake, monkeypatch):
    corrupt(base)
    monkeypatch.setattr(
        AutoModelForImageTextToText, "from_pretrained", lambda *_, **__: pytest.fail("the model was loaded")
    )
    for run_command in (lambda: bake(base, None), lambda: cast_export.load(base)):
        with pytest.raises(InputError, match=message) as raised:
            run_command()
        assert "save_original_format" not in str(raised.value)


def test_nested_keys_remedy_restores_the_model(copy_model, get_tiny_model, tmp_path):
    base = copy_model("qwen3_5")
    rename_keys(base, "language_model.", "language_model." * 3)
    with pytest.raises(InputError, match=r"stores model\.(language_model\.){3}(\S+) where model\.\1\2 is"):
        fold_random_plan(base, tmp_path / "refused")
    rename_keys(base, "language_model." * 3, "language_model.")
    family, plan, _ = fold_random_plan(base, tmp_path / "baked")
    assert_equals_hooks(get_tiny_model("qwen3_5"), tmp_path / "baked", family, plan)


def test_fold_missing_expert_is_refused(copy_model, tmp_path):
    base = copy_model("qwen3_5_moe")
    update_tensors(base, {next(key for key in read_tensors(base) if ".experts.2.up_proj" in key): None})
    with pytest.raises(InputError, match=r"experts\.gate_up_proj"):
        fold_random_plan(base, tmp_path / "baked")


def test_export_onnx_keeps_a_head_trained_apart(base, bake, tmp_path):
    update_config(base, tie_word_embeddings=True)
    export = cast_export.export_onnx(bake(base, "widen").folder, tmp_path / "onnx")
    assert export.verification.passed
    assert read_config(export.folder)["tie_word_embeddings"] is False


def test_bake_with_beam_and_stop_settings_verifies(base, bake):
    settings = {"num_beams": 3, "num_return_sequences": 2, "stop_strings": ["a"]}
    edit_json(base / "generation_config.json", lambda config: config.update(settings))
    assert bake(base, "widen").verification.passed
