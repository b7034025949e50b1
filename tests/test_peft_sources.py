"""A PEFT adapter's directory is a model: it is merged into its base, or refused."""

import json
import shutil

import pytest
import torch
from peft import IA3Config, LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoProcessor

import cast_export
from cast_export.architectures import identify_family
from cast_export.architectures.source import resolve_model_source
from cast_export.checkpoints.native import open_native_source
from cast_export.errors import InputError
from tests.helpers.checkpoints import read_tensors, rename_keys, update_config, update_tensors
from tests.helpers.folding import TOLERANCE, edit_json, load_with_transformers, make_padded_batch
from tests.helpers.hub_cache import COMMIT, add_to_cache, use_offline_cache

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, while a test builds its adapter

WEIGHTS = "adapter_model.safetensors"
QUERY = "base_model.model.model.language_model.layers.0.self_attn.q_proj"
EMBEDDINGS = ["embed_tokens", "lm_head"]


@pytest.fixture
def copy_model(get_tiny_model, tmp_path):
    def copy_base(name, *, is_tied=False):
        base = shutil.copytree(get_tiny_model(name), tmp_path / "private-name" / "base")
        if is_tied:
            update_config(base, tie_word_embeddings=True)
            update_tensors(base, {"lm_head.weight": None})
        return base

    return copy_base


@pytest.fixture
def base(copy_model):
    return copy_model("llava")


@pytest.fixture
def lora(base):
    return save_adapter(base)[0]


def save_adapter(base, config=None, row_count=None, **options):
    """Save an adapter with random trained values beside `base`. Return its directory and its peft model."""
    torch.manual_seed(0)
    network = load_with_transformers(base)
    if row_count:
        network.resize_token_embeddings(row_count)
    config = config or LoraConfig(**{"r": 2, "target_modules": ["q_proj", "o_proj"]} | options)
    model = get_peft_model(network, config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) * 0.05)
    model.save_pretrained(directory := base.parent / "lora")
    return directory, model


def update_adapter_config(directory, **fields):
    edit_json(directory / "adapter_config.json", lambda config: config.update(fields))


@torch.no_grad()
def assert_merge_equals_peft(directory, peft_model):
    """Return the merged config.json and tensors."""
    source = resolve_model_source(directory)
    with open_native_source(source) as merged:
        inputs = make_padded_batch(merged.directory, identify_family(source))
        actual, expected, untrained = (
            model(**inputs).logits[:, -1]
            for model in (
                load_with_transformers(merged.directory),
                peft_model,
                load_with_transformers(source.directory),
            )
        )
        torch.testing.assert_close(actual, expected, rtol=0, atol=TOLERANCE)
        assert (untrained[:, :256] - expected[:, :256]).abs().max() > 100 * TOLERANCE
        return json.loads((merged.directory / "config.json").read_text()), read_tensors(merged.directory)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llava", {"target_modules": "all-linear"}),
        ("llava", {"use_dora": True}),
        ("llava", {"use_rslora": True, "rank_pattern": {"q_proj": 4}, "alpha_pattern": {"o_proj": 3}}),
        ("llava", {"init_lora_weights": "pissa"}),
        ("llava", {"modules_to_save": ["multi_modal_projector", "lm_head"]}),
        ("llava", {"config": IA3Config(target_modules=["v_proj"], feedforward_modules=[])}),
        ("qwen2_5_vl", {"target_modules": "all-linear", "task_type": "CAUSAL_LM"}),
        ("qwen3_vl", {"modules_to_save": ["merger"]}),
        ("qwen3_5_moe", {"target_parameters": ["mlp.experts.gate_up_proj"]}),
        ("gemma3", {"target_modules": ["q_proj", "embed_tokens"]}),
        ("smolvlm", {"use_dora": True, "target_modules": "all-linear"}),
    ],
)
def test_merge_equals_peft(name, options, copy_model):
    assert_merge_equals_peft(*save_adapter(copy_model(name), **options))


