"""Load a checkpoint with stock transformers, and reject one whose tensors do not match its config."""

import os
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForImageTextToText, logging

from cast_export.architectures.layout import build_meta_model
from cast_export.architectures.source import ModelSource
from cast_export.checkpoints.fingerprint import register_checkpoint
from cast_export.checkpoints.mtp import is_mtp_key
from cast_export.checkpoints.shards import EXPORT_REMEDY, read_shards
from cast_export.checkpoints.validation import IncompleteLoadError, validate_tensors
from cast_export.errors import InputError
from cast_export.utils import distributed


def choose_device(device: str) -> str:
    """Resolve `device`. The result is `auto` only if one process should use several GPUs."""
    if device in ("auto", "cuda") and torch.cuda.is_available():
        if distributed.get_world_size() > 1:
            return f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}"
        return "auto" if device == "auto" and torch.cuda.device_count() > 1 else "cuda"
    if device == "auto":
        return "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"Cannot use device={device}: {cause}. Try device=cpu.") from error
    return device


def read_stored_dtype(source: ModelSource) -> torch.dtype | None:
    """Return the dtype in the config of `source`, if it has one."""
    config = AutoConfig.from_pretrained(source.directory, trust_remote_code=source.trust_remote_code)
    return config.dtype or config.get_text_config().dtype


def choose_dtype(dtype: str, device: str, stored_dtype: torch.dtype | None) -> torch.dtype:
    """Resolve `dtype`. `auto` is a 16-bit type if `stored_dtype` is one and `device` is fast at it.

    Otherwise `auto` is float32.
    """
    if dtype in ("float32", "bfloat16", "float16"):
        return getattr(torch, dtype)
    if dtype != "auto":
        raise InputError(f"dtype={dtype} is unknown. Use auto, float32, bfloat16 or float16.")
    if stored_dtype not in (torch.bfloat16, torch.float16):
        return torch.float32
    if device == "cpu":
        capabilities = torch.cpu.get_capabilities()
        has_bfloat16 = capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
        return torch.bfloat16 if has_bfloat16 else torch.float32
    return torch.bfloat16 if device == "mps" or torch.cuda.is_bf16_supported(False) else torch.float16


def _warm_up_kernels() -> None:
    """Call each function once on one element, which uses a single thread.

    MKL selects a kernel at a function's first call, and threads that race there can get a low-precision one.
    A low-precision cosine in the rotary embedding is enough to fail verification.
    """
    for function in (torch.cos, torch.sin, torch.exp, torch.log, torch.sqrt, torch.tanh, torch.erf):
        function(torch.ones(1))


def load_network(
    source: ModelSource, device: str, dtype: torch.dtype | str, *, exact_keys: bool = False
) -> Any:
    """Load the transformers model in eval mode, with frozen weights.

    Args:
        source: The checkpoint. Its weights are downloaded if necessary.
        device: A result of `choose_device`.
        dtype: The dtype to load the weights in.
        exact_keys: Reject unexpected tensors too, except those of multi-token prediction layers.
    """
    logging.disable_progress_bar()
    _warm_up_kernels()
    shards = read_shards(source.download_weights().directory)
    config = AutoConfig.from_pretrained(source.directory, trust_remote_code=source.trust_remote_code)
    validate_tensors(source.name, build_meta_model(config, source.trust_remote_code), shards)
    try:
        network, loading_info = AutoModelForImageTextToText.from_pretrained(
            source.directory,
            dtype=dtype,
            device_map=None if device == "cpu" else device,
            trust_remote_code=source.trust_remote_code,
            output_loading_info=True,
        )
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"Cannot read the weights of {source.name}: {error}. Download or copy the model again."
        ) from error
    unexpected_keys = [key for key in loading_info["unexpected_keys"] if not is_mtp_key(key, config)]
    rejected_keys = {
        "missing": loading_info["missing_keys"],
        "unexpected": unexpected_keys if exact_keys else [],
    }
    for category, keys in rejected_keys.items():
        if keys:
            raise IncompleteLoadError(
                f"{source.name} loads with {len(keys)} {category} tensors, such as {min(keys)}: "
                f"its config.json and its weights do not match. {EXPORT_REMEDY}"
            )
    register_checkpoint(network, source.directory)
    return network.eval().requires_grad_(False)
