"""The two recipes and the paper's variants, on tiny models."""

import math
import os
import random
import re
import socket
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from cast_export import InputError, Plan, calibrate, load
from cast_export.calibration import examples as examples_module
from cast_export.calibration import training
from cast_export.calibration.candidates import (
    CandidateClassifier,
    CandidateMasks,
    CaptionTarget,
    ReferenceCompletion,
)
from cast_export.calibration.examples import TrainingExample, prepare_examples, sample_training_images
from cast_export.calibration.grid_search import measure_accuracy
from cast_export.calibration.held_out import make_adversarial_pope, select_validation_set, split_dataset
from cast_export.calibration.loss import Loss, LossWeights, compute_format_penalty
from cast_export.calibration.options import CaptionOptions
from cast_export.calibration.prompts import CAPTION_QUERIES, TEXT_QUESTIONS
from cast_export.calibration.shifts import compute_shift_costs
from cast_export.datasets import Sample, read_dataset
from cast_export.datasets.text_controls import TEXT_CONTROL_QUESTIONS
from cast_export.hooks import add_offsets
from cast_export.inference import activations
from cast_export.inference.features import ImageEncoder
from cast_export.inference.generation import get_eos_token_ids
from cast_export.record import PLAN_FILE
from tests.helpers.generation import SMOLVLM

pytestmark = pytest.mark.usefixtures("short_completions")
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# The command line with the settings of the `short_completions` fixture, which subprocesses do not inherit.
SHORT_COMPLETIONS_SCRIPT = """
import sys

from cast_export.calibration import examples, held_out, validation
from cast_export.cli import main
from cast_export.dialogue import Decoding
from cast_export.utils.distributed import get_rank, get_world_size

examples.CAPTION_DECODING = examples.OPEN_ANSWER_DECODING = validation.Chair.decoding = Decoding(6)
held_out.MIN_HELD_OUT_IMAGES = 1
print(f"rank {get_rank()} of {get_world_size()}", file=sys.stderr)
main()
"""


@pytest.fixture(scope="module")
def model(get_tiny_model):
    return load(get_tiny_model("llava"))


def test_calibrate_with_alpha_or_top_k_uses_paper_recipe(model, data_file):
    plan = calibrate(model, data_file, top_k=3, check=False)
    assert sorted(plan.strengths.ravel()) == [0] * 9 + [1.5] * 3
    assert plan.probe_accuracy[plan.strengths > 0].min() >= plan.probe_accuracy[plan.strengths == 0].max()
    assert calibrate(model, data_file, alpha=0.5, check=False).strengths.sum() == 0.5


@pytest.mark.parametrize("recipe", ["paper", "fitted"])
def test_calibrate_with_layer_range_leaves_other_layers_unsteered(model, data_file, recipe):
    plan = calibrate(model, data_file, recipe=recipe, layers=(1, 1), check=False)
    assert plan.strengths.any(axis=1).tolist() == [False, True, False]


def test_query_search_selects_lowest_cost_and_ensemble_reuses_activations(model, data_file, monkeypatch):
    searched = calibrate(model, data_file, recipe="paper", query="search", check=False)
    monkeypatch.setattr(activations, "compute_activations", None)
    costs = compute_shift_costs(model, read_dataset(data_file).samples, CAPTION_QUERIES, 0)
    assert len(costs) == 16
    assert searched.metadata["caption_queries"] == [min(costs, key=costs.get)]
    pair = CAPTION_QUERIES[:2]
    pooled = calibrate(model, data_file, recipe="paper", query="ensemble", queries=pair, check=False)
    query_shifts = [
        calibrate(model, data_file, recipe="paper", queries=[query], check=False).shifts for query in pair
    ]
    np.testing.assert_allclose(pooled.shifts, np.mean(query_shifts, axis=0), atol=1e-6)


def test_query_file_with_bom_and_crlf_matches_clean_file(model, data_file, tmp_path):
    (tmp_path / "pool.txt").write_bytes("\ufeffSay\u00a0more.\r\n\r\n Décris. \r\n".encode())
    plan = calibrate(
        model, data_file, recipe="paper", query="ensemble", queries=tmp_path / "pool.txt", check=False
    )
    assert plan.metadata["caption_queries"] == ["Say more.", "Décris."]


def test_grid_search_on_tuning_set_selects_best_result(model, data_file):
    plan = calibrate(model, data_file, grid=True, check=False)
    shift_set, tuning_set = split_dataset(read_dataset(data_file), 0)
    questions = make_adversarial_pope(tuning_set, shift_set.samples, 0)
    assert measure_accuracy(model, plan, questions) == max(
        result["accuracy"] for result in plan.metadata["grid"]
    )