@pytest.mark.parametrize(
    ("options", "stays_tied"),
    [
        ({}, True),
        ({"target_modules": ["q_proj", "lm_head"]}, False),
        ({"target_modules": ["q_proj", "embed_tokens"]}, False),
        ({"modules_to_save": EMBEDDINGS}, False),
        ({"modules_to_save": ["embed_tokens"]}, False),
        ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"trainable_token_indices": [5, 6]}, True),
        ({"modules_to_save": EMBEDDINGS, "row_count": 448}, False),
        ({"modules_to_save": EMBEDDINGS, "row_count": 300}, False),
        ({"target_modules": ["q_proj", *EMBEDDINGS], "row_count": 390}, False),
    ],
)
def test_merge_into_tied_base_equals_peft(options, stays_tied, copy_model):
    config, tensors = assert_merge_equals_peft(
        *save_adapter(copy_model("qwen2_5_vl", is_tied=True), **options)
    )
    assert config["tie_word_embeddings"] is stays_tied
    assert ("lm_head.weight" in tensors) is not stays_tied
    assert config["text_config"]["vocab_size"] == options.get("row_count", 384)


@pytest.mark.parametrize(
    ("name", "old_paths", "pattern"),
    [
        (
            "qwen2_5_vl",
            {"model.model.language_model.": "model.model.", "model.model.visual.": "model.visual."},
            r"^(model\.layers.*\.(q_proj|o_proj)|visual.*\.qkv)$",
        ),
        (
            "llava",
            {
                "model.model.language_model.": "model.language_model.model.",
                "model.lm_head": "model.language_model.lm_head",
                "model.model.vision_tower.": "model.vision_tower.vision_model.",
                "model.model.multi_modal": "model.multi_modal",
            },
            ["q_proj", "o_proj"],
        ),
    ],
)
def test_merge_with_older_module_names_equals_peft(name, old_paths, pattern, copy_model):
    """transformers 4.51 and earlier named these modules as the on-disk keys do."""
    directory, model = save_adapter(
        copy_model(name),
        target_modules=["q_proj", "o_proj", "qkv"],
        modules_to_save=["merger", "multi_modal_projector", *EMBEDDINGS],
        alpha_pattern={"language_model.layers.1.self_attn.o_proj": 30},
        use_dora=True,
        row_count=400,
    )
    for path, old_path in old_paths.items():
        rename_keys(directory, f"base_model.{path}", f"base_model.{old_path}", WEIGHTS)
    update_adapter_config(
        directory, target_modules=pattern, alpha_pattern={"model.layers.1.self_attn.o_proj": 30}
    )
    assert_merge_equals_peft(directory, model)


@pytest.mark.parametrize(
    ("file_name", "save"), [("vit.safetensors", save_file), ("non_lora_state_dict.bin", torch.save)]
)
def test_merge_includes_full_weights_beside_the_adapter(file_name, save, base):
    directory, model = save_adapter(base)
    tensors = {
        key: tensor.mul_(1.5)
        for key, tensor in model.state_dict().items()
        if "vision_tower" in key and "lora" not in key
    }
    save(tensors, directory / file_name)
    assert_merge_equals_peft(directory, model)


def test_merge_pickled_adapter_with_relative_base_equals_peft(base):
    directory, model = save_adapter(base)
    torch.save(read_tensors(directory, WEIGHTS), directory / "adapter_model.bin")
    (directory / WEIGHTS).unlink()
    update_adapter_config(directory, base_model_name_or_path="../base", field_of_a_later_release=1)
    config_path = directory / "adapter_config.json"
    config_path.write_text(config_path.read_text(), encoding="utf-8-sig")
    edit_json(base / "generation_config.json", lambda config: config.update(temperature=0.1))
    assert_merge_equals_peft(directory, model)


def test_merge_keeps_mtp_tensors(copy_model):
    base = copy_model("qwen3_5_moe")
    mtp_tensors = {
        f"mtp.{name}": torch.rand(4, 4, 4) for name in ("fc.weight", "layers.0.mlp.experts.down_proj")
    }
    update_tensors(base, mtp_tensors)
    _, tensors = assert_merge_equals_peft(*save_adapter(base))
    torch.testing.assert_close({key: tensors[key] for key in tensors if "mtp" in key}, mtp_tensors)


def test_load_added_tokens_without_embeddings_get_the_mean(base, lora, caplog):
    tokenizer = AutoProcessor.from_pretrained(base).tokenizer
    tokenizer.add_tokens([f"<new{index}>" for index in range(390 - len(tokenizer))])
    tokenizer.save_pretrained(lora)
    model = cast_export.load(lora, dtype="float32")
    embedding = model.network.get_input_embeddings().weight
    assert len(model.processor.tokenizer) == len(embedding) == 390
    torch.testing.assert_close(embedding[389], embedding[:384].mean(0))
    assert "adds 6 tokens whose embeddings were not saved" in caplog.text


