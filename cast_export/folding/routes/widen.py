"""Zero-pad every head and the residual stream. The first head's new values carry the steering."""

import math
from functools import partial

import torch
from torch.nn.functional import pad

from cast_export.architectures.config import REMOVE, Config
from cast_export.checkpoints.tensors import LazyTensor, Shape
from cast_export.folding.checkpoint import Checkpoint
from cast_export.folding.edits import compute_output_biases, pad_tensor, write_bias_columns
from cast_export.folding.routes.base import (
    OtherFamilyError,
    Route,
    RuntimeSupport,
    UnsupportedRouteError,
    format_rope_fields,
)
from cast_export.plan import Plan

ADDED_DIMS = 8  # attention kernels need a head size that is a multiple of 8


class WidenRoute(Route):
    name = "widen"
    method = f"widens each head by {ADDED_DIMS} dimensions, which hold a constant"
    caveat = (
        "Group quantization and existing LoRAs may not fit the new hidden size; "
        "the replicate route keeps it, and has a larger cache."
    )
    enlarges_model = True
    converts_mtp_layers = False

    def get_runtime_support(self) -> RuntimeSupport:
        head_size = f"a head size of {self.baked.head_dim}"
        return (
            (
                "limited",
                f"FlashAttention and Triton take {head_size}; FlashInfer and the CPU back end do not",
            ),
            (
                "limited",
                f"select another back end than FlashInfer, which is reported to be wrong at {head_size}",
            ),
            ("limited", f"no CUDA flash attention at {head_size}, and K-quants may not fit the new width"),
        )

    def compute_config_changes(self) -> Config:
        base, config = self.base, self.base.config
        if config.model_type not in ("qwen2_vl_text", "qwen2_5_vl_text"):
            raise OtherFamilyError("widen is for Qwen2-VL and Qwen2.5-VL")
        rope = dict(config.rope_parameters)
        if rope["rope_type"] not in ("default", "linear", "yarn"):
            raise UnsupportedRouteError(f"{rope['rope_type']} rope scaling depends on the head size")
        head_dim = base.head_dim + ADDED_DIMS
        *sections, last_section = rope.get("mrope_section", (16, 24, 24))  # the class's default
        rope["mrope_section"] = [*sections, last_section + ADDED_DIMS // 2]
        rope["rope_theta"] **= head_dim / base.head_dim  # the old dimensions keep their frequencies
        return format_rope_fields(rope) | {
            "hidden_size": base.head_count * head_dim,
            "rms_norm_eps": config.rms_norm_eps * base.head_dim / head_dim,
            "head_dim": REMOVE,
        }

    def edit_tensors(self, checkpoint: Checkpoint, plan: Plan) -> None:
        old_dim, new_dim = self.base.head_dim, self.baked.head_dim
        # Zeros lower each norm's mean square, and a larger head_dim lowers the attention scores.
        scale = math.sqrt(new_dim / old_dim)
        biases = compute_output_biases(checkpoint, plan)

        def pad_head_columns(tensor: torch.Tensor) -> torch.Tensor:
            return pad(tensor.unflatten(-1, (-1, old_dim)), (0, new_dim - old_dim)).flatten(-2)

        def pad_row_groups(tensor: torch.Tensor, group_size: int, shape: Shape) -> torch.Tensor:
            groups = tensor.unflatten(0, (-1, group_size))
            padded = tensor.new_zeros((len(groups), group_size * new_dim // old_dim, *shape[1:]))
            padded[tuple(map(slice, groups.shape))] = groups
            return padded.flatten(0, 1)

        ties = self.base.model.all_tied_weights_keys
        for name, shape in self.list_resized_parameters().items():
            if name not in checkpoint and name in {*ties, *ties.values()}:
                continue  # only its tied counterpart is stored
            tensor, module = checkpoint[name], name.split(".")[-2]
            if module in ("q_proj", "k_proj", "v_proj"):
                # RoPE pairs each dimension with the one half a head away, so each half is padded separately.
                group_size = old_dim if module == "v_proj" else old_dim // 2
                tensor = tensor.map_tensor(partial(pad_row_groups, group_size=group_size, shape=shape), shape)
            elif module == "o_proj":
                tensor = pad_tensor(tensor.map_blocks(pad_head_columns, (tensor.shape[0], shape[1])), shape)
            else:
                tensor = pad_tensor(tensor, shape)
            if module == "q_proj" or module.endswith("norm"):
                tensor = _scale_tensor(tensor, scale if module == "q_proj" else 1 / scale)
            checkpoint[name] = tensor
        write_bias_columns(checkpoint, biases, old_dim, old_dim)


def _scale_tensor(tensor: LazyTensor, factor: float) -> LazyTensor:
    """The result is float32, because rounding the product to 16 bits would change the model."""
    return LazyTensor(
        torch.float32, tensor.shape, lambda: (block.float() * factor for block in tensor.iter_blocks())
    )
