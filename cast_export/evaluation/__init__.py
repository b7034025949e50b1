"""Run benchmarks on model variants, and the baselines that cannot be folded."""