def test_load_uses_the_adapters_image_settings_and_template(base, lora):
    image_processor = AutoProcessor.from_pretrained(base).image_processor
    image_processor.image_mean = [0.25] * 3
    image_processor.save_pretrained(lora)
    (lora / "chat_template.json").write_text(json.dumps({"chat_template": "<image>{{ 'tuned' }}"}))
    processor = cast_export.load(lora).processor
    assert (list(processor.image_processor.image_mean), processor.patch_size) == ([0.25] * 3, 8)
    assert "tuned" in processor.chat_template


def test_bake_adapter_verifies_and_exports_without_local_paths(base, data_file, tmp_path):
    lora, _ = save_adapter(base, modules_to_save=EMBEDDINGS, row_count=400)
    AutoProcessor.from_pretrained(base).save_pretrained(lora)
    assert cast_export.inspect(lora) == cast_export.inspect(base) | {"model": "lora"}
    result = cast_export.bake(lora, tmp_path / "baked", data_file, top_k=4, check=False)
    assert cast_export.verify(result.folder).passed
    assert cast_export.verify(cast_export.export_onnx(result.folder, tmp_path / "onnx").folder).passed
    files = [path for name in ("baked", "onnx") for path in (tmp_path / name).rglob("*") if path.is_file()]
    for text in (b"private-name", bytes(tmp_path.parent)):
        assert not [path.name for path in files if text in path.read_bytes()]
    assert not [path for path in files if path.name.startswith("adapter")]
    with pytest.raises(InputError, match="weights differ"):
        cast_export.verify(result.folder, base=base)


def test_calibrate_then_fold_binds_the_plan_to_the_merged_weights(base, lora, data_file, tmp_path):
    for index, model in enumerate((lora, cast_export.load(lora))):
        plan = cast_export.calibrate(model, data_file, top_k=4, check=False)
        assert cast_export.verify(cast_export.fold(lora, plan, tmp_path / f"folded-{index}").folder).passed
    with pytest.raises(InputError, match="weights differ"):
        cast_export.fold(base, plan, tmp_path / "refused")


def test_generate_and_evaluate_run_the_merged_model(base, data_file, tmp_path):
    lora, model = save_adapter(base, lora_alpha=64)
    merged = shutil.copytree(base, tmp_path / "merged")
    model.merge_and_unload().save_pretrained(merged)
    base_text, lora_text, merged_text = (
        cast_export.generate(directory, "What is it?", data_file.with_name("0.png"), max_new_tokens=12)
        for directory in (base, lora, merged)
    )
    assert base_text != lora_text == merged_text
    cast_export.evaluate("chair", [base, lora, merged], data_file, out=tmp_path / "scores", max_new_tokens=6)
    base_answers, lora_answers, merged_answers = (
        [json.loads(line)["text"] for line in path.read_text().splitlines()]
        for path in sorted((tmp_path / "scores").glob("[123]-*.jsonl"))
    )
    assert base_answers != lora_answers == merged_answers


def test_bake_hub_adapter_with_hub_base_verifies(base, lora, data_file, tmp_path, monkeypatch):
    use_offline_cache(monkeypatch, tmp_path / "hub")
    update_adapter_config(lora, base_model_name_or_path="owner/base", revision="main")
    add_to_cache(base, "owner/base")
    add_to_cache(lora, "owner/lora", ["training_args.json"])
    result = cast_export.bake("owner/lora", tmp_path / "baked", data_file, top_k=4, check=False)
    assert result.record.base == {"name": "owner/lora", "revision": COMMIT}
    assert cast_export.verify(result.folder).passed


@pytest.mark.parametrize("route", ["weight", "widen"])
def test_bake_adapter_with_added_tokens_uses_the_merged_config(route, copy_model, data_file, tmp_path):
    lora, _ = save_adapter(copy_model("qwen2_5_vl", is_tied=True), modules_to_save=EMBEDDINGS, row_count=400)
    result = cast_export.bake(lora, tmp_path / "baked", data_file, top_k=4, check=False, route=route)
    config = json.loads((result.folder / "config.json").read_text())
    assert (config["tie_word_embeddings"], config["text_config"]["vocab_size"]) == (False, 400)
    assert cast_export.export_onnx(result.folder, tmp_path / "onnx").verification.passed