def test_fitting_with_defaults_lowers_loss_and_keeps_shifts(model, data_file):
    plan = calibrate(model, data_file, check=False)
    assert plan.metadata["recipe"]["recipe"] == "fitted"
    assert plan.with_top_heads().key == calibrate(model, data_file, recipe="paper", check=False).key
    cosines = torch.cosine_similarity(*map(torch.from_numpy, (plan.shifts, plan.measured_shifts)), dim=-1)
    assert cosines.median() < 0.9
    examples = prepare_examples(model, read_dataset(data_file), 0, CaptionOptions())
    loss = Loss(model, examples, LossWeights())

    def compute_total_loss(offsets):
        with torch.no_grad(), add_offsets(model.projections, torch.from_numpy(offsets)):
            return sum(float(loss(example)) for example in examples)

    assert (
        compute_total_loss(plan.offsets)
        < compute_total_loss(0 * plan.offsets)
        < compute_total_loss(-plan.offsets)
    )


@pytest.mark.parametrize(("mask_name", "sign"), [("recalled", -1), ("hallucinated", 1), ("repeated", 1)])
def test_loss_for_each_candidate_mask_has_expected_sign(model, data_file, mask_name, sign):
    first = next(
        example
        for example in prepare_examples(model, read_dataset(data_file), 0, CaptionOptions())
        if example.caption
    )
    reference = first.caption.reference
    masks = CandidateMasks(
        *(torch.full(reference.top_k_ids.shape, name == mask_name) for name in CandidateMasks._fields)
    )
    example = TrainingExample(first.image, caption=replace(first.caption, masks=masks))
    assert sign * float(Loss(model, [example], LossWeights())(example)) > 0.01


def test_text_kl_weight_with_few_text_examples_is_not_diluted(model, data_file):
    examples = prepare_examples(model, read_dataset(data_file), 0, CaptionOptions())
    text_example = next(example for example in examples if not example.image)
    image_example = next(
        TrainingExample(example.image, open_answer=example.open_answer)
        for example in examples
        if example.image and example.open_answer
    )
    offsets = torch.ones(len(model.projections), model.projections[0].in_features)

    def compute_loss_contribution(examples):
        with add_offsets(model.projections, offsets):
            return float(Loss(model, examples, LossWeights())(text_example)) / len(examples)

    assert compute_loss_contribution([text_example, *[image_example] * 9]) == pytest.approx(
        compute_loss_contribution([text_example])
    )
    assert compute_loss_contribution([text_example]) > 1e-4


def test_text_questions_compared_with_controls_are_disjoint():
    assert not {fact.prompt for fact in TEXT_CONTROL_QUESTIONS} & set(TEXT_QUESTIONS)


@pytest.mark.parametrize(("step", "is_penalized"), [(0, True), (1, False)])
@pytest.mark.parametrize("factor", [0.5, 2])
def test_format_penalty_in_either_direction_applies_to_masked_tokens_only(step, is_penalized, factor):
    base = torch.full([2, 1], 0.25).log()
    caption = CaptionTarget(
        ReferenceCompletion("", (0, 0), None, base), None, torch.tensor([[True], [False]])
    )
    steered = base.clone()
    steered[step] += math.log(factor)
    expected = is_penalized * 0.25 * (factor - 1 - math.log(factor))
    assert float(compute_format_penalty(steered, caption)) == pytest.approx(expected, abs=1e-6)


def test_fit_offsets_with_rescaled_head_gives_equivalent_steering(get_tiny_model, data_file):
    model = load(get_tiny_model("llava"))
    shifts = calibrate(model, data_file, recipe="paper", check=False).shifts
    examples = prepare_examples(model, read_dataset(data_file), 0, CaptionOptions())
    head_mask = np.ones(shifts.shape[:2], np.float32)
    expected = training.fit_offsets(model, shifts, examples, head_mask, LossWeights())
    attention = model.decoder.layers[1].self_attn
    attention.v_proj.weight.mul_(64)
    attention.o_proj.weight.div_(64)
    factors = np.array([1, 64, 1], np.float32)[:, None, None]
    actual = training.fit_offsets(model, shifts * factors, examples, head_mask, LossWeights())
    np.testing.assert_allclose(actual / factors, expected, atol=1e-2 * np.abs(expected).max())


