"""Distribute work across the processes that `torchrun` or `accelerate launch` started."""

import atexit
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from itertools import chain, zip_longest
from typing import Any


def get_world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def get_rank() -> int:
    return int(os.environ.get("RANK", "0")) if get_world_size() > 1 else 0


def is_main_process() -> bool:
    return get_rank() == 0


def enter_on_main_process[Item](context: AbstractContextManager[Item]) -> AbstractContextManager[Item | None]:
    """Return `context` on rank 0, and a context that yields None on the other ranks."""
    return context if is_main_process() else nullcontext()


def shard_items[Item](items: Sequence[Item]) -> list[Item]:
    """Return this rank's shard of `items`, assigned round-robin."""
    return list(items[get_rank() :: get_world_size()])


def gather_shards[Item](results: Sequence[Item]) -> list[Item]:
    """Return all ranks' `results`, one for each item of `shard_items`, in the items' original order."""
    padding: Any = object()
    interleaved = chain.from_iterable(zip_longest(*all_gather(list(results)), fillvalue=padding))
    return [result for result in interleaved if result is not padding]


def all_gather[Item](value: Item) -> list[Item]:
    """Return every rank's `value`, ordered by rank."""
    if get_world_size() == 1:
        return [value]
    import torch.distributed as distributed

    if not distributed.is_initialized():
        # Only small CPU arrays are sent, so gloo suffices for GPU runs too. One rank may lag by hours.
        distributed.init_process_group("gloo", timeout=timedelta(days=1))
        atexit.register(distributed.destroy_process_group)
    values: list[Any] = [None] * get_world_size()
    distributed.all_gather_object(values, value)
    return values
