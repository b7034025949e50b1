"""Overwriting replaces only the unmodified files that cast-export wrote, whatever interrupts it."""

import json
import os
import shutil
import signal
import stat
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest
import xxhash
from filelock import FileLock

from cast_export import InputError, evaluate, export_onnx, fold, manifest, staging
from cast_export.manifest import MANIFEST_FILE
from cast_export.record import Record
from cast_export.staging import stage_directory, stage_file

OLD_FILES = {"config.json": "old", "README.md": "old", "stale/shard": "old", "marking/sheet.csv": "old"}
NEW_FILES = {"config.json": "new", "README.md": "new", "extra/shard": "new", "marking/sheet.csv": "new"}
KILLED_WRITER = """
import itertools, json, os, signal, sys
from cast_export.record import Record
from cast_export.staging import stage_directory
calls = itertools.count()
def kill_at_rename(event, _):
    if event == "os.rename" and next(calls) == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(kill_at_rename)
with stage_directory(sys.argv[1], kind="checkpoint", overwrite=True) as staged:
    Record("checkpoint", versions={}).save(staged)
    for name, text in json.loads(sys.argv[3]).items():
        (staged / name).parent.mkdir(exist_ok=True)
        (staged / name).write_text(text)
"""


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def write_output(directory, files=NEW_FILES, kind="checkpoint", callback=lambda: None, **options):
    with stage_directory(directory, kind=kind, **{"overwrite": True} | options) as staged:
        write_files(staged, files)
        Record(kind, versions={}).save(staged)
        callback()


def read_tree(directory):
    return {
        path.relative_to(directory).as_posix(): (path.lstat().st_mode, path.is_file() and path.read_bytes())
        for path in directory.rglob("*")
    }


def add_user_entries(directory):
    before = read_tree(directory)
    write_files(directory, dict.fromkeys((".git/HEAD", "cast/notes.md", "marking/alice.csv"), "user"))
    (directory / "empty").mkdir(mode=0o700)
    (directory / "link").symlink_to("missing")
    (directory / ".git/HEAD").chmod(0o400)
    return read_tree(directory).items() - before.items()


def assert_refused_before_work(directory, message, **options):
    before = read_tree(directory.parent)
    with pytest.raises(InputError, match=message):
        write_output(directory, callback=lambda: pytest.fail("the block ran"), **options)
    assert read_tree(directory.parent) == before


@pytest.fixture
def output_directory(tmp_path):
    write_output(tmp_path / "out", OLD_FILES)
    return tmp_path / "out"


def test_manifest_lists_every_file_with_its_digest(baked):
    expected = {
        name: xxhash.xxh3_128_hexdigest(content)
        for name, (_, content) in read_tree(baked.folder).items()
        if content and name != MANIFEST_FILE
    }
    assert json.loads((baked.folder / MANIFEST_FILE).read_text())["files"] == expected


def test_overwrite_keeps_user_entries_and_removes_stale_files(output_directory, monkeypatch):
    user_entries = add_user_entries(output_directory)
    monkeypatch.chdir(output_directory)
    write_output(Path(), inputs=["cast/notes.md", ".git", output_directory.parent])
    assert user_entries <= read_tree(output_directory).items()
    assert {name: Path(name).read_text() for name in NEW_FILES} == NEW_FILES
    assert not Path("stale").exists()
    assert list(output_directory.parent.iterdir()) == [output_directory]


@pytest.mark.parametrize("overwrite", [False, True])
def test_output_of_another_kind_is_refused(output_directory, overwrite):
    assert_refused_before_work(output_directory, "kind 'checkpoint'", kind="answers", overwrite=overwrite)


@pytest.mark.parametrize("name", [".", "marking", "marking/sheet.csv"])
def test_replaced_input_is_refused(output_directory, name):
    assert_refused_before_work(output_directory, "replace the input", inputs=[output_directory / name])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("marking/sheet.csv", "changes made to marking/sheet.csv"),
        ("model.safetensors", "model.safetensors was not written"),
        (MANIFEST_FILE, "is damaged"),
    ],
)
def test_edited_or_shadowing_file_is_refused(output_directory, name, message):
    write_files(output_directory, {name: "yes"})
    assert_refused_before_work(output_directory, message)