def test_image_sampling_with_mixed_object_counts_prefers_crowded_images(builtin_images):
    object_sets = [frozenset("abcdef"), frozenset("a"), frozenset()]
    images = [Sample(builtin_images[0], objects=objects) for objects in object_sets for _ in range(200)]
    sampled_objects = [image.objects for image in sample_training_images(images, random.Random(0))]
    crowded, single, empty = map(sampled_objects.count, object_sets)
    assert len(sampled_objects) == examples_module.MAX_IMAGE_COUNT
    assert crowded > 2 * max(single, empty)
    assert min(single, empty) > 15


def test_fitting_beyond_image_limit_encodes_only_selected_images(model, data_file, monkeypatch, tmp_path):
    monkeypatch.setenv("CAST_EXPORT_CACHE", str(tmp_path))
    monkeypatch.setattr(examples_module, "MAX_IMAGE_COUNT", 4)
    compute_features, names = ImageEncoder.compute_features, set()

    def record_images(encoder, template, images):
        names.update(image.name for image in images)
        return compute_features(encoder, template, images)

    monkeypatch.setattr(ImageEncoder, "compute_features", record_images)
    calibrate(load(model.source.directory), data_file, check=False)
    assert len(names) == 4


def test_caution_on_builtin_and_user_data_has_one_default(model, data_file):
    plans = calibrate(model, samples=4, check=False), calibrate(model, data_file, check=False)
    assert {plan.info.recipe.caution for plan in plans} == {LossWeights().caution}
    assert calibrate(model, samples=4, check=False, caution=0).info.recipe.caution == 0


def test_fitting_with_activation_checkpointing_gives_same_plan(model, data_file, monkeypatch, tmp_path):
    expected = calibrate(model, data_file, check=False)
    monkeypatch.setenv("CAST_EXPORT_CACHE", str(tmp_path))
    monkeypatch.setattr(training, "_CHECKPOINTING_PARAMETER_COUNT", 0)
    graph_task_ids = []
    with model.projections[0].register_forward_hook(
        lambda *_: graph_task_ids.append(torch._C._current_graph_task_id())
    ):
        np.testing.assert_allclose(
            calibrate(model, data_file, check=False).offsets, expected.offsets, atol=1e-5
        )
    assert max(graph_task_ids) >= 0, "no layer was run again during a backward pass"


@pytest.mark.parametrize("name", ["llava", "qwen2_5_vl", "gemma3"])
def test_fitting_with_batched_examples_gives_same_gradient(get_tiny_model, data_file, monkeypatch, name):
    model = load(get_tiny_model(name), dtype="float32")
    examples = prepare_examples(model, read_dataset(data_file), 0, CaptionOptions())[:12]
    loss, gradients = Loss(model, examples, LossWeights()), []
    for device_types, pass_count in (((), 12), ((model.network.device.type,), 2)):
        monkeypatch.setattr(training, "_BATCHED_DEVICE_TYPES", device_types)
        assert len(training.group_examples(model, examples, use_checkpointing=False)) == pass_count
        offsets = torch.full((len(model.projections), model.projections[0].in_features), 0.01)
        gradients.append(training._compute_gradient(model, loss, examples, offsets))
    torch.testing.assert_close(*gradients, atol=1e-3 * gradients[0].abs().max(), rtol=0)


