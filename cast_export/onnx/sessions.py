"""Select an ONNX Runtime execution provider, and open inference sessions on it."""

import logging
import os
import sys
from contextlib import redirect_stdout
from ctypes.util import find_library
from dataclasses import dataclass
from pathlib import Path

import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors
from onnxruntime.datasets import get_example

from cast_export.errors import InputError

logger = logging.getLogger(__name__)

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
type Device = tuple[str, int]  # the device type and index, as `OrtValue` takes them
CPU_DEVICE: Device = ("cpu", 0)
_DEVICE_TYPES = {"Cpu": "cpu", "Cuda": "cuda"}  # by the name of an `OrtMemoryInfo`
_EXTERNAL_DATA_DIRECTORY = "session.model_external_initializers_file_folder_path"
_LOG_LEVEL_ERROR = 3  # suppresses warnings
_LOAD_ERRORS = (
    RuntimeError,
    ort_errors.EPFail,
    ort_errors.Fail,
    ort_errors.InvalidArgument,
    ort_errors.InvalidGraph,
    ort_errors.InvalidProtobuf,
    ort_errors.NoSuchFile,
    ort_errors.RuntimeException,
)


@dataclass(frozen=True)
class Provider:
    name: str
    device_index: int = 0

    def create_session(self, graph_path: str | Path, options: ort.SessionOptions) -> ort.InferenceSession:
        if self.name != CUDA:
            return ort.InferenceSession(graph_path, options, [self.name], enable_fallback=False)
        from cast_export.onnx.cuda_attention import convert_attention_to_float16  # needs onnx_ir

        if converted_graph := convert_attention_to_float16(Path(graph_path)):
            options.add_session_config_entry(_EXTERNAL_DATA_DIRECTORY, str(Path(graph_path).parent))
        providers = [(CUDA, {"device_id": self.device_index})]
        return ort.InferenceSession(converted_graph or graph_path, options, providers, enable_fallback=False)

    def find_failure_reason(self) -> str | None:
        """Return why this provider cannot run, or None.

        It creates a session, because ONNX Runtime lists the providers in its build, not those that work.
        """
        if self.name == CPU:
            return None
        if self.name not in ort.get_available_providers():
            return f"this ONNX Runtime has only {', '.join(ort.get_available_providers())}"
        if self.name == CUDA:
            if not _has_nvidia_driver():
                return "there is no NVIDIA driver"
            with redirect_stdout(sys.stderr):  # it prints the libraries that it cannot load
                ort.preload_dlls()
        try:
            active_providers = self.create_session(
                get_example("mul_1.onnx"), ort.SessionOptions()
            ).get_providers()
        except _LOAD_ERRORS as error:
            return str(error).strip()
        return None if self.name in active_providers else "its libraries did not load"


def choose_provider(requested: str | None) -> Provider:
    """Return the provider for `requested`.

    Args:
        requested: `cpu`, `cuda`, `cuda:N` or a provider's full name. None or `auto` selects CUDA if it
            starts, else the CPU.
    """
    if requested in (None, "auto"):
        failure_reason = Provider(CUDA).find_failure_reason()
        if failure_reason and _has_nvidia_driver():
            logger.warning(f"Running on the CPU, because CUDA does not start: {failure_reason}.")
        return Provider(CPU if failure_reason else CUDA)
    device_type, _, device_index = requested.partition(":")
    if device_index and not (device_type == "cuda" and device_index.isdecimal()):
        raise InputError(f"{requested} is not a device. Give cpu, cuda, cuda:N or an ONNX Runtime provider.")
    provider = Provider({"cpu": CPU, "cuda": CUDA}.get(device_type, device_type), int(device_index or 0))
    if failure_reason := provider.find_failure_reason():
        raise InputError(f"Cannot run on {requested}: {failure_reason}. Use 'cpu' or 'auto'.")
    return provider


def open_session(graph_path: Path, provider: Provider, thread_count: int | None) -> ort.InferenceSession:
    """Load `graph_path` on `provider`. `thread_count=None` uses OMP_NUM_THREADS, else every core."""
    options = ort.SessionOptions()
    options.log_severity_level = _LOG_LEVEL_ERROR
    options.intra_op_num_threads = thread_count or int(os.environ.get("OMP_NUM_THREADS") or 0)
    # Sessions run sequentially, so an idle session's threads must not spin-wait.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        return provider.create_session(graph_path, options)
    except _LOAD_ERRORS as error:
        raise InputError(f"Cannot load {graph_path}: {error}. Export the model again.") from error


def get_tensor_devices(session: ort.InferenceSession) -> dict[str, Device]:
    """Return the device of the node that consumes each input or produces each output, by tensor name.

    This may differ from the provider's device: an operator without a kernel there runs on the CPU. A tensor
    in any memory other than the CPU's or CUDA's is omitted. The result for a tensor that several nodes use
    may be the device of an inserted Memcpy node.
    """
    tensors = (*session.get_inputs(), *session.get_outputs())
    memory_infos = (*session.get_input_memory_infos(), *session.get_output_memory_infos())
    return {
        tensor.name: (_DEVICE_TYPES[memory_info.name], memory_info.device_id)
        for tensor, memory_info in zip(tensors, memory_infos, strict=True)
        if memory_info.name in _DEVICE_TYPES
    }


def _has_nvidia_driver() -> bool:
    return find_library("nvcuda" if os.name == "nt" else "cuda") is not None
