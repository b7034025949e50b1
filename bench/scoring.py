"""Time `score` from the command line on published answers, beside a Python that only imports NumPy."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

SCORER_DATA_DIRECTORY = Path(__file__).parents[2] / "shared" / "data" / "scorers"
SCORE_COMMAND = [Path(sys.executable).with_name("cast-export"), "score"]
COMMANDS = {
    "import numpy": [sys.executable, "-c", "import numpy"],
    "score pope, 3,000 answers": [
        *SCORE_COMMAND,
        "pope",
        "pope/answers.jsonl",
        "--data",
        "pope/questions.json",
    ],
    "score chair, 500 captions": [
        *SCORE_COMMAND,
        "chair",
        "chair/captions.jsonl",
        "--data",
        "chair/truth.jsonl",
    ],
    "score mme, 2,374 answers": [*SCORE_COMMAND, "mme", "mme"],
}


def measure_command(command):
    """Return the wall time in seconds and the peak memory in MB."""
    start_time = time.perf_counter()
    process = subprocess.Popen(command, cwd=SCORER_DATA_DIRECTORY, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed.")
    return time.perf_counter() - start_time, usage.ru_maxrss / 1024


def main():
    if not SCORER_DATA_DIRECTORY.is_dir():
        print(f"Skipped: {SCORER_DATA_DIRECTORY} is absent.")
        return
    print("| Command | Seconds, median of 7 | Ratio | Peak MB |\n|---|---:|---:|---:|")
    baseline_seconds = None
    for name, command in COMMANDS.items():
        seconds, megabytes = map(
            statistics.median, zip(*(measure_command(command) for _ in range(7)), strict=True)
        )
        baseline_seconds = baseline_seconds or seconds
        print(f"| {name} | {seconds:.3f} | {seconds / baseline_seconds:.1f}× | {megabytes:.0f} |")


if __name__ == "__main__":
    main()
