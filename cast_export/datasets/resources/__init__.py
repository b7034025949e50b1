"""Model-written word lists and object co-occurrence statistics that ship with the package."""

from pathlib import Path

RESOURCE_DIRECTORY = Path(__file__).parent
