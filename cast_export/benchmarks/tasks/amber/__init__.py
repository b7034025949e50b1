"""AMBER: captions, and yes/no questions on existence, attributes and relations."""

from cast_export.benchmarks.tasks.amber.benchmark import Amber

__all__ = ["Amber"]
