"""The multi-step commands. Each module imports torch only after the checks that do not need it."""
