"""A kill, Ctrl-C or a full disk loses no data, and `--out` replaces only an earlier output."""

import errno
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import pytest

from cast_export import InputError, export_onnx, fold
from cast_export.pipelines.output import write_metadata
from cast_export.record import PLAN_FILE, Record
from cast_export.staging import stage_directory

KILLED_WRITER = """
import os, signal, sys
from cast_export.staging import stage_directory
with stage_directory(sys.argv[1], kind="checkpoint", overwrite=True) as staged:
    (staged / "config.json").write_text("{}")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def existing_output(baked, tmp_path):
    return shutil.copytree(baked.folder, tmp_path / "out")


@pytest.mark.parametrize("command", ["bake", "fold", "onnx"])
@pytest.mark.parametrize(
    ("error", "exit_code", "message"),
    [
        (KeyboardInterrupt(), 130, "Interrupted"),
        (OSError(errno.ENOSPC, "No space left"), 2, "Free some"),
    ],
)
def test_command_with_error_at_last_write_changes_nothing(
    command, error, exit_code, message, cli, get_tiny_model, baked, data_file, existing_output, monkeypatch
):
    def raise_error(*_):
        raise error

    monkeypatch.setattr("cast_export.pipelines.output.write_report", raise_error)
    base, plan = get_tiny_model("llava"), baked.folder / PLAN_FILE
    arguments = {
        "bake": [base, "--plan", plan, "--no-check", "--data", data_file],
        "fold": [base, plan],
        "onnx": [baked.folder],
    }
    if command == "onnx":
        existing_output = shutil.copytree(baked.onnx.folder, existing_output.with_name("out-onnx"))
    before = read_files(base), read_files(existing_output.parent)
    assert (
        message
        in cli(command, *arguments[command], "--out", existing_output, "--overwrite", code=exit_code).stderr
    )
    assert (read_files(base), read_files(existing_output.parent)) == before


def test_stage_directory_after_kill_keeps_output_and_next_run_cleans_up(
    get_tiny_model, baked, existing_output
):
    before = read_files(existing_output)
    assert (
        subprocess.run([sys.executable, "-c", KILLED_WRITER, existing_output]).returncode == -signal.SIGKILL
    )
    assert read_files(existing_output) == before
    assert [path.name for path in existing_output.parent.iterdir() if not path.name.startswith(".")] == [
        "out"
    ]
    fold(get_tiny_model("llava"), baked.plan, existing_output, overwrite=True)
    assert list(existing_output.parent.iterdir()) == [existing_output]


def test_fold_to_source_or_unmanaged_directory_is_refused(get_tiny_model, baked, existing_output, tmp_path):
    (tmp_path / "user").mkdir()
    (tmp_path / "user" / "notes.txt").write_text("keep")
    for out, message in (
        (tmp_path / "user", "did not write it"),
        (get_tiny_model("llava"), "replace the input"),
    ):
        with pytest.raises(InputError, match=message):
            fold(get_tiny_model("llava"), baked.plan, out, overwrite=True)
    with pytest.raises(InputError, match="overwrite=True"):
        fold(get_tiny_model("llava"), baked.plan, existing_output)
    assert (tmp_path / "user" / "notes.txt").read_text() == "keep"


def test_fold_to_locked_directory_is_refused(get_tiny_model, baked, tmp_path):
    with stage_directory(tmp_path / "out", kind="analysis") as staged:
        with pytest.raises(InputError, match="Another run"):
            fold(get_tiny_model("llava"), baked.plan, tmp_path / "out")
        Record("analysis").save(staged)
    assert Record.load(tmp_path / "out").kind == "analysis"


def test_output_files_under_umask_have_default_mode(baked, tmp_path):
    (tmp_path / "plain").touch()
    exported = export_onnx(baked.folder, tmp_path / "out", precision="fp16").folder
    modes = {path.stat().st_mode for directory in (baked.folder, exported) for path in directory.rglob("*.*")}
    assert modes == {(tmp_path / "plain").stat().st_mode}


def test_write_metadata_with_verification_leaves_its_argument_unchanged(baked, existing_output):
    output = replace(baked, record=replace(baked.record, verification=None))
    result = write_metadata(output, existing_output)
    assert output.record.verification is None
    assert result.record == Record.load(existing_output) == baked.record
