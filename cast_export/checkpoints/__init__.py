"""Checkpoint files: lazy tensors, shard I/O, on-disk keys and weight fingerprints."""
