"""Print the library's errors and log records with flags instead of Python keywords."""

import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click

from cast_export.utils import distributed

# A keyword starts a word, so the "out=" in a path such as runs/out=1 does not match.
_KEYWORD = re.compile(
    r"(?<![^\s(])(?P<name>[a-z_]+)=(?:(?P<boolean>True|False)\b|\((?P<first>\d+), (?P<last>\d+)\))?"
)


def replace_keywords(message: str, command: click.Command) -> str:
    """Replace each `keyword=value` in `message` that is an option of `command` with that option's flag."""
    options = {
        parameter.name: parameter for parameter in command.params if isinstance(parameter, click.Option)
    }

    def format_flag(match: re.Match[str]) -> str:
        option = options.get(match["name"])
        if option is None:
            return match[0]
        if option.is_flag:
            is_negated = match["boolean"] == "False" and option.secondary_opts
            return option.secondary_opts[0] if is_negated else option.opts[0]
        value = f"{match['first']}-{match['last']}" if match["first"] else match["boolean"] or ""
        return f"{option.opts[0]} {value}"

    return _KEYWORD.sub(format_flag, message)


@contextmanager
def log_to_stderr(get_command: Callable[[], click.Command]) -> Iterator[None]:
    """Within the block, the main process prints the package's log records above any progress bar."""

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            from tqdm import tqdm

            if distributed.is_main_process():
                tqdm.write(replace_keywords(record.getMessage(), get_command()), file=sys.stderr)

    logger, handler = logging.getLogger("cast_export"), Handler()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
