"""The plan file, and the files of earlier releases that must keep opening."""

import json
import re
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from safetensors import safe_open
from safetensors.numpy import save_file

from cast_export import InputError, Plan
from cast_export.record import PLAN_FILE, RECORD_FILE, Record
from cast_export.report import REPORT_FILE, write_card, write_report
from cast_export.schemas import DETAILS_SCHEMAS, RecordSchema

STORED_DIRECTORY = Path(__file__).with_name("stored")
RELEASE_DIRECTORY = STORED_DIRECTORY / "0.1.0"
VALID_TENSORS = {"shifts": np.ones((2, 3, 4), np.float32), "strengths": np.ones((2, 3), np.float32)}


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.data(), array_shapes(min_dims=3, max_dims=3), st.dictionaries(st.text(max_size=4), st.text()))
def test_plan_with_any_metadata_survives_round_trip(tmp_path_factory, data, shape, metadata):
    finite = st.floats(-1e6, 1e6, width=32)
    tensors = [data.draw(arrays(np.float32, size, elements=finite)) for size in (shape, *[shape[:2]] * 3)]
    path = tmp_path_factory.mktemp("plan") / "plan.safetensors"
    Plan(*tensors, metadata).save(path)
    *loaded, loaded_metadata, gates, caption_shifts = vars(Plan.load(path)).values()
    assert all(map(np.array_equal, loaded, tensors, strict=True))
    assert (loaded_metadata, gates, caption_shifts) == (metadata, None, None)


def test_load_with_only_shifts_and_strengths_returns_plan(tmp_path):
    save_file(VALID_TENSORS | {"strengths": np.full((2, 3), 2, np.float32)}, tmp_path / "plan")
    assert Plan.load(tmp_path / "plan").offsets.tolist() == [[2.0] * 12] * 2


@pytest.mark.parametrize(
    ("tensors", "header", "message"),
    [
        (VALID_TENSORS | {"shifts": VALID_TENSORS["shifts"] * np.nan}, {}, "NaN"),
        (VALID_TENSORS | {"strengths": np.ones((3, 2), np.float32)}, {}, r"here \[2, 3\]"),
        (VALID_TENSORS | {"shifts": np.ones((2, 12), np.float32)}, {}, "layers, heads, head_dim"),
        ({"shifts": VALID_TENSORS["shifts"]}, {}, "no strengths"),
        (VALID_TENSORS, {"format_version": "2"}, "Upgrade cast-export"),
        (VALID_TENSORS, {"cast": "[1"}, "Cannot read the plan"),
    ],
)
def test_fold_with_invalid_plan_prints_one_error(cli, get_tiny_model, tmp_path, tensors, header, message):
    save_file(tensors, tmp_path / "plan", header)
    result = cli("fold", get_tiny_model("llava"), tmp_path / "plan", "--out", tmp_path / "out", code=2)
    assert re.fullmatch(f"Error: .*{message}.*\n", result.stderr)


def test_effect_with_changed_strengths_is_dropped():
    plan = Plan(**VALID_TENSORS)
    measured = plan.with_metadata(effect={"plan": plan.key})
    assert "effect" in measured.metadata
    assert "effect" not in replace(measured, strengths=-plan.strengths).metadata


def test_save_over_existing_file_requires_plan_and_overwrite(tmp_path):
    (tmp_path / "notes").write_text("user")
    with pytest.raises(InputError, match="did not write it"):
        Plan(**VALID_TENSORS).save(tmp_path / "notes", overwrite=True)
    Plan(**VALID_TENSORS).save(tmp_path / "plan")
    with pytest.raises(InputError, match="overwrite=True"):
        Plan(**VALID_TENSORS).save(tmp_path / "plan")


def test_load_of_format_1_renders_card_and_report(tmp_path):
    plan, record = (
        Plan.load(STORED_DIRECTORY / "format-1" / PLAN_FILE),
        Record.load(STORED_DIRECTORY / "format-1"),
    )
    assert plan.shifts.shape == (3, 4, 16)
    assert plan.key == plan.metadata["effect"]["plan"]
    assert plan.with_top_heads(1, 5).steered_head_count == 5
    assert (record.kind, record.details["route"], record.verification["passed"]) == (
        "checkpoint",
        "attention_bias",
        True,
    )
    (tmp_path / "config.json").write_text("{}")
    write_card(tmp_path, record, plan)
    write_report(tmp_path, record, plan)
    assert "| POPE" in (tmp_path / "README.md").read_text()


