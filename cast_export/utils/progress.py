"""Progress bars on standard error. tqdm is imported lazily, because `score` seldom shows one."""

import math
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from cast_export.utils import distributed

_is_disabled = ContextVar("is_progress_disabled", default=False)


def track_progress[Item](
    items: Iterable[Item], label: str, total: int | None = None, unit: str = "image"
) -> Iterator[Item]:
    """Yield `items` under a progress bar named `label`. A non-terminal stream gets a line every 30 s."""
    if not items and total is None:
        return
    if _is_disabled.get() or not distributed.is_main_process():
        yield from items
        return
    from tqdm import tqdm

    stop_event = threading.Event()
    with tqdm(items, desc=label, total=total, unit=unit, mininterval=math.inf, smoothing=0) as bar:
        # On a timer: a batch's items arrive at once, so a refresh at its first item would misstate the rate.
        def refresh_periodically() -> None:
            while not stop_event.wait(0.5 if sys.stderr.isatty() else 30):
                bar.refresh()

        threading.Thread(target=refresh_periodically, daemon=True).start()
        try:
            for item in items:
                bar.update()
                yield item
        finally:
            stop_event.set()


def track_subtask[Item](items: Iterable[Item], total: int, unit: str) -> Iterable[Item]:
    """Return `items` under a nested progress bar, shown on a terminal only and cleared on completion."""
    from tqdm import tqdm

    is_hidden = _is_disabled.get() or not distributed.is_main_process() or not sys.stderr.isatty()
    return tqdm(items, desc="This batch", total=total, unit=unit, leave=False, delay=2, disable=is_hidden)


@contextmanager
def disable_progress() -> Iterator[None]:
    """Hide progress bars within the block, for work that is one step of an outer bar."""
    token = _is_disabled.set(True)
    try:
        yield
    finally:
        _is_disabled.reset(token)
