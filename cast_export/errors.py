"""The package's exceptions, with their exit codes."""

import errno
import re
from collections.abc import Mapping
from typing import Any

# torch's CPU and GPU allocators, cuBLAS, cuDNN, ONNX Runtime, C++, Rust and the dynamic loader.
_ALLOCATION_FAILURE = re.compile(
    "out ?of ?memory|(can't|cannot|failed to|unable to) allocate|not enough memory|_ALLOC(ATION)?_FAILED"
    "|bad[_ ]alloc|failed to map segment",
    re.IGNORECASE,
)


class CastError(Exception):
    """A failure whose message is written for the user: the cause, then the remedy."""

    exit_code = 2


class InputError(CastError):
    """Bad usage or bad input."""


class ResourceError(CastError):
    """The machine ran out of memory or disk space."""


class CheckFailed(CastError):
    """A held-out check or a verification ran and failed.

    Attributes:
        details: The measured values, as JSON.
        report: The same values as text tables.
        plan: The rejected plan, if a plan failed its check.
    """

    exit_code = 1

    def __init__(
        self, message: str, details: Mapping[str, Any] | None = None, report: str = "", plan: Any = None
    ) -> None:
        super().__init__(message)
        self.details, self.report = dict(details or {}), report
        self.plan = plan


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a failed host or GPU allocation. Most libraries have no type for it."""
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return True
    return not isinstance(error, CastError) and bool(
        _ALLOCATION_FAILURE.search(f"{type(error).__name__}: {error}")
    )


def find_resource_error(error: BaseException | None) -> ResourceError | None:
    """Return a `ResourceError` if `error` or one of its causes is exhausted memory or disk space."""
    if error is None:
        return None
    detail = str(error).partition("\n")[0][:200] or type(error).__name__
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left on device" in detail:
        return ResourceError(f"Out of disk space ({detail}). Free some, and run the same command again.")
    if not is_out_of_memory(error):
        return find_resource_error(error.__cause__)
    if re.search(r"CUDA|CUBLAS|CUDNN|\b(GPU|HIP|MPS|XPU)\b", detail):
        return ResourceError(
            f"Out of GPU memory ({detail}). Stop other processes on the GPU, or use a 16-bit dtype, "
            "a lower image resolution, more GPUs or the CPU."
        )
    return ResourceError(
        f"Out of memory ({detail}). Close other programs, or use fewer samples, a smaller data file, "
        "a 16-bit dtype or a machine with more RAM."
    )
