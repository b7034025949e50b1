"""Reload a checkpoint or an ONNX export, and compare it with its base model under hooks."""

import gc
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from cast_export.architectures import Family
from cast_export.architectures.config import MARKER, read_config
from cast_export.architectures.source import ModelSource
from cast_export.errors import CheckFailed, InputError
from cast_export.folding.routes.weight import WeightRoute
from cast_export.folding.writer import open_checkpoint
from cast_export.generation.processors import load_processor
from cast_export.hooks import steer
from cast_export.inference.batching import get_device_memory
from cast_export.inference.loading import (
    IncompleteLoadError,
    choose_device,
    choose_dtype,
    load_network,
    read_stored_dtype,
)
from cast_export.onnx.layout import FLOAT16_PRECISIONS
from cast_export.plan import Plan
from cast_export.verification.gated import GatedReference, compute_gated_reference, measure_approximation
from cast_export.verification.reference import Reference, compute_reference, generate_logits, make_inputs
from cast_export.verification.result import (
    BoundCheck,
    Verification,
    compare_logits,
    compute_logit_errors,
    require_finite_output,
)

logger = logging.getLogger(__name__)

MAX_DEFAULT_DTYPE_ERROR_RATIO = 2.0


class Verifier:
    """Verifies any number of directories against one base model and plan. The reference is computed once.

    Args:
        base: The base model, in its native layout.
        family: The base model's family.
        plan: The steering that the directories must hold.
        device: A torch device, or `auto`.
        dtype: The torch dtype of the comparison, or `auto` for float32 wherever the model fits in it.
        for_onnx: Whether `verify_onnx` will be called, which needs a reference for each graph.
    """

    def __init__(
        self,
        base: ModelSource,
        family: Family,
        plan: Plan,
        device: str = "auto",
        dtype: str = "auto",
        *,
        for_onnx: bool = False,
    ) -> None:
        self.base, self.family, self._plan, self._for_onnx = base, family, plan, for_onnx
        self._device, self._dtype = _choose_device_and_dtype(base, family, device, dtype)

    def verify_checkpoint(self, source: ModelSource) -> Verification:
        """Reload the checkpoint `source` with transformers, and compare it with hook steering.

        The hooks are gated if the checkpoint was written by the weight route.
        """
        is_gated = read_config(source).get(MARKER, {}).get("route") == WeightRoute.name
        reference = self._reference
        gated_reference = self._compute_gated_reference(self._read_stored_dtypes()) if is_gated else None
        logger.info("Verifying: reloading the checkpoint with transformers.")
        inputs = make_inputs(load_processor(source, {}), self.family)
        network = self._load_checkpoint(source, self._dtype)
        verification = self._compare_network(network, inputs, "transformers", gated_reference)
        del network
        hooked_logits = (gated_reference or reference).hooked_logits
        bounds = self._check_default_dtype(source, inputs, hooked_logits, is_gated=is_gated)
        return replace(verification, bounds=bounds)

    def verify_lora(self, directory: Path) -> Verification:
        """Load the adapter in `directory` on the base model with peft, and compare it with gated hooks."""
        from cast_export.checkpoints.peft_merge import attach_peft_adapter

        gated_reference = self._compute_gated_reference(None)
        logger.info("Verifying: loading the adapter with peft.")
        network = self._load_base()
        try:
            attach_peft_adapter(network, directory).eval()  # changes `network` in place
        except InputError as error:
            raise CheckFailed(f"Verification failed: {error}") from error
        return self._compare_network(network, self._base_inputs, "peft", gated_reference)

    def verify_onnx(
        self, directory: Path, precisions: Sequence[str], *, is_steered: bool = True
    ) -> Verification:
        """Compare each of `precisions` of the export in `directory` with hook steering.

        With `is_steered=False` the plan is zero, so the reference is the base model.
        """
        first, *others = (self._verify_precision(directory, name, is_steered) for name in precisions)
        return replace(first, other_precisions=tuple(others))

    def _verify_precision(self, directory: Path, precision: str, is_steered: bool) -> Verification:
        from cast_export.onnx.runtime import OnnxModel
        from cast_export.verification.graphs import verify_graphs

        reference = self._reference
        _release_memory()
        logger.info(f"Verifying: running the {precision} graphs with ONNX Runtime.")
        # On a GPU, float32 is multiplied in TF32, which is coarser than the tolerance.
        provider = None if precision in FLOAT16_PRECISIONS and self._device != "cpu" else "cpu"
        model = OnnxModel(directory, precision=precision, provider=provider, adapter=self.base.adapter)
        inputs = make_inputs(model.prompt_encoder.processor, self.family)
        logits, bounds = verify_graphs(
            model, directory, inputs, reference, precision, self._dtype, is_steered=is_steered
        )
        runtime = f"ONNX Runtime ({model.provider})"
        verification = self._compare_logits(logits, reference.hooked_logits, runtime, precision)
        return replace(verification, bounds=bounds, is_steered=is_steered)

    def _compare_network(
        self,
        network: Any,
        inputs: dict[str, np.ndarray],
        runtime: str,
        gated_reference: GatedReference | None,
    ) -> Verification:
        reference = self._reference
        logits = generate_logits(network, inputs, reference.token_ids)[1]
        verification = self._compare_logits(logits, (gated_reference or reference).hooked_logits, runtime)
        if gated_reference is None:
            return verification
        approximation = measure_approximation(network, logits, reference, gated_reference)
        return replace(verification, approximation=approximation)

    def _check_default_dtype(
        self, source: ModelSource, inputs: dict[str, np.ndarray], expected_logits: Tensor, *, is_gated: bool
    ) -> dict[str, BoundCheck]:
        """Compare the checkpoint's rounding error under `dtype="auto"` with that of hooks in that dtype."""
        if read_stored_dtype(source) == self._dtype:
            return {}
        network = self._load_checkpoint(source, "auto")
        if (dtype := network.dtype) == self._dtype:
            return {}
        reference, dtype_name = self._reference, str(dtype).removeprefix("torch.")
        logger.info(f"Verifying: running in {dtype_name}, which from_pretrained selects by default.")
        logits = generate_logits(network, inputs, reference.token_ids)[1]
        require_finite_output(
            logits, f"In {dtype_name}, which from_pretrained selects by default, the logits"
        )
        if self._dtype != torch.float32:  # the reference is too coarse to measure a rounding error against
            return {}
        del network
        _release_memory()
        network = load_network(self.base, self._device, dtype)
        with steer(network, self._plan, family=self.family, gated=is_gated):
            hooked_logits = generate_logits(network, self._base_inputs, reference.token_ids)[1]
        # The median ignores the few steps at which rounding changes a mixture-of-experts routing.
        error, hook_error = (
            compute_logit_errors(values, expected_logits).median() for values in (logits, hooked_logits)
        )
        check = BoundCheck(
            f"ratio of its error in {dtype_name} to that of hooks",
            float((error / hook_error).nan_to_num(0)),
            MAX_DEFAULT_DTYPE_ERROR_RATIO,
            "Fold it by another route, or bake a float32 copy of the model.",
        )
        return {"default_dtype": check}

    def _load_checkpoint(self, source: ModelSource, dtype: torch.dtype | str) -> Any:
        _release_memory()
        try:
            return load_network(source, self._device, dtype, exact_keys=True)
        except IncompleteLoadError as error:
            raise CheckFailed(f"Verification failed: {error}") from error

    def _compare_logits(
        self, logits: Tensor, hooked_logits: Tensor, runtime: str, onnx_precision: str | None = None
    ) -> Verification:
        return compare_logits(
            logits,
            hooked_logits,
            self._reference.unsteered_logits,
            runtime=runtime,
            torch_dtype=str(self._dtype).removeprefix("torch."),
            onnx_precision=onnx_precision,
        )

    def _load_base(self) -> Any:
        _release_memory()
        return load_network(self.base, self._device, self._dtype)

    def _read_stored_dtypes(self) -> list[torch.dtype]:
        checkpoint = open_checkpoint(self.base, WeightRoute(self.family), self._plan)
        return [checkpoint[f"{projection}.weight"].dtype for projection in self.family.projections]

    def _compute_gated_reference(self, stored_dtypes: list[torch.dtype] | None) -> GatedReference:
        token_ids, processor = self._reference.token_ids, self._base_processor
        logger.info("Verifying: running the base model with gated hooks, and on long text.")
        return compute_gated_reference(
            self._load_base(), self.family, self._plan, self._base_inputs, token_ids, processor, stored_dtypes
        )

    @cached_property
    def _base_processor(self) -> Any:
        return load_processor(self.base, self._plan.processor_args)

    @cached_property
    def _base_inputs(self) -> dict[str, np.ndarray]:
        return make_inputs(self._base_processor, self.family)

    @cached_property
    def _reference(self) -> Reference:
        logger.info("Verifying: running the base model with and without hooks.")
        network = self._load_base()
        return compute_reference(network, self.family, self._plan, self._base_inputs, for_onnx=self._for_onnx)


def _release_memory() -> None:
    """Free unreferenced models, and return torch's cached GPU memory to the driver."""
    gc.collect()
    torch.cuda.empty_cache()


def _choose_device_and_dtype(
    base: ModelSource, family: Family, device: str, dtype: str
) -> tuple[str, torch.dtype]:
    """`auto` is float32 wherever the model fits in it, since only float32 meets a fixed tolerance."""
    device = choose_device(device)
    if dtype == "auto":
        required_bytes = 1.25 * 4 * family.layout.model.num_parameters()
        if device != "cpu" and required_bytes < get_device_memory(
            torch.device("cuda" if device == "auto" else device)
        ):
            return device, torch.float32
        if required_bytes < psutil.virtual_memory().total:
            return "cpu", torch.float32
        if device == "cpu":
            return device, torch.bfloat16
    return device, choose_dtype(dtype, device, read_stored_dtype(base))
