"""The llama.cpp baseline for SmolVLM: GGUF conversion, and a `llama-server` on the loopback interface."""

import base64
import json
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from urllib.error import URLError
from urllib.request import Request, urlopen

import psutil

from bench.measurement import GenerationTiming, make_temp_directory

_MAX_UNSPLIT_PROMPT_LENGTH = 128  # two tiles' tokens


def convert_to_gguf(converter, baked, dtype, splitting, output_directory):
    """Write `model.gguf` and `projector.gguf` in `dtype`, by the script `converter`."""
    output_directory.mkdir()
    with make_temp_directory() as source:
        settings_name = "preprocessor_config.json"
        for path in baked.iterdir():
            if path.name != settings_name:
                (source / path.name).symlink_to(path.resolve())
        settings = json.loads((baked / settings_name).read_bytes())
        if not splitting:
            settings["size"]["longest_edge"] = 0  # llama.cpp ignores `do_image_splitting`
        (source / settings_name).write_text(json.dumps(settings))
        for name, flags in (("model", []), ("projector", ["--mmproj"])):
            output_flags = ["--outtype", dtype, "--outfile", output_directory / f"{name}.gguf"]
            subprocess.run([sys.executable, converter, source, *flags, *output_flags], check=True)


@contextmanager
def start_server(program, directory, workload):
    """Yield a function that times `workload` on the files of `convert_to_gguf` in `directory`.

    The timings are the server's own, which exclude HTTP, the chat template and resizing the image.
    """
    with socket.create_server(("127.0.0.1", 0)) as free_socket:
        port = free_socket.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} -t {workload.thread_count} -c 2048 -np 1"
    command = [program, "-m", directory / "model.gguf", "--mmproj", directory / "projector.gguf"]
    command += [*flags.split(), "--cache-ram", "0", "--no-cache-prompt"]
    image = {"url": f"data:image/png;base64,{base64.b64encode(workload.image_path.read_bytes()).decode()}"}
    content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": workload.prompt}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": workload.token_count}
    request = Request(
        f"http://127.0.0.1:{port}/v1/chat/completions",
        json.dumps(body | {"temperature": 0, "ignore_eos": True}).encode(),
    )

    def measure_completion():
        with urlopen(request) as response:
            result = json.load(response)
        timings = result["timings"]
        assert (timings["prompt_n"] > _MAX_UNSPLIT_PROMPT_LENGTH) == workload.splitting, timings
        return GenerationTiming(
            timings["prompt_ms"] / 1000,
            (timings["prompt_ms"] + timings["predicted_ms"]) / 1000,
            psutil.Process(server.pid).memory_info().rss / 1e9,
            result["choices"][0]["message"]["content"],
        )

    with subprocess.Popen(command, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as server:
        try:
            while not is_ready(port):
                assert server.poll() is None, f"{program} exited with status {server.returncode}"
                time.sleep(0.2)
            yield measure_completion
        finally:
            server.terminate()


def is_ready(port):
    try:
        urlopen(f"http://127.0.0.1:{port}/health").close()
    except URLError:
        return False
    return True
