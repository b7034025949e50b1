"""Download a model's files from the Hub, or find them in its cache."""

from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from tqdm.auto import tqdm

from cast_export.errors import InputError

_UNUSED_PATTERNS = ["onnx/*", "original/*", "consolidated*", "checkpoint-*/*"]
AUXILIARY_PATTERNS = [
    *("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py", "*.md"),
    *("LICEN[SC]E*", "NOTICE*"),
]


class _TransientProgressBar(tqdm):
    """Shown on a terminal only, and cleared when done."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options.update(disable=None, leave=False)
        super().__init__(*args, **options)


def download_snapshot(
    name: str, revision: str | None, patterns: list[str], ignore_patterns: list[str] = _UNUSED_PATTERNS
) -> Path:
    """Return the snapshot directory of the Hub model `name`, with the files that match `patterns`.

    Offline, a cached snapshot is returned as it is: `from_pretrained` caches only the files that it reads,
    and the readers here name any file that they lack.
    """
    try:
        return Path(
            snapshot_download(
                name,
                revision=revision,
                allow_patterns=patterns,
                tqdm_class=_TransientProgressBar,
                ignore_patterns=ignore_patterns,
            )
        )
    except GatedRepoError as error:
        raise InputError(
            f"{name} is gated. Accept its terms on its Hub page, then run `hf auth login`."
        ) from error
    except RevisionNotFoundError as error:
        raise InputError(f"{name} has no such revision. Check revision={revision}.") from error
    except (HFValidationError, RepositoryNotFoundError) as error:
        raise InputError(
            f"{name} is neither a directory nor a model on the Hub. Check the spelling; "
            "for a private model, run `hf auth login`."
        ) from error
    except (LocalEntryNotFoundError, HfHubHTTPError) as error:
        for file_name in ("config.json", "adapter_config.json"):
            if isinstance(path := try_to_load_from_cache(name, file_name, revision=revision), str):
                return Path(path).parent
        raise InputError(
            f"{name} is not a directory, is not in the cache, and could not be fetched from the Hub. "
            "Check the spelling and the network, or give a local directory."
        ) from error