@pytest.mark.parametrize("rehash_limit", [0, 100])
@pytest.mark.parametrize("name", ["README.md", "extra/shard", "extra", "model.safetensors"])
def test_conflict_during_run_keeps_both_outputs(output_directory, name, rehash_limit, monkeypatch):
    monkeypatch.setattr(staging, "_REHASH_LIMIT_BYTES", rehash_limit)
    with pytest.raises(InputError, match=f"{name}.*kept in .*out-new"):
        write_output(output_directory, callback=lambda: write_files(output_directory, {name: "user"}))
    assert (output_directory / name).read_text() == "user"
    assert (output_directory / "config.json").read_text() == "old"
    assert (output_directory.with_name("out-new") / "config.json").read_text() == "new"


def test_paths_outside_output_are_not_touched(output_directory, tmp_path):
    write_files(tmp_path, {"outside": "old"})
    fields = json.loads((output_directory / MANIFEST_FILE).read_text())
    fields["files"] |= dict.fromkeys(("../outside", str(tmp_path / "outside")), fields["files"]["README.md"])
    (output_directory / MANIFEST_FILE).write_text(json.dumps(fields))
    write_output(output_directory)
    assert (tmp_path / "outside").read_text() == "old"
    (output_directory / "extra").symlink_to((output_directory / "extra").rename(tmp_path / "moved"))
    assert_refused_before_work(output_directory, "extra/shard")


def test_kill_at_each_rename_is_rolled_back(output_directory):
    user_entries = add_user_entries(output_directory)
    (output_directory / "extra").mkdir()
    before = read_tree(output_directory)
    for rename_index in count():
        arguments = [output_directory, str(rename_index), json.dumps(NEW_FILES)]
        exit_code = subprocess.run([sys.executable, "-c", KILLED_WRITER, *arguments]).returncode
        tree = read_tree(output_directory)
        assert user_entries <= tree.items()
        if exit_code != -signal.SIGKILL:
            break
        assert not {b"old", b"new"} <= {content for _, content in tree.values()}
        if "config.json" in tree:
            assert tree.keys() >= OLD_FILES.keys() or tree.keys() >= NEW_FILES.keys()
        with pytest.raises(InputError, match="already exists"):
            write_output(output_directory, overwrite=False)
        assert read_tree(output_directory) == before
    assert (exit_code, rename_index) == (0, 13)


def test_recovery_keeps_file_edited_after_kill(output_directory):
    subprocess.run([sys.executable, "-c", KILLED_WRITER, output_directory, "8", json.dumps(NEW_FILES)])
    write_files(output_directory, {"README.md": "user"})
    with pytest.raises(InputError, match="Rename or move README"):
        write_output(output_directory)
    (output_directory / "README.md").rename(output_directory / "notes.md")
    write_output(output_directory)
    assert (output_directory / "notes.md").read_text() == "user"


@pytest.mark.parametrize("error", [KeyboardInterrupt(), PermissionError("in use by another process")])
def test_failed_rename_restores_earlier_output(output_directory, error, monkeypatch):
    before, rename = read_tree(output_directory), Path.rename

    def fail_on_open_file(path, destination):
        if path == output_directory / "marking/sheet.csv":
            raise error
        return rename(path, destination)

    monkeypatch.setattr(Path, "rename", fail_on_open_file)
    with pytest.raises((KeyboardInterrupt, InputError)):
        write_output(output_directory)
    assert read_tree(output_directory) == before


