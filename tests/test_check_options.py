"""The captions that are fitted and checked, the interim check, and the time estimate."""

import logging
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from cast_export import InputError, Plan, bake, calibrate, load
from cast_export.benchmarks import Answer, Chair, compare_answers
from cast_export.calibration import validation
from cast_export.calibration.duration import Timings, estimate_calibration_seconds, estimate_check_seconds
from cast_export.calibration.held_out import make_adversarial_pope, shuffle_images, split_dataset, take_images
from cast_export.calibration.options import CalibrationOptions, CaptionOptions
from cast_export.calibration.verdict import compute_verdict, is_settled
from cast_export.datasets import read_dataset
from cast_export.dialogue import Completion, Request
from cast_export.inference import generation
from cast_export.inference.features import ImageEncoder
from cast_export.record import PLAN_FILE
from tests.helpers.tiny_models import make_random_plan

pytestmark = pytest.mark.usefixtures("short_completions")
DATASET = read_dataset(None, samples=50)


@pytest.fixture(scope="module")
def model(get_tiny_model):
    return load(get_tiny_model("llava"))


def test_bake_with_prompts_fits_and_checks_those_captions(
    cli, get_tiny_model, data_file, tmp_path, monkeypatch
):
    monkeypatch.setenv("CAST_EXPORT_CACHE", str(tmp_path / "cache"))
    generate_completions, calls = generation.generate_completions, []

    def record_call(model, requests, decoding, *arguments):
        if decoding.max_new_tokens == 3:
            calls.append([prompt for request in requests for prompt in request.prompts])
        return generate_completions(model, requests, decoding, *arguments)

    monkeypatch.setattr(generation, "generate_completions", record_call)
    options = ["--prompt", "Alt text.", "--prompt", "List it.", "--max-new-tokens", 3, "--scale", 0.1]
    cli("bake", get_tiny_model("llava"), "--data", data_file, *options, "--out", tmp_path / "out")
    fitted, base, steered = calls[:3]
    assert len(fitted) == 4
    assert set(fitted) <= set(base) == set(steered) == {"Alt text.", "List it."}
    effect = Plan.load(tmp_path / "out" / PLAN_FILE).metadata["effect"]
    assert (effect["caption_prompts"], effect["max_new_tokens"]) == (["Alt text.", "List it."], 3)


def test_bake_with_plan_and_prompt_names_prompt_in_card(model, get_tiny_model, data_file, tmp_path):
    plan = calibrate(model, samples=2, alpha=0.02, check=False)
    bake(get_tiny_model("llava"), tmp_path / "out", data_file, plan=plan, prompt="Write alt text")
    assert "Write alt text" in (tmp_path / "out/README.md").read_text()


def test_check_by_default_uses_several_prompts(model, data_file):
    plan = calibrate(model, data_file, alpha=0.001)
    assert len(plan.info.validation.caption_prompts) == 2  # one for each held-out image


@pytest.mark.parametrize(
    ("keywords", "message"), [({"prompt": ["A", " "]}, "is empty"), ({"max_new_tokens": 0}, "from 1 up")]
)
def test_calibrate_with_invalid_caption_option_raises(keywords, message):
    with pytest.raises(InputError, match=message):
        calibrate("absent-model", **keywords)


def make_checked_plan(fixed_count=150, transform_caption=lambda _index, text: text):
    """The base model always says yes. The steered one is correct on the first `fixed_count` questions."""
    pope, chair = make_adversarial_pope(DATASET, (), 0), Chair(DATASET.samples)
    answers = ["Yes" if present or i >= fixed_count else "No" for i, present in enumerate(pope.present)]
    captions = [", ".join(sorted(sample.objects)) for sample in DATASET.samples]
    texts = {
        pope: (["Yes"] * len(answers), answers),
        chair: (captions, [transform_caption(index, text) for index, text in enumerate(captions)]),
    }
    comparisons = {
        benchmark.name.lower(): compare_answers(
            benchmark, {"base": list(map(Answer, base)), "steered": list(map(Answer, steered))}
        ).as_dict()
        for benchmark, (base, steered) in texts.items()
    }
    effect = {"images": DATASET.image_count, "comparisons": comparisons}
    return Plan(np.ones((1, 1, 1)), np.ones((1, 1)), metadata={"effect": effect})


def test_is_settled_with_clear_gain_and_no_adverse_change_is_true():
    assert is_settled(make_checked_plan())
    assert not is_settled(make_checked_plan(fixed_count=0))


@pytest.mark.parametrize(
    "transform_caption",
    [
        lambda index, text: f"{text}, a giraffe" if index == 0 else text,
        lambda index, text: "" if index < 3 else text,
        lambda index, text: text + " and so on" * 50 if index < 2 else text,
    ],
    ids=["hallucination", "recall", "repetition"],
)
def test_is_settled_with_insignificant_regression_is_false(transform_caption):
    plan = make_checked_plan(transform_caption=transform_caption)
    assert compute_verdict(plan).outcome == "better"
    assert not is_settled(plan)


