"""Every route gives a base_pipeline checkpoint that equals hook steering."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cast_export.architectures import identify_family
from cast_export.architectures.source import resolve_model_source
from tests.helpers import tiny_models
from tests.helpers.folding import assert_equals_hooks, fold_random_plan
from tests.helpers.tiny_models import TINY_FAMILIES, build_tiny_model

ROUTES = {
    "redeclare": ["llava_phi3", "llava_next_mistral", "llava_onevision", "idefics2", "internvl", "mistral3"],
    "widen": ["qwen2_vl", "qwen2_5_vl"],
    "spare_heads": ["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "internvl_qwen3"],
}


@pytest.mark.parametrize("name", TINY_FAMILIES)
def test_fold_default_route_equals_hooks(name, tmp_path):
    base = build_tiny_model(name, tmp_path / "base", torch.bfloat16)
    family, plan, summary = fold_random_plan(base, tmp_path / "baked")
    assert summary["route"] == next((route for route in ROUTES if name in ROUTES[route]), "attention_bias")
    assert_equals_hooks(base, tmp_path / "baked", family, plan)


@pytest.mark.parametrize(
    ("name", "route"),
    [
        ("qwen2_vl", "replicate"),
        ("qwen2_5_vl", "replicate"),
        ("qwen3_vl", "replicate"),
        ("qwen3_vl", "attention_bias"),
        ("qwen3_5", "attention_bias"),
    ],
)
def test_fold_requested_route_equals_hooks(name, route, tmp_path):
    base = build_tiny_model(name, tmp_path / "base", torch.float16)
    family, plan, summary = fold_random_plan(base, tmp_path / "baked", route=route)
    assert summary["route"] == route
    assert_equals_hooks(base, tmp_path / "baked", family, plan)


@pytest.mark.parametrize(
    ("decoder", "changes"),
    [
        ("qwen2", {"use_sliding_window": True, "sliding_window": tiny_models.WINDOW, "max_window_layers": 1}),
        ("mistral", {"sliding_window": None, "rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
        (
            "phi3",
            {
                "original_max_position_embeddings": 16,
                "rope_scaling": {"type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8},
            },
        ),
    ],
)
def test_redeclare_with_window_or_rope_scaling_equals_hooks(decoder, changes, tmp_path):
    base = tiny_models.save_tiny_model(
        *tiny_models.build_llava(tiny_models.make_text_config(decoder, **changes)), tmp_path / "base"
    )
    family, plan, _ = fold_random_plan(base, tmp_path / "baked")
    assert_equals_hooks(base, tmp_path / "baked", family, plan)


def test_widen_with_tied_embeddings_equals_hooks(tmp_path):
    processor, config = tiny_models.build_qwen2_vl(
        tiny_models.make_text_config("qwen2_vl_text", rope_parameters=dict(tiny_models.MROPE))
    )
    config.tie_word_embeddings = True
    base = tiny_models.save_tiny_model(processor, config, tmp_path / "base")
    family, plan, _ = fold_random_plan(base, tmp_path / "baked")
    assert_equals_hooks(base, tmp_path / "baked", family, plan)


@settings(max_examples=20, derandomize=True, database=None, deadline=None)
@given(
    kind=st.sampled_from(
        [
            ("llama", "attention_bias"),
            ("llama", "replicate"),
            ("mistral", "redeclare"),
            ("qwen3", "spare_heads"),
            ("qwen2_vl_text", "widen"),
            ("qwen2_vl_text", "replicate"),
        ]
    ),
    layers=st.integers(1, 3),
    key_value_heads=st.integers(1, 3),
    group=st.integers(1, 3),
    head_dim=st.sampled_from([8, 12, 20]),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    seed=st.integers(0, 1000),
)
def test_fold_any_shape_and_plan_equals_hooks(
    tmp_path_factory, kind, layers, key_value_heads, group, head_dim, dtype, seed
):
    (decoder, route), heads, directory = kind, key_value_heads * group, tmp_path_factory.mktemp("shape")
    text = tiny_models.make_text_config(
        decoder,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=key_value_heads,
        hidden_size=heads * head_dim,
    )
    if decoder == "qwen2_vl_text":
        built = tiny_models.build_qwen2_vl(
            text | {"rope_parameters": tiny_models.MROPE | {"mrope_section": [1, 2, head_dim // 2 - 3]}}
        )
    else:
        built = tiny_models.build_llava(text | {"head_dim": head_dim + 4})
    base = tiny_models.save_tiny_model(*built, directory / "base", dtype, max_shard_size="100KB")
    family, plan, _ = fold_random_plan(
        base,
        directory / "baked",
        tiny_models.make_random_plan(identify_family(resolve_model_source(base)), seed),
        route,
    )
    assert_equals_hooks(base, directory / "baked", family, plan)
