"""Read a checkpoint's shards as transformers would, and write new ones as a stream."""

import json
import pickle
import threading
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from cast_export.architectures.config import read_json, write_json
from cast_export.checkpoints.tensors import LazyTensor, Shape, compute_block_row_count
from cast_export.errors import InputError
from cast_export.utils.progress import track_progress

type Shard = dict[str, LazyTensor]
EXPORT_REMEDY = "Download the model again, or export it again from the tool that trained it."
_ENTRY_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_UNLOADABLE_FILES = {
    "model-*-of-*.safetensors": "Restore model.safetensors.index.json, which lists the shards.",
    "pytorch_model-*-of-*.bin": "Restore pytorch_model.bin.index.json, which lists the shards.",
    "global_step*": "Gather the DeepSpeed checkpoint with its zero_to_fp32.py.",
    "pytorch_model_fsdp*": "Gather the FSDP checkpoint with `accelerate merge-weights`.",
    "model_world_size_*": "Gather the FSDP checkpoint with verl's model merger.",
    "adapter_model.*": "Restore the adapter's adapter_config.json.",
}
_DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "BOOL": torch.bool, "U8": torch.uint8,
    "I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64,
    "U16": torch.uint16, "U32": torch.uint32, "U64": torch.uint64,
}  # fmt: skip
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_WRITER_COUNT = 4


def read_shards(directory: Path) -> list[Shard]:
    """Return the lazy tensors of each weights file in `directory`. Only headers are read."""
    shards: list[Shard] = []
    for path in list_shard_files(directory):
        shard = read_shard(path)
        # transformers takes a repeated key from the last shard, whatever the index says.
        shards = [{key: weight for key, weight in old.items() if key not in shard} for old in shards]
        shards.append(shard)
    return shards


def read_shard(path: Path) -> Shard:
    """Return the lazy tensors of the safetensors or PyTorch file `path`."""
    try:
        return _read_safetensors(path) if path.suffix == ".safetensors" else _read_pickle(path)
    except (OSError, SafetensorError, RuntimeError, EOFError, KeyError, pickle.UnpicklingError) as error:
        raise InputError(
            f"{path} is missing, truncated or not a plain weights file "
            f"({str(error).partition(chr(10))[0][:120]}). {EXPORT_REMEDY}"
        ) from error


def merge_shards(shards: list[Shard]) -> Shard:
    """Return the tensors of all `shards`, by on-disk key."""
    return {key: tensor for shard in shards for key, tensor in shard.items()}


def list_shard_files(directory: Path) -> list[Path]:
    """Return the weights files that transformers would load from `directory`."""
    configured_name = read_json(directory / "config.json").get("transformers_weights")
    names = (
        [configured_name]
        if configured_name
        else [name for name in _ENTRY_FILES if (directory / name).is_file()][:1]
    )
    if not names:
        raise _make_no_weights_error(directory)
    paths = _resolve_shard_paths(directory, names, "config.json")
    if paths[0].suffix != ".json":
        return paths
    index = read_json(paths[0])
    weight_map = index.get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise InputError(f"{paths[0]} lists no weights. {EXPORT_REMEDY}")
    if not isinstance(index.get("metadata"), dict):
        raise InputError(f'{paths[0]} has no `metadata`, which transformers requires. Add "metadata": {{}}.')
    return _resolve_shard_paths(directory, sorted({str(name) for name in weight_map.values()}), paths[0].name)


def _make_no_weights_error(directory: Path) -> InputError:
    for pattern, remedy in _UNLOADABLE_FILES.items():
        if path := min(directory.glob(pattern), default=None):
            return InputError(
                f"{directory} has no weights that transformers loads, only {path.name}. {remedy}"
            )
    return InputError(
        f"{directory} has no weights. Give a directory with model.safetensors, pytorch_model.bin "
        "or the index of their shards."
    )


def _resolve_shard_paths(directory: Path, names: list[str], listed_in: str) -> list[Path]:
    """Checked by name, since the Hub cache's own files are links that lead out of the directory."""
    for name in names:
        if Path(name).anchor or ".." in Path(name).parts:
            raise InputError(
                f"{directory / listed_in} points outside its directory, to {name}. "
                "Put the shards in the model's directory and list them by file name."
            )
    return [directory / name for name in names]


def _read_safetensors(path: Path) -> Shard:
    with safe_open(path, framework="pt"), path.open("rb") as file:  # safe_open checks sizes and offsets
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
    header.pop("__metadata__", None)
    shard = {}
    for key, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        dtype, shape = _DTYPES[entry["dtype"]], tuple(entry["shape"])
        start = data_start + entry["data_offsets"][0]
        shard[key] = LazyTensor(dtype, shape, partial(_read_blocks, path, start, dtype, shape or (1,)))
    return shard


def _read_blocks(path: Path, start: int, dtype: torch.dtype, shape: Shape) -> Iterator[torch.Tensor]:
    block_row_count = compute_block_row_count(shape, dtype)
    with path.open("rb") as file:
        file.seek(start)
        for row in range(0, shape[0], block_row_count):
            block = torch.empty((min(block_row_count, shape[0] - row), *shape[1:]), dtype=dtype)
            if file.readinto(view_bytes(block)) != block.nbytes:
                raise InputError(f"{path} changed while it was being read. Run again.")
            yield block


def _read_pickle(path: Path) -> Shard:
    tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    if not isinstance(tensors, dict) or not all(map(torch.is_tensor, tensors.values())):
        raise pickle.UnpicklingError("it is not a flat dictionary of tensors")
    return {key: LazyTensor.from_tensor(tensor.detach()) for key, tensor in tensors.items()}


def view_bytes(block: torch.Tensor) -> memoryview:
    """Return the bytes of `block`, a CPU tensor of any shape and dtype."""
    return block.contiguous().view(-1).view(torch.uint8).numpy().data


def write_shards(shards: list[Shard], directory: Path) -> None:
    """Stream the non-empty `shards` into `directory` as safetensors, with an index if there are several."""
    shards = [shard for shard in shards if shard]
    count = len(shards)
    names = [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]
    files = dict(zip(names if count > 1 else ["model.safetensors"], shards, strict=True))
    stop = threading.Event()
    with ThreadPoolExecutor(_WRITER_COUNT) as pool:
        jobs = [pool.submit(_write_shard, shard, directory / name, stop) for name, shard in files.items()]
        try:
            for job in track_progress(as_completed(jobs), "Writing weights", count, "shard"):
                job.result()
        finally:
            stop.set()  # after Ctrl-C or a full disk, do not wait for the other shards
    if count > 1:
        size = sum(weight.nbytes for shard in shards for weight in shard.values())
        weight_map = dict(sorted((key, name) for name, shard in files.items() for key in shard))
        write_json(directory / _ENTRY_FILES[1], {"metadata": {"total_size": size}, "weight_map": weight_map})


def _write_shard(shard: Shard, path: Path, stop: threading.Event) -> None:
    weights = dict(sorted(shard.items(), key=lambda item: -item[1].dtype.itemsize))  # keeps each aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key, weight in weights.items():
        offsets = [end, end := end + weight.nbytes]
        header[key] = {"dtype": _DTYPE_NAMES[weight.dtype], "shape": weight.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for key, weight in weights.items():
            written = 0
            for block in weight.iter_blocks():
                if stop.is_set():
                    return
                written += file.write(view_bytes(block))
            assert written == weight.nbytes, f"{key} does not have the size that its header gives"
