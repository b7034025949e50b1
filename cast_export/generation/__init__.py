"""Prompt encoding and the decoding loop, shared by both back ends. Nothing here imports torch."""
