"""A config alone gives the family, the route and its cost, or a refusal."""

import json
import shutil

import pytest
from click.testing import CliRunner

import cast_export
from cast_export.api.inspection import inspect
from cast_export.architectures import detect_family, identify_family, transformers_compat
from cast_export.architectures.adapter import load_builtin_adapters
from cast_export.architectures.source import resolve_model_source
from cast_export.checkpoints.keys import map_parameter_keys
from cast_export.cli.inspect import inspect as inspect_command
from cast_export.errors import InputError
from cast_export.folding import select_route
from cast_export.options import SourceOptions
from tests.helpers import tiny_models
from tests.helpers.folding import assert_equals_hooks, edit_json, fold_random_plan, load_with_transformers

LLAVA = {
    "model_type": "llava",
    "vision_config": tiny_models.make_vision_config(),
    "text_config": tiny_models.make_text_config("llama"),
}
ADAPTER = 'model_type = "llava"\nname = "Mine"\nroutes = ["replicate"]\n'


def write_config(directory, config):
    (directory / "config.json").write_text(json.dumps(config))
    return directory


@pytest.mark.parametrize(
    ("name", "route", "shape", "cache_ratio"),
    [
        ("llava-1.5-7b-hf", "attention_bias", (32, 32, 128), 1),
        ("gemma-3", "attention_bias", (34, 8, 256), 1),
        ("Qwen2.5-VL-7B-Instruct", "weight", (28, 28, 128), 1),
        ("Qwen3-VL", "weight", (36, 32, 128), 1),
        ("InternVL2-2B", "attention_bias", (24, 16, 128), 1),
        ("Qwen-VL-Chat", "value_bias", (32, 32, 128), 1),
    ],
)
def test_inspect_real_config_gives_route_and_cost(name, route, shape, cache_ratio, shared_data):
    summary = inspect(shared_data / "configs" / name)
    assert (summary["route"], summary["cache_ratio"]) == (route, cache_ratio)
    assert (summary["layers"], summary["heads"], summary["head_dim"]) == shape
    assert summary["calibrates"] == (name != "Qwen-VL-Chat")
    assert summary["runtimes"]["vLLM"] == ("fails" if name == "Qwen-VL-Chat" else "keeps")


@pytest.mark.parametrize(
    ("name", "route", "cache_ratio", "verdicts"),
    [
        ("Qwen2.5-VL-7B-Instruct", "widen", 1.0625, ["limited", "limited", "limited"]),
        ("Qwen3-VL", "spare_heads", 1.125, ["limited", "limited", "fails"]),
        ("Qwen3-VL", "attention_bias", 1, ["drops", "keeps", "fails"]),
        ("gemma-3", "attention_bias", 1, ["keeps", "keeps", "fails"]),
        ("gemma-3", "weight", 1, ["keeps", "keeps", "keeps"]),
    ],
)
def test_inspect_requested_route_gives_runtime_verdicts(name, route, cache_ratio, verdicts, shared_data):
    summary = inspect(shared_data / "configs" / name, route=route)
    assert summary["cache_ratio"] == cache_ratio
    assert [summary["runtimes"][runtime] for runtime in ("vLLM", "SGLang", "llama.cpp")] == verdicts


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("llava-1.5-7b-hf", "language_model.model.layers.{}.self_attn.o_proj.weight"),
        ("Qwen2.5-VL-7B-Instruct", "model.layers.{}.self_attn.o_proj.weight"),
        ("Qwen-VL-Chat", "transformer.h.{}.attn.c_proj.weight"),
    ],
)
def test_key_map_real_index_covers_every_parameter(name, key, shared_data):
    directory = shared_data / "configs" / name
    family = identify_family(resolve_model_source(directory))
    on_disk = json.loads(next(directory.glob("*.index.json")).read_text())["weight_map"]
    keys = map_parameter_keys(family.layout.model, on_disk)
    assert family.layout.shapes.keys() <= keys.keys()
    for layer, projection in enumerate(family.projections):
        assert keys[f"{projection}.weight"] == key.format(layer)


def test_inspect_quantized_config_is_rejected(shared_data, tmp_path):
    shutil.copyfile(shared_data / "configs/Qwen2-VL/config.json", tmp_path / "config.json")
    with pytest.raises(InputError, match="Bake the float model, then quantize"):
        inspect(tmp_path)
    edit_json(tmp_path / "config.json", lambda config: config.pop("quantization_config"))
    route = select_route(identify_family(resolve_model_source(tmp_path)), "widen")
    assert route.config["hidden_size"] == 12 * 136


def test_inspect_unsupported_runtime_is_named(shared_data):
    arguments = [str(shared_data / "configs/Qwen3-VL"), "--route", "attention_bias"]
    table = " ".join(CliRunner().invoke(inspect_command, arguments).stdout.split())
    assert "Lose it vLLM Load fails llama.cpp" in table
    assert "vLLM" in json.loads(CliRunner().invoke(inspect_command, [*arguments, "--json"]).stdout)["warning"]