def set_fields(**fields):
    return lambda directory: update_adapter_config(directory, **fields)


def set_tensors(changes):
    return lambda directory: update_tensors(directory, changes, WEIGHTS)


def stack_on_adapter(directory):
    shutil.copytree(directory, directory.with_name("first"))
    update_adapter_config(directory, base_model_name_or_path="../first")


def replace_with_prompt_tuning(directory):
    PromptTuningConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=2, base_model_name_or_path="../base"
    ).save_pretrained(directory)


CORRUPTIONS = {
    "missing_base": (set_fields(base_model_name_or_path="/absent/base"), "/absent/base.*`base_model_name_or"),
    "uncached_base": (set_fields(base_model_name_or_path="owner/base"), "owner/base.*`base_model_name_or"),
    "empty_base": (set_fields(base_model_name_or_path=""), "names no base model"),
    "null_base": (set_fields(base_model_name_or_path=None), "names no base model"),
    "stacked": (stack_on_adapter, "is an adapter too"),
    "quantized_base": (
        lambda directory: update_config(directory.with_name("base"), quantization_config={"bits": 4}),
        "base, is quantized.*`base_model_name_or_path`.*float model",
    ),
    "incomplete_base": (
        lambda directory: update_tensors(
            directory.with_name("base"), {"language_model.model.norm.weight": None}
        ),
        "base's weights have no tensor for .*norm.weight",
    ),
    "model_weights": (
        lambda directory: shutil.copytree(directory.with_name("base"), directory, dirs_exist_ok=True),
        "both a model's weights and adapter_config.json",
    ),
    "invalid_json": (lambda directory: (directory / "adapter_config.json").write_text("{"), "Cannot read"),
    "no_weights": (lambda directory: (directory / WEIGHTS).unlink(), f"no {WEIGHTS}"),
    "truncated": (lambda directory: (directory / WEIGHTS).write_bytes(b"version"), f"{WEIGHTS} is missing"),
    "no_tensors": (lambda directory: save_file({}, directory / WEIGHTS), "are missing.*lora_A"),
    "missing_tensor": (set_tensors({f"{QUERY}.lora_B.weight": None}), "are missing.*q_proj.lora_B"),
    "unknown_module": (set_tensors({f"{QUERY}_x.lora_B.weight": torch.ones(2)}), "match no module.*q_proj_x"),
    "other_width": (set_tensors({f"{QUERY}.lora_A.weight": torch.ones(2, 9)}), "size mismatch.*q_proj"),
    "nan": (set_tensors({f"{QUERY}.lora_A.weight": torch.full((2, 64), torch.nan)}), "q_proj.*not finite"),
    "zero3": (set_tensors({f"{QUERY}.lora_A.weight": torch.ones(0)}), "q_proj.*is empty"),
    "untargeted_tensors": (set_fields(target_modules=["o_proj"]), "match no module.*q_proj"),
    "missing_saved_module": (set_fields(modules_to_save=["lm_head"]), "lm_head"),
    "unknown_type": (set_fields(peft_type="NEW"), "peft cannot load.*NEW"),
    "replicated_layers": (set_fields(layer_replication=[[0, 3], [1, 3]]), "`layer_replication`"),
    "activated_lora": (set_fields(alora_invocation_tokens=[5], task_type="CAUSAL_LM"), "cannot merge"),
    "prompt_tuning": (replace_with_prompt_tuning, "`peft_type`"),
    "unknown_full_weight": (
        lambda directory: save_file({"tower.weight": torch.ones(2)}, directory / "vit.safetensors"),
        "tower.weight in .*vit.safetensors matches no parameter",
    ),
}


@pytest.mark.parametrize(("corrupt", "message"), CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_bake_broken_adapter_is_refused(corrupt, message, lora, data_file, tmp_path, monkeypatch):
    use_offline_cache(monkeypatch, tmp_path / "hub")
    corrupt(lora)
    with pytest.raises(InputError, match=message):
        cast_export.bake(lora, tmp_path / "baked", data_file, top_k=4, check=False)
    assert not (tmp_path / "baked").exists()