def test_fitting_after_interrupt_resumes_to_same_plan(model, data_file, monkeypatch, tmp_path):
    expected = calibrate(model, data_file, check=False)
    monkeypatch.setenv("CAST_EXPORT_CACHE", str(tmp_path))
    compute_gradient, calls = training._compute_gradient, []

    def count_and_interrupt(*arguments):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return compute_gradient(*arguments)

    monkeypatch.setattr(training, "_compute_gradient", count_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        calibrate(model, data_file, check=False)
    np.testing.assert_allclose(calibrate(model, data_file, check=False).offsets, expected.offsets, atol=1e-5)
    example_count = len(prepare_examples(model, read_dataset(data_file), 0, CaptionOptions()))
    assert len(calls) == math.ceil(example_count / training.BATCH_SIZE) + 1


@pytest.mark.parametrize(
    "launcher",
    [
        "torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port",
        "accelerate.commands.launch --multi_gpu --num_processes 2 "
        "--main_process_ip 127.0.0.1 --main_process_port",
    ],
    ids=["torchrun", "accelerate"],
)
def test_bake_with_two_processes_matches_one_process(model, get_tiny_model, data_file, tmp_path, launcher):
    scale = 0.05  # small enough for a random model to pass the check, so that exit code 0 is expected
    script, output_directory = tmp_path / "short_completions.py", tmp_path / "out"
    script.write_text(SHORT_COMPLETIONS_SCRIPT)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    arguments = ["bake", get_tiny_model("llava"), "--data", data_file, "--out", output_directory]
    environment = {
        "CAST_EXPORT_CACHE": str(tmp_path / "cache"),
        "GLOO_SOCKET_IFNAME": LOOPBACK,
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    result = subprocess.run(
        [sys.executable, "-m", *launcher.split(), str(port), script, *arguments, "--scale", str(scale)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert sorted(re.findall(r"rank \d of \d", result.stderr)) == ["rank 0 of 2", "rank 1 of 2"]
    actual, expected = Plan.load(output_directory / PLAN_FILE), calibrate(model, data_file, scale=scale)
    assert actual.info.recipe.name == "fitted"
    assert expected.offsets.any()
    np.testing.assert_allclose(actual.offsets, expected.offsets, atol=np.abs(expected.offsets).max() / 100)
    assert actual.info.validation.divergence.kl_divergence == pytest.approx(
        expected.info.validation.divergence.kl_divergence, rel=0.01
    )


def test_split_dataset_on_builtin_images_keeps_groups_disjoint(model):
    dataset = read_dataset(None, samples=8)
    train_set, held_out = split_dataset(dataset, 0)
    assert not {sample.group_id for sample in train_set.samples} & {
        sample.group_id for sample in held_out.samples
    }
    plan = calibrate(model, samples=8, recipe="paper", check=False)
    with pytest.raises(InputError, match="every image"):
        select_validation_set(plan, read_dataset(None, samples=12))


@pytest.mark.download
def test_candidate_classifier_on_caption_sets_expected_masks(builtin_images):
    model = load(SMOLVLM)
    encode = partial(model.prompt_encoder.tokenizer.encode, add_special_tokens=False)
    tokens = encode(" A cat and a teddy bear and a cat and a")
    top_k_ids = torch.tensor([[token, *encode(" dog cat bed")] for token in tokens])
    classifier = CandidateClassifier(model, [Sample(builtin_images[0], objects=frozenset({"cat", "bed"}))])
    masks = classifier.classify_candidates(
        0, ReferenceCompletion("", tuple(tokens), top_k_ids, torch.zeros(top_k_ids.shape))
    ).masks
    teddy_index, second_cat_index = (tokens.index(encode(word)[0], 2) for word in (" teddy", " cat"))
    assert masks.recalled[:, :3].nonzero().tolist() == [[1, 0], [1, 2]]  # an earlier cat is not rewarded
    assert masks.recalled[0, 3]
    assert masks.hallucinated[:, 0].nonzero().tolist() == [[teddy_index]]
    assert masks.hallucinated[1, 1]
    assert masks.repeated.nonzero().tolist() == [[second_cat_index + 2, 0]]


def test_format_mask_on_caption_covers_opening_and_eos_candidates(model, builtin_images):
    (eos_token_id,) = get_eos_token_ids(model)
    top_k_ids = torch.full([6, 2], eos_token_id + 1)
    top_k_ids[4, 1] = eos_token_id
    reference = ReferenceCompletion("", (eos_token_id + 1,) * 6, top_k_ids, torch.zeros(6, 2))
    format_mask = (
        CandidateClassifier(model, [Sample(builtin_images[0], objects=frozenset({"cat"}))])
        .classify_candidates(0, reference)
        .format_mask
    )
    assert format_mask[:3].all()
    assert format_mask[3:].nonzero().tolist() == [[1, 1]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "fitted", "alpha": 1}, "belong to recipe=paper"),
        ({"grid": True, "top_k": 2}, "selects α and K itself"),
        ({"alpha": float("nan")}, "finite number"),
        ({"top_k": 13}, "from 1 to 12"),
        ({"layers": (1, 3)}, "within 0-2"),
        ({"recipe": "paper", "caution": 1}, "belongs to recipe=fitted"),
        ({"queries": [" "]}, "holds no query"),
        ({"samples": 1}, "too few distinct images"),
    ],
)
def test_calibrate_with_invalid_options_raises_before_loading(
    get_tiny_model, data_file, monkeypatch, options, message
):
    monkeypatch.setattr("cast_export.inference.model.load_model", None)
    with pytest.raises(InputError, match=message):
        calibrate(get_tiny_model("llava"), data_file, **options)