def test_inspect_baked_model_reports_its_route(tmp_path):
    fold_random_plan(tiny_models.build_tiny_model("internvl", tmp_path / "base"), tmp_path / "baked")
    assert (
        "already, by the redeclare route"
        in CliRunner().invoke(inspect_command, [str(tmp_path / "baked")]).stdout
    )


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "llama"}, "give a vision-language model"),
        ({"model_type": "mistral4"}, "give a vision-language model"),
        ({"model_type": "qwen", "hidden_size": 32}, "give a vision-language model"),
        ({"model_type": "clip", "vision_config": {}}, "give a vision-language model"),
        ({"model_type": "new", "vision_config": {}}, "Upgrade transformers"),
        (
            {"model_type": "new", "vision_config": {}, "auto_map": {"AutoConfig": "a.B"}},
            "trust_remote_code=True",
        ),
        ({"hidden_size": 32}, "no model_type"),
        (LLAVA | {"text_config": {"hidden_size": "wide"}}, "cannot build"),
        (LLAVA | {"text_config": {"quantization_config": {"bits": 4}}}, "quantized"),
    ],
)
def test_select_route_unusable_config_is_rejected(config, message, tmp_path):
    with pytest.raises(InputError, match=message):
        select_route(identify_family(resolve_model_source(write_config(tmp_path, config))))


@pytest.mark.parametrize(
    ("route", "message"),
    [("value_bias", "share their values.*Leave out route=value_bias"), ("magic", "no route called")],
)
def test_select_route_unsupported_name_is_rejected(route, message, tmp_path):
    with pytest.raises(InputError, match=message):
        select_route(identify_family(resolve_model_source(write_config(tmp_path, LLAVA))), route)


def test_fold_custom_adapter_selects_the_route(tmp_path):
    (tmp_path / "mine.toml").write_text(ADAPTER, encoding="utf-8-sig", newline="\r\n")
    base = tiny_models.build_tiny_model("llava", tmp_path / "base")
    family, plan, summary = fold_random_plan(base, tmp_path / "baked", adapter=tmp_path / "mine.toml")
    assert (family.name, summary["route"]) == ("Mine", "replicate")
    assert_equals_hooks(base, tmp_path / "baked", family, plan)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("routes = [", "Give a TOML file"),
        (ADAPTER + "rout = 1", "unknown field `rout`"),
        (ADAPTER + 'shares_prefix = "yes"', "Give a bool"),
        (ADAPTER + 'prompt_template = "Q:"', "has no {prompt}"),
        (ADAPTER + 'decoder = "model.nowhere"', "Cannot find the decoder"),
        (ADAPTER.replace("llava", "gemma3"), "this model is llava"),
        ('model_type = "llava"', "no `name`"),
    ],
)
def test_adapter_invalid_file_is_rejected(text, message, tmp_path):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        identify_family(
            resolve_model_source(write_config(tmp_path, LLAVA), SourceOptions(adapter=tmp_path / "mine.toml"))
        )


def test_fold_without_adapter_discovers_the_bias_flag(tmp_path):
    processor, llava = tiny_models.build_llava(tiny_models.make_text_config("llama"))
    config = tiny_models.tf.VipLlavaConfig(
        vision_config=llava.vision_config,
        text_config=llava.text_config,
        image_token_index=llava.image_token_index,
        vision_feature_layers=[-1],
    )
    base = tiny_models.save_tiny_model(processor, config, tmp_path / "base")
    family, plan, summary = fold_random_plan(base, tmp_path / "baked")
    assert family.model_type not in load_builtin_adapters()
    assert (summary["route"], family.shares_prefix) == ("attention_bias", False)
    assert_equals_hooks(base, tmp_path / "baked", family, plan)


def test_fold_trusted_remote_code_equals_hooks(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    base = tiny_models.build_tiny_model("llava", tmp_path / "base")
    (base / "own.py").write_text(
        "from transformers import LlavaConfig, LlavaForConditionalGeneration\n"
        "class OwnConfig(LlavaConfig):\n    model_type = 'own'\n"
        "class OwnModel(LlavaForConditionalGeneration):\n    config_class = OwnConfig\n"
    )
    load_with_transformers(base).save_pretrained(base, save_original_format=False)
    code = {"AutoConfig": "own.OwnConfig", "AutoModelForImageTextToText": "own.OwnModel"}
    edit_json(base / "config.json", lambda config: config.update(model_type="own", auto_map=code))
    family, plan, _ = fold_random_plan(base, tmp_path / "baked", trust_remote_code=True)
    assert_equals_hooks(base, tmp_path / "baked", family, plan, trust_remote_code=True)


def test_layout_linear_attention_layers_are_excluded(tmp_path):
    family = detect_family(load_with_transformers(tiny_models.build_tiny_model("qwen3_5", tmp_path)))
    assert family.projections == tuple(f"model.language_model.layers.{i}.self_attn.o_proj" for i in (1, 3))


def test_adapters_native_types_have_tiny_models():
    assert load_builtin_adapters().keys() - set(tiny_models.TINY_FAMILIES) == {"qwen"}


def test_model_without_an_exact_route_calibrates_and_generates(data_file, tmp_path):
    base = tiny_models.save_tiny_model(
        *tiny_models.build_llava(tiny_models.make_text_config("ministral3", head_dim=16)), tmp_path
    )
    family = identify_family(resolve_model_source(base))
    assert select_route(family).name == "weight"
    with pytest.raises(InputError, match=r"no exact fold.*scales its queries"):
        select_route(family, has_gates=False)
    assert cast_export.calibrate(base, data_file, top_k=2, check=False).strengths.any()
    assert cast_export.generate(base, "What is it?", data_file.with_name("0.png"), max_new_tokens=8)


@pytest.mark.parametrize("name", transformers_compat._MODULES)
def test_transformers_compat_private_name_is_importable(name):
    assert getattr(transformers_compat, name) is not None
