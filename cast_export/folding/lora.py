"""Write a plan as a rank-one PEFT adapter on the output projections: A = gate, B = W_o · offset."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from cast_export.architectures import Family
from cast_export.architectures.config import write_json
from cast_export.architectures.source import ModelSource
from cast_export.checkpoints.auxiliary_files import LICENSE_PATTERNS, copy_matching_files, read_license
from cast_export.folding.edits import compute_output_biases
from cast_export.folding.routes.weight import WeightRoute
from cast_export.folding.writer import open_checkpoint
from cast_export.plan import Plan
from cast_export.schemas import FoldSummary


def write_lora(native: ModelSource, family: Family, plan: Plan, output_directory: Path) -> dict[str, Any]:
    """Write the adapter, and return its `FoldSummary` as a dictionary.

    Args:
        native: The base model, from `open_native_source`.
        family: The base model's family.
        plan: A plan with gates. It must not be bound to other weights.
        output_directory: An empty directory.
    """
    gates = torch.from_numpy(plan.require_gates())
    biases = compute_output_biases(open_checkpoint(native, WeightRoute(family), plan), plan)
    tensors = {}
    for projection, gate, bias in zip(family.projections, gates, biases, strict=True):
        tensors[f"base_model.model.{projection}.lora_A.weight"] = gate[None].clone()
        tensors[f"base_model.model.{projection}.lora_B.weight"] = bias[:, None].clone()
    (output_directory / "adapter_model.safetensors").write_bytes(save(tensors, {"format": "pt"}))
    # Only long-established fields, since older releases of peft and other servers reject unknown ones.
    config = {
        "peft_type": "LORA",
        "task_type": None,
        "base_model_name_or_path": native.name,
        "revision": native.revision,
        "inference_mode": True,
        "r": 1,
        "lora_alpha": 1,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": list(family.projections),
    }
    write_json(output_directory / "adapter_config.json", config)
    copy_matching_files(native.directory, output_directory, LICENSE_PATTERNS)
    parameter_count = sum(tensor.numel() for tensor in tensors.values())
    return FoldSummary(
        family=family.name,
        route="lora",
        is_exact=False,
        method="is a rank-one LoRA on each output projection",
        cost=f"Adds {parameter_count:,} parameters until it is merged, and no cache.",
        added_parameter_count=parameter_count,
        license=read_license(native),
    ).to_dict()
