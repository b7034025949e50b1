"""Reload an output directory with its runtime, and compare it with the base model under hooks."""
