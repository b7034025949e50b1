"""Exhausted memory or disk space is a one-line error, and no crash has the exit code of a failed check."""

import errno
import json
import sys

import numpy as np
import pytest
import torch

from cast_export import cli
from cast_export.errors import InputError


@pytest.fixture
def run_command(monkeypatch, capsys):
    def run_command(action):
        monkeypatch.setattr(cli.command.commands["inspect"], "callback", lambda **options: action())
        monkeypatch.setattr(sys, "argv", ["cast-export", "inspect", "model", "--json"])
        with pytest.raises(SystemExit) as raised:
            cli.main()
        return raised.value.code, capsys.readouterr()

    return run_command


def make_failing_action(error, cause=None):
    def raise_error():
        raise error from cause

    return raise_error


@pytest.mark.parametrize(
    ("action", "expected"),
    [
        (lambda: bytearray(2**60), "Out of memory"),
        (lambda: np.empty(2**60, np.uint8), "Out of memory"),
        (lambda: torch.empty(2**60, dtype=torch.uint8), "Out of memory"),
        (make_failing_action(InputError("Write the file again."), MemoryError()), "Out of memory"),
        (make_failing_action(torch.OutOfMemoryError()), "Out of memory"),
        (make_failing_action(torch.OutOfMemoryError("CUDA out of memory.")), "Out of GPU memory"),
        (make_failing_action(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")), "Out of GPU memory"),
        (make_failing_action(OSError(errno.ENOSPC, "No space left on device")), "Out of disk space"),
    ],
)
def test_exhausted_resource_exits_with_message(run_command, action, expected):
    exit_code, output = run_command(action)
    assert exit_code == 2
    assert json.loads(output.out)["error"].startswith(expected)
    assert "Traceback" not in output.err


def test_internal_error_has_its_own_exit_code(run_command):
    exit_code, output = run_command(lambda: {}["key"])
    assert exit_code == 3 and "KeyError" in output.err
