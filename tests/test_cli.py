"""End-to-end tests of the command line."""

import json
import subprocess
import sys
from importlib.metadata import version
from unittest.mock import MagicMock

import pytest
import torch
from huggingface_hub import errors
from PIL import Image
from transformers import LlamaConfig

from cast_export import fold, generate, load, steer
from cast_export.calibration.held_out import split_dataset
from cast_export.calibration.prompts import select_question
from cast_export.datasets import ImageFile, read_dataset
from cast_export.record import PLAN_FILE
from tests.helpers.generation import compute_reference_activations, generate_with_transformers
from tests.helpers.tiny_models import make_random_plan


def test_help_in_new_process_imports_no_heavy_library(cli):
    command = [sys.executable, "-X", "importtime", "-m", "cast_export", "bake", "--help"]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "click" in imported
    assert not {"torch", "transformers", "numpy"}.intersection(imported)
    assert version("cast-export") in cli("--version").stdout


def test_generate_on_checkpoint_or_onnx_matches_hooks(cli, baked, get_tiny_model, data_file):
    image = data_file.with_name("0.png")
    base = load(get_tiny_model("llava"))
    with steer(base, baked.plan):
        tokens, _ = generate_with_transformers(base, ImageFile(image), "What is it?", 12)
    expected = base.prompt_encoder.tokenizer.decode(tokens, skip_special_tokens=True).strip().rstrip("\ufffd")
    for directory in (baked.folder, baked.onnx.folder):
        options = ["--image", image, "--prompt", "What is it?", "--max-new-tokens", 12, "--json"]
        assert json.loads(cli("generate", directory, *options).stdout)["text"].rstrip("\ufffd") == expected
    assert generate(get_tiny_model("llava"), "What is it?", image, max_new_tokens=12) != expected


def test_eval_of_plan_checkpoint_and_onnx_gives_equal_auc(cli, baked, get_tiny_model, data_file, tmp_path):
    models = [get_tiny_model("llava"), baked.folder, baked.onnx.folder]
    options = [
        "--plan",
        baked.folder / PLAN_FILE,
        "--compare",
        "vcd",
        "--compare",
        "on-the-fly",
        "--perplexity",
    ]
    command = ["eval", "pope", *models, *options, "--data", data_file, "--max-new-tokens", 2, "--json"]
    results = json.loads(cli(*command, "--out", tmp_path / "run").stdout)
    assert results["arms"] == ["llava", "plan", "VCD", "on the fly", "steered", "steered-onnx"]
    auc = results["metrics"]["auc"]["values"]
    assert auc["plan"] == pytest.approx(auc["steered"]) == pytest.approx(auc["steered-onnx"])
    assert len({auc[variant] for variant in results["arms"][:4]}) == 4
    assert all(value > 0 for value in results["metrics"]["token_ms"]["values"].values())
    scored = json.loads(cli("score", "pope", tmp_path / "run", "--data", data_file, "--json").stdout)
    assert scored["metrics"]["auc"] == results["metrics"]["auc"]


def test_eval_with_baked_model_applies_its_processor_args_to_base(
    cli, baked, get_tiny_model, data_file, tmp_path
):
    plan = baked.plan.with_metadata(processor_args={"do_normalize": False})
    directory = fold(get_tiny_model("llava"), plan, tmp_path / "out").folder

    def measure_base_auc(name, *arguments):
        options = ["--data", data_file, "--max-new-tokens", 1, "--json", "--out", tmp_path / name]
        return json.loads(cli("eval", "pope", get_tiny_model("llava"), *arguments, *options).stdout)[
            "metrics"
        ]["auc"]["values"]["llava"]

    assert (
        measure_base_auc("a", directory)
        == measure_base_auc("b", "--processor-arg", "do_normalize=false")
        != measure_base_auc("c")
    )


@pytest.mark.parametrize("name", ["idefics3", "llava_next", "qwen2_vl", "mistral3"])
def test_analyze_on_tiny_model_matches_reference_attention(cli, get_tiny_model, data_file, tmp_path, name):
    include_ablations = name == "idefics3"
    model = load(get_tiny_model(name), dtype="float32")
    plan = make_random_plan(model.family)
    plan.save(plan_path := tmp_path.with_suffix(".plan"))
    options = ["--plan", plan_path, "--dtype", "float32", *([] if include_ablations else ["--no-ablations"])]
    cli("analyze", get_tiny_model(name), "--data", data_file, "--out", tmp_path, *options)
    results = json.loads((tmp_path / "analysis.json").read_text())

    def compute_fractions(image, prompt):
        """Image attention fractions from eager attention, shape [layer_count, head_count]."""
        return compute_reference_activations(model, image, prompt)[2].double()

    train_set, held_out = split_dataset(read_dataset(data_file), 0)
    query = model.family.caption_query
    caption = sum(compute_fractions(sample.image, query) for sample in train_set.samples)
    question = sum(
        compute_fractions(sample.image, select_question(sample, 0)) for sample in train_set.samples
    )
    by_head, by_layer = (caption - question) / question, (caption - question).sum(1) / question.sum(1)
    rates = results["change_rate"]["caption"]
    assert by_head.abs().max() > 0.01
    assert rates["by_head"] == pytest.approx(by_head.numpy(), abs=1e-4)
    assert rates["by_layer"] == pytest.approx(by_layer.numpy(), abs=1e-4)
    assert rates["share_of_heads_rising"] == pytest.approx((by_head > 0).double().mean().item())
    assert rates["layers_rising"] == (by_layer > 0).sum()

    example, image = results["attention"][0], held_out.samples[0].image
    for condition, prompt in (("caption", query), ("question", example["question"])):
        expected = compute_fractions(image, prompt).mean().item()
        assert example["image_share"][condition] == pytest.approx(expected, abs=1e-5)
    assert example["maps"]["question"] != example["maps"]["question, steered"]
    assert min(torch.tensor(example["maps"]["caption"]).shape) > 1
    formats = [Image.open(path).format for path in tmp_path.glob("*.png")]
    assert formats == ["PNG"] * (6 if include_ablations else 4)


@pytest.mark.parametrize(
    ("hub_error", "message"),
    [
        (errors.GatedRepoError("403", response=MagicMock()), "Accept its terms"),
        (errors.RepositoryNotFoundError("404", response=MagicMock()), "Check the spelling"),
        (errors.LocalEntryNotFoundError("offline"), "the network"),
    ],
)
def test_bake_on_hub_error_reports_remedy(cli, monkeypatch, tmp_path, hub_error, message):
    monkeypatch.setattr("cast_export.architectures.hub.snapshot_download", MagicMock(side_effect=hub_error))
    result = cli("bake", "owner/model", "--out", tmp_path / "out", "--json", code=2)
    assert message in json.loads(result.stdout)["error"]
    assert not list(tmp_path.iterdir())


def test_bake_of_text_only_or_baked_model_is_refused(cli, baked, tmp_path):
    LlamaConfig().save_pretrained(tmp_path / "text")
    assert "images" in cli("bake", tmp_path / "text", "--out", tmp_path / "out", code=2).stderr
    assert "already steered" in cli("bake", baked.folder, "--out", tmp_path / "out", code=2).stderr


def test_bake_with_missing_image_fails_before_resolving_model(cli, tmp_path):
    (tmp_path / "data.jsonl").write_text('\n{"image": "gone.jpg"}\n')
    result = cli("bake", "no model", "--data", tmp_path / "data.jsonl", "--out", tmp_path / "out", code=2)
    assert "line 2" in result.stderr
    assert "gone.jpg" in result.stderr
