"""Open a model source in the layout of its native transformers class."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cast_export.architectures.config import read_config
from cast_export.architectures.internvl2 import ORIGINAL_INTERNVL
from cast_export.architectures.source import ModelSource
from cast_export.checkpoints.shards import read_shards
from cast_export.utils.cache import get_cache_directory


@contextmanager
def open_native_source(source: ModelSource) -> Iterator[ModelSource]:
    """Yield `source` or, for a PEFT adapter or InternVL's original layout, a temporary plain checkpoint."""
    if source.peft_directory is not None:
        from cast_export.checkpoints.peft_merge import merge_peft_adapter as convert
    elif read_config(source)["model_type"] == ORIGINAL_INTERNVL:
        from cast_export.checkpoints.internvl2 import convert_checkpoint as convert
    else:
        yield source
        return
    # In the cache, because the system's temporary directory is often held in memory.
    with tempfile.TemporaryDirectory(dir=get_cache_directory("converted")) as directory:
        convert(source.download_weights(), Path(directory))
        yield ModelSource(
            source.name,
            Path(directory),
            adapter=source.adapter,
            trust_remote_code=source.trust_remote_code,
            original=source,
        )


def require_weights(source: ModelSource) -> None:
    """Download the weights, and reject missing, truncated or misplaced shards from their headers alone."""
    read_shards(source.download_weights().directory)