@pytest.mark.parametrize(("target_exists", "expected_name"), [(False, "out"), (True, "out-backup")])
def test_legacy_workspace_is_restored(output_directory, tmp_path, target_exists, expected_name):
    write_files(shutil.copytree(output_directory, tmp_path / ".out.partial/old"), {"notes.md": "user"})
    if not target_exists:
        shutil.rmtree(output_directory)
    write_output(output_directory)
    assert (tmp_path / expected_name / "notes.md").read_text() == "user"


def test_writes_succeed_under_windows_unlink_rules(output_directory, tmp_path, monkeypatch):
    unlink, release = os.unlink, FileLock.release

    def unlink_like_windows(path, *, dir_fd=None):
        if str(path).endswith(".lock") or not os.lstat(path, dir_fd=dir_fd).st_mode & stat.S_IWRITE:
            raise PermissionError(path)
        unlink(path, dir_fd=dir_fd)

    def release_like_windows(lock, **options):
        was_locked = lock.is_locked
        release(lock, **options)
        if was_locked:
            unlink(lock.lock_file)

    (output_directory / "README.md").chmod(0o444)
    monkeypatch.setattr(os, "unlink", unlink_like_windows)
    monkeypatch.setattr(FileLock, "release", release_like_windows)
    write_output(output_directory)
    with stage_file(tmp_path / "plan", is_replaceable=Path.is_file) as staged:
        staged.write_text("plan")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "plan"]


@pytest.mark.parametrize("kind", ["checkpoint", "onnx"])
def test_legacy_model_is_replaced_with_backup(kind, get_tiny_model, baked, tmp_path, caplog):
    source = baked.folder if kind == "checkpoint" else baked.onnx.folder
    directory = shutil.copytree(source, tmp_path / "out")
    (directory / MANIFEST_FILE).unlink()
    write_files(tmp_path, {"out/README.md": "edited", "out/LICENSE": "user", "out-backup/README.md": "user"})
    user_entries = add_user_entries(directory)
    if kind == "checkpoint":
        fold(get_tiny_model("llava"), baked.plan, directory, overwrite=True)
    else:
        export_onnx(baked.folder, directory, overwrite=True)
    assert user_entries <= read_tree(directory).items()
    assert (directory / "LICENSE").read_text() == (tmp_path / "out-backup/README.md").read_text() == "user"
    assert (tmp_path / "out-backup-2/README.md").read_text() == "edited"
    assert not list((tmp_path / "out-backup-2").glob("model*.safetensors"))
    assert "out-backup-2" in caplog.text


def test_legacy_shards_are_removed(tmp_path):
    shard = "model-00001-of-00002.safetensors"
    index = json.dumps({"weight_map": {"a": shard}})
    write_output(tmp_path / "out", {shard: "old", manifest.SHARD_INDEX: index, "lora.safetensors": "user"})
    (tmp_path / "out" / MANIFEST_FILE).unlink()
    write_output(tmp_path / "out", {"model.safetensors": "new"})
    names = {path.name for path in (tmp_path / "out").iterdir()}
    assert names == {"cast", "lora.safetensors", "model.safetensors"}


def test_legacy_marking_sheet_is_replaced_only_without_marks(get_tiny_model, data_file, tmp_path):
    questions, directory = tmp_path / "questions.jsonl", tmp_path / "out"
    questions.write_text(json.dumps({"image": str(data_file.parent / "0.png"), "question": "What is this?"}))
    evaluate(
        "mhumaneval", get_tiny_model("llava"), questions, max_new_tokens=2, perplexity=False, out=directory
    )
    (directory / MANIFEST_FILE).unlink()
    sheet = directory / "marking/sheet.csv"
    blank = sheet.read_bytes()
    marked = blank.replace(b',""\r\n', b',"yes"\r\n')
    for content in (marked, marked.replace(b",", b";"), marked.decode().encode("utf-16")):
        sheet.write_bytes(content)
        assert_refused_before_work(directory, "marking/sheet.csv", kind="answers")
    sheet.write_bytes(blank)
    write_output(directory, {}, kind="answers")
    assert sorted(read_tree(directory)) == ["cast", MANIFEST_FILE, "cast/record.json"]
