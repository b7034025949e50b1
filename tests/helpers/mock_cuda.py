"""Start ONNX Runtime's CUDA provider without a GPU, on the libraries of mock_cuda.c.

Run as a module, this opens the graphs in its arguments on CUDA and prints their node assignments.
"""

import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import onnxruntime as ort

from cast_export.onnx.sessions import choose_provider

PROVIDER_LIBRARY = Path(ort.__file__).parent / "capi/libonnxruntime_providers_cuda.so"
_SOURCE = Path(__file__).with_suffix(".c")


def build_mock_libraries(directory):
    """Compile the mock into `directory`, and return the environment variables that load it."""
    symbols = subprocess.check_output(
        ["nm", "-Duj", "--without-symbol-versions", PROVIDER_LIBRARY], text=True
    )
    # cuDNN's functions are resolved by dlsym, so only the binary's strings name them.
    cudnn_names = re.findall(rb"\0(cudnn[A-Z]\w+)(?=\0)", PROVIDER_LIBRARY.read_bytes())
    names = {*re.findall(r"^(?:__)?cu\w+", symbols, re.MULTILINE), *map(bytes.decode, cudnn_names)}
    names -= set(re.findall(r"^int (\w+)", _SOURCE.read_text(), re.MULTILINE))
    (directory / "no_op_functions.h").write_text("".join(f"RETURN_SUCCESS({name})\n" for name in names))
    libraries = [directory / name for name in ("libcuda.so.1", "libcudnn.so.9")]
    for library in libraries:
        options = ["-shared", "-fPIC", f"-I{directory}", f"-Wl,-soname,{library.name}"]
        subprocess.run(["gcc", *options, "-o", library, _SOURCE], check=True)
    (directory / "libcuda.so").symlink_to(libraries[0])
    return {"LD_PRELOAD": " ".join(map(str, libraries)), "LD_LIBRARY_PATH": str(directory)}


def run_python(environment, *arguments):
    """Run Python with the variables of `build_mock_libraries`, and return the completed process."""
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process


def list_assigned_nodes(graph_path):
    """Return the operator type and name of each node of `graph_path`, by the provider that would run it."""
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    provider = choose_provider("cuda")
    if os.environ.get("SKIP_ATTENTION_CONVERSION"):
        session = ort.InferenceSession(graph_path, options, [provider.name])
    else:
        session = provider.create_session(graph_path, options)
    nodes = defaultdict(list)
    for subgraph in session.get_provider_graph_assignment_info():
        nodes[subgraph.ep_name] += [(node.op_type, node.name) for node in subgraph.get_nodes()]
    return nodes


if __name__ == "__main__":
    print(json.dumps([list_assigned_nodes(path) for path in sys.argv[1:]]))
