"""Save a plan when a later step fails, so that its calibration is not lost."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cast_export.errors import CastError
from cast_export.plan import Plan
from cast_export.utils import distributed
from cast_export.utils.cache import get_cache_directory

logger = logging.getLogger(__name__)


def save_plan_beside(plan: Plan, output_path: str | Path | None) -> Path:
    """Save `plan` beside `output_path` or, if that is None or not writable, in the cache directory.

    The name holds `plan.key`, so no other plan is replaced.
    """
    if output_path is not None:
        path = Path(f"{output_path}-plan-{plan.key[:8]}.safetensors")
        try:
            plan.save(path, overwrite=True)
            return path
        except (OSError, CastError) as error:
            logger.warning(f"Cannot write {path}: {error}")
    path = get_cache_directory("plans") / f"{plan.key[:8]}.safetensors"
    plan.save(path, overwrite=True)
    return path


@contextmanager
def save_plan_on_failure(plan: Plan, output_path: str | Path | None) -> Iterator[None]:
    """Call `save_plan_beside` if the block raises any exception, an interrupt included."""
    try:
        yield
    except BaseException:
        if distributed.is_main_process():
            logger.warning(f"The plan is kept in {save_plan_beside(plan, output_path)}.")
        raise
