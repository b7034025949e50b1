"""The reference for the weight route and the LoRA, and their distance from constant hooks."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cast_export.architectures import Family
from cast_export.datasets.long_text import read_validation_text
from cast_export.generation.prompts import PromptEncoder
from cast_export.hooks import steer
from cast_export.plan import Plan
from cast_export.schemas import Approximation
from cast_export.verification.reference import Reference, accumulate_in_float32, generate_logits
from cast_export.verification.result import compute_kl_divergence, require_finite_output

MAX_RELATIVE_DIVERGENCE = 0.05
_TEXT_TOKEN_COUNT = 1500
_POSITION_STRIDE = 4  # bounds the size of the logits


@dataclass(frozen=True)
class GatedReference:
    hooked_logits: Tensor  # under gated hooks, teacher-forced as in `Reference`
    text_ids: Tensor  # a long prompt that no gate was fitted on, [1, token_count]
    hooked_text_logits: Tensor  # under constant hooks, [position_count, vocab_size]
    unsteered_text_logits: Tensor


def compute_gated_reference(
    network: Any,
    family: Family,
    plan: Plan,
    inputs: dict[str, np.ndarray],
    token_ids: Tensor,
    processor: Any,
    stored_dtypes: Sequence[torch.dtype] | None,
) -> GatedReference:
    """Run the base model with gated hooks on `inputs`, and with and without constant hooks on long text.

    Args:
        network: The base model.
        family: The base model's family.
        plan: A plan with gates.
        inputs: The result of `make_inputs`.
        token_ids: The tokens to force, shape [prompt_count, step_count].
        processor: The base model's processor.
        stored_dtypes: The dtype in which each edited weight is stored, or None if no weight is edited.
    """
    with _steer_as_stored(network, family, plan, stored_dtypes):
        hooked_logits = generate_logits(network, inputs, token_ids)[1]
    position_count = getattr(network.config.get_text_config(), "max_position_embeddings", None)
    tokenizer = processor.tokenizer
    text_tokens = tokenizer.encode(read_validation_text(), add_special_tokens=False, verbose=False)
    max_length = min(_TEXT_TOKEN_COUNT, position_count // 2 if position_count else _TEXT_TOKEN_COUNT)
    prompt = tokenizer.decode(text_tokens[:max_length], skip_special_tokens=True)
    text_inputs = PromptEncoder(processor, family.prompt_template).process_prompt(None, prompt)
    text_ids = torch.from_numpy(text_inputs["input_ids"])
    with steer(network, plan, family=family):
        hooked_text_logits = _compute_text_logits(network, text_ids)
    return GatedReference(
        hooked_logits, text_ids, hooked_text_logits, _compute_text_logits(network, text_ids)
    )


def measure_approximation(
    network: Any, logits: Tensor, reference: Reference, gated_reference: GatedReference
) -> Approximation:
    """Return the distance from constant hooks of `network`, whose `logits` correspond to `reference`'s."""
    text_logits = _compute_text_logits(network, gated_reference.text_ids)
    require_finite_output(text_logits, "The model's logits on long text")
    return Approximation(
        images=_compute_relative_divergence(logits, reference.hooked_logits, reference.unsteered_logits),
        long_text=_compute_relative_divergence(
            text_logits, gated_reference.hooked_text_logits, gated_reference.unsteered_text_logits
        ),
        limit=MAX_RELATIVE_DIVERGENCE,
    )


@contextmanager
def _steer_as_stored(
    network: Any, family: Family, plan: Plan, stored_dtypes: Sequence[torch.dtype] | None
) -> Iterator[None]:
    """Within the block, apply gated hooks and the error of rounding the edited weights for storage.

    That error would exceed the float32 tolerance, so the reference includes it. The distance from constant
    hooks measures it instead.
    """
    gates = plan.require_gates()
    with ExitStack() as hooks:
        hooks.enter_context(steer(network, plan, family=family, gated=True))
        for index, dtype in enumerate(stored_dtypes or ()):
            projection = network.get_submodule(family.projections[index])
            if dtype.itemsize < projection.weight.dtype.itemsize:
                weight = projection.weight.cpu().double()
                offset, gate = (torch.from_numpy(array[index]).double() for array in (plan.offsets, gates))
                edited_weight = weight.addr(weight @ offset, gate)
                rounding_error = (edited_weight.to(dtype) - edited_weight).to(projection.weight)
                hooks.enter_context(_add_linear_term(projection, rounding_error))
        yield


@contextmanager
def _add_linear_term(projection: nn.Module, weight: Tensor) -> Iterator[None]:
    """Add `weight`, [hidden_size, width], times the unsteered input to the output of `projection`."""
    terms: list[Tensor] = []
    with (
        projection.register_forward_pre_hook(
            lambda _module, inputs: terms.append(inputs[0] @ weight.T), prepend=True
        ),
        projection.register_forward_hook(lambda _module, _inputs, output: output + terms.pop()),
    ):
        yield


@torch.no_grad()
def _compute_text_logits(network: Any, input_ids: Tensor) -> Tensor:
    """Return float32 logits of `input_ids`, [1, token_count], at every `_POSITION_STRIDE`th position."""
    with (
        network.get_output_embeddings().register_forward_pre_hook(
            lambda _module, inputs: inputs[0][:, ::_POSITION_STRIDE]
        ),
        accumulate_in_float32(network),
    ):
        return network(input_ids=input_ids.to(network.device), use_cache=False).logits[0].float().cpu()


def _compute_relative_divergence(logits: Tensor, hooked_logits: Tensor, unsteered_logits: Tensor) -> float:
    """Return the KL divergence of `logits` from constant hooks, as a fraction of the base model's.

    All have shape [..., vocab_size]. The result is 0 for constant hooks, and 1 for the base model.
    """
    effect = compute_kl_divergence(unsteered_logits, hooked_logits)
    return compute_kl_divergence(logits, hooked_logits) / max(effect, torch.finfo(torch.float32).eps)