def test_is_settled_with_gain_inside_interim_boundary_is_false():
    plan = make_checked_plan()
    differences = plan.metadata["effect"]["comparisons"]["pope"]["metrics"]["accuracy"]["differences"]
    differences["steered"] = {"estimate": 2.1, "low": 0.1, "high": 4.1}
    assert compute_verdict(plan).outcome == "better"
    assert not is_settled(plan)


@pytest.mark.parametrize(("settled", "expected_count"), [(True, 2), (False, 10)])
def test_validate_plan_after_interim_check_stops_only_if_settled(
    model, data_file, monkeypatch, settled, expected_count
):
    plan, dataset = calibrate(model, samples=2, alpha=0.001, check=False), read_dataset(data_file)
    monkeypatch.setattr(validation, "INTERIM_IMAGE_COUNT", 2)
    monkeypatch.setattr(validation, "is_settled", lambda _: settled)
    checked = validation.validate_plan(
        model, plan, dataset, DATASET.samples, CalibrationOptions(), gated=False
    )
    assert checked.info.validation.image_count == expected_count
    assert checked.info.validation.comparisons["chair"]["images"] == expected_count


def test_kl_divergence_is_cached_for_each_plan(model, monkeypatch):
    plan = make_random_plan(model.family)
    requests, completions = [Request(None, ("Name a color.",))], [[Completion("", (5, 6, 7), 0.0)]]
    measure = partial(
        validation.measure_kl_divergence, requests=requests, completions=completions, gated=False
    )
    small_divergence, large_divergence = measure(model, plan.with_scale(0.01)), measure(model, plan)
    assert 0 < 10 * small_divergence < large_divergence

    monkeypatch.delattr(type(model), "compute_completion_logits")
    assert measure(model, plan) == large_divergence


def test_interim_set_of_sorted_dataset_samples_both_halves():
    interim_samples = take_images(shuffle_images(DATASET, 0), 25).samples
    assert len(interim_samples) == 25
    assert 6 < len(set(interim_samples) & set(DATASET.samples[:25])) < 19


def test_estimate_seconds_for_each_stage_grows_with_its_work():
    timings, fitted = Timings(2, 1, 0.05), CalibrationOptions()
    paper, short = replace(fitted, recipe="paper"), replace(fitted, captions=CaptionOptions(None, 3))
    estimate_seconds = partial(estimate_calibration_seconds, timings)
    assert estimate_seconds(paper, 200) - estimate_seconds(paper, 100) == 100 * 2
    assert estimate_seconds(fitted, 5000) == estimate_seconds(fitted, 1000)
    assert estimate_seconds(paper, 100) < estimate_seconds(short, 100) < estimate_seconds(fitted, 100)
    assert estimate_check_seconds(timings, short, 20) < estimate_check_seconds(timings, fitted, 20)
    assert estimate_check_seconds(timings, fitted, 20) < estimate_check_seconds(timings, fitted, 40)


def test_calibrate_on_many_images_logs_estimate(model, caplog):
    with caplog.at_level(logging.INFO, "cast_export"):
        calibrate(model, samples=20, recipe="paper", check=False)
    assert any(message.startswith("Estimated time: ") for message in caplog.messages)


@pytest.mark.parametrize(
    ("options", "expected_train_split"),
    [({}, False), ({"processor_args": {"do_image_splitting": True}}, True), ({"recipe": "paper"}, True)],
)
def test_bake_with_splitting_processor_checks_and_ships_split_images(
    get_tiny_model, data_file, tmp_path, monkeypatch, options, expected_train_split
):
    monkeypatch.setenv("CAST_EXPORT_CACHE", str(tmp_path / "cache"))
    compute_features, is_split = ImageEncoder.compute_features, {}

    def record_tiles(encoder, template, images):
        is_split.update({image.key: template.image_inputs["pixel_values"].shape[1] > 1 for image in images})
        return compute_features(encoder, template, images)

    monkeypatch.setattr(ImageEncoder, "compute_features", record_tiles)
    result = bake(get_tiny_model("idefics3"), tmp_path / "out", data_file, scale=0.1, **options)
    train_set, held_out = split_dataset(read_dataset(data_file), 0)
    assert {is_split[sample.image.key] for sample in train_set.samples} == {expected_train_split}
    assert all(is_split[sample.image.key] for sample in held_out.samples)
    assert load(result.folder).processor.image_processor.do_image_splitting


def test_without_default_splitting_gives_features_of_processor_argument(get_tiny_model):
    view = load(get_tiny_model("idefics3")).without_default_splitting()
    unsplit_model = load(get_tiny_model("idefics3"), processor_args={"do_image_splitting": False})
    actual, expected = (
        model.image_encoder.encode_uncached(DATASET.samples[0].image) for model in (view, unsplit_model)
    )
    assert actual.features.equal(expected.features)
    assert view.key == unsplit_model.key
