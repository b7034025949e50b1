"""For `python -m cast_export`, `torchrun -m cast_export` and `accelerate launch -m cast_export`."""

from cast_export.cli import main

main()