def test_info_of_stored_plan_keeps_every_key_and_value():
    path = RELEASE_DIRECTORY / "fitted" / PLAN_FILE
    with safe_open(path, framework="numpy") as file:
        expected = json.loads(file.metadata()["cast"])
    plan = Plan.load(path)
    assert plan.metadata == plan.info.to_dict() == expected
    assert not plan.info.model_extra
    assert (plan.info.recipe.name, plan.info.validation.plan_key) == ("fitted", plan.key)


@pytest.mark.parametrize("name", ["fitted", "onnx", "pope"])
def test_schemas_of_stored_record_keep_every_key_and_value(name):
    expected = json.loads((RELEASE_DIRECTORY / name / RECORD_FILE).read_text())
    record = Record.load(RELEASE_DIRECTORY / name)
    assert asdict(record) == RecordSchema.from_dict(expected, name).to_dict() == expected
    details = DETAILS_SCHEMAS[record.kind].from_dict(record.details, name)
    assert details.to_dict() == expected["details"]
    assert not details.model_extra


@pytest.mark.parametrize(
    ("name", "expected_texts"),
    [
        ("fitted", ["Adds 576 parameters", "Keeps the steering", "1.8e-06"]),
        ("onnx", ["int8, opset 21", "before the rounding to int8", "93.8%"]),
    ],
)
def test_card_and_report_of_stored_output_show_its_values(name, expected_texts, tmp_path):
    plan, record = Plan.load(RELEASE_DIRECTORY / "fitted" / PLAN_FILE), Record.load(RELEASE_DIRECTORY / name)
    (tmp_path / "config.json").write_text("{}")
    write_card(tmp_path, record, plan)
    write_report(tmp_path, record, plan)
    for path in ("README.md", REPORT_FILE):
        text = (tmp_path / path).read_text(encoding="utf-8")
        for expected in (*expected_texts, "Passed.", "POPE", "fitted, caution=0.9", "0.0279 a token"):
            assert expected in text


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("fitted", {"kind": "model"}, "invalid at 'kind'"),
        ("fitted", {"base": {"name": 3}}, "invalid at 'base.name'"),
        ("fitted", {"details": []}, "invalid at 'details'"),
        ("fitted", {"details": {"runtimes": "all"}}, "invalid at 'runtimes'"),
        ("fitted", {"verification": {"max_error": 0.0}}, "invalid at 'verification.passed'"),
        ("onnx", {"details": {"precision": 8}}, "invalid at 'precision'"),
        ("pope", {"details": {"benchmark": "POPE"}}, "invalid at 'files'"),
        ("onnx", {"unknown": 1}, "is damaged"),
        ("onnx", {"format_version": 2, "kind": "model"}, "Upgrade"),
    ],
)
def test_load_of_invalid_record_names_the_cause(name, fields, message, tmp_path):
    stored_fields = json.loads((RELEASE_DIRECTORY / name / RECORD_FILE).read_text())
    (tmp_path / "cast").mkdir()
    (tmp_path / RECORD_FILE).write_text(json.dumps(stored_fields | fields))
    with pytest.raises(InputError, match=message):
        Record.load(tmp_path)


def test_info_with_user_key_named_like_a_field_ignores_it():
    metadata = {"dataset": "coco", "validation": "none"}
    plan = Plan(**VALID_TENSORS, metadata=metadata)
    assert (plan.info.dataset, plan.info.validation, plan.regressions) == (None, None, [])
    assert metadata.items() <= plan.with_scale(2).metadata.items()


def test_with_effect_of_repeated_failure_records_it_once():
    plan = Plan(**VALID_TENSORS)
    effect = {"plan": plan.key, "problems": ["Recall is worse."]}
    metadata = plan.with_effect(effect).with_effect(effect).without_effect().metadata
    assert metadata == {"stopped": [{"strengths": [[1.0] * 3] * 2, "problems": ["Recall is worse."]}]}
