"""The library's messages name Python keywords, and the command line shows them as flags."""

import ast
import inspect
import logging
import re
from pathlib import Path

import click
import pytest

import cast_export
from cast_export.cli import command
from cast_export.cli.messages import log_to_stderr, replace_keywords

PACKAGE_DIRECTORY = Path(cast_export.__file__).parent
COMMAND = re.compile(r"`cast-export [^`]*`")
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z-]*")


def find_flags(source):
    nodes = ast.walk(ast.parse(source))
    strings = (node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    return [flag for string in strings for flag in FLAG.findall(COMMAND.sub("", string))]


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("top_k=13 is not usable.", "--top-k 13 is not usable."),
        ("Pass overwrite=True to replace it.", "Pass --overwrite to replace it."),
        ("Leave out check=False or require_gain=True.", "Leave out --no-check or --require-gain."),
        ("Give their directory (images=DIRECTORY).", "Give their directory (--images DIRECTORY)."),
        ("Give processor_args=KEY=VALUE.", "Give --processor-arg KEY=VALUE."),
        ("layers=(2, 9) is not usable.", "--layers 2-9 is not usable."),
    ],
)
def test_replace_keywords_with_option_name_gives_flag(message, expected):
    assert replace_keywords(message, command.commands["bake"]) == expected


@pytest.mark.parametrize(
    "message",
    ["runs/out=1 exists.", "dropout=0.1/a exists.", "my-out=2 exists.", "head_count=12", "model=MODEL"],
)
def test_replace_keywords_with_path_or_other_name_changes_nothing(message):
    assert replace_keywords(message, command.commands["bake"]) == message


def test_replace_keywords_with_paired_flag_gives_matching_side():
    paired_command = click.Command("run", params=[click.Option(["--cache/--no-cache"])])
    assert replace_keywords("cache=True or cache=False", paired_command) == "--cache or --no-cache"


def test_log_to_stderr_within_block_prints_flags(capsys):
    logger = logging.getLogger("cast_export.plan")
    with log_to_stderr(lambda: command.commands["bake"]):
        logger.info("Fitting with caution=0.5.")
    logger.info("After the block.")
    assert capsys.readouterr().err == "Fitting with --caution 0.5.\n"


def test_find_flags_with_f_string_finds_flag():
    assert find_flags('raise InputError(f"{path} exists. Pass --overwrite.")') == ["--overwrite"]


def test_strings_outside_cli_contain_no_flag():
    flags_by_path = {
        path.relative_to(PACKAGE_DIRECTORY).as_posix(): flags
        for path in PACKAGE_DIRECTORY.rglob("*.py")
        if not path.is_relative_to(PACKAGE_DIRECTORY / "cli") and (flags := find_flags(path.read_bytes()))
    }
    assert flags_by_path == {}


@pytest.mark.parametrize("name", ["bake", "calibrate", "fold", "inspect"])
def test_api_function_lists_and_documents_every_option(name):
    function = getattr(cast_export, name)
    keywords = list(inspect.signature(function).parameters)
    assert {parameter.name for parameter in command.commands[name].params} - {"as_json"} <= set(keywords)
    assert re.findall(r"^    ([a-z_]+): ", function.__doc__, re.MULTILINE) == keywords
