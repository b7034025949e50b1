"""Run every benchmark in turn. Each prints Markdown tables, and can be run alone with `python -m`."""

import subprocess
import sys

BENCHMARKS = (
    "speed",
    "speed recording pope chair --model 500M --scale 0.5 --baseline-units 8",
    "speed recording pope --splitting --scale 0.125 --baseline-units 2",
    "commands",
    "paper_size",
    "scoring",
    "coco_memory",
    "onnx_generation",
    "onnx_generation --model 500M",
    "onnx_generation --splitting --rounds 1 --runtimes onnx:int8 exporters:int8",
    "onnx_profile",
    "onnx_accuracy",
    "onnx_export",
    "fold",
)


def main():
    for arguments in BENCHMARKS:
        print(f"\n## python -m bench.{arguments}", flush=True)
        subprocess.run([sys.executable, "-m", *f"bench.{arguments}".split()], check=True)


if __name__ == "__main__":
    main()
