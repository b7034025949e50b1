"""SDPA for packed rows, with a callback that receives each layer's queries, keys and values."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from cast_export.architectures.transformers_compat import sdpa_attention_forward, sdpa_mask
from cast_export.inference.packing import PackedBatch

IMPLEMENTATION = "cast_export"


@dataclass(frozen=True)
class AttentionCall:
    """One layer's attention inputs, after rotary embedding."""

    query: Tensor  # [row_count, head_count, query_count, head_dim]
    key: Tensor  # [row_count, kv_head_count, key_count, head_dim]
    value: Tensor  # same shape as `key`
    mask: Tensor  # additive, [row_count, 1, query_count, key_count]
    scaling: float
    softcap: float | None


type AttentionOverride = Callable[[AttentionCall, Callable[[], Tensor]], Tensor]
"""Returns a layer's attention output, given its inputs and a function that computes the default output."""


def override_attention(decoder: nn.Module, override: AttentionOverride) -> AbstractContextManager[Any]:
    """Return a context manager within which the layers of `decoder` call `override`, in their order.

    A layer with attention sinks or a position bias does not, because `AttentionCall` omits those.
    """

    def inject_override(_decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, kwargs | {"cast_override": override}

    return decoder.register_forward_pre_hook(inject_override, with_kwargs=True)


@dataclass
class ForwardContext:
    """State shared by the layers of one forward pass."""

    packed: PackedBatch | None = None
    attention_callback: Callable[[AttentionCall], None] | None = None
    _masks: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def get_additive_mask(self, boolean_mask: Tensor, dtype: torch.dtype, key_count: int) -> Tensor:
        """Return the additive form of `boolean_mask`, computed once per forward pass.

        Args:
            boolean_mask: True where attention is allowed, shape [row_count, 1, query_count, token_count].
            dtype: The dtype of the result.
            key_count: The result's last dimension, which includes the KV cache's unused capacity.
        """
        if id(boolean_mask) not in self._masks:
            mask = (
                self.packed.make_packed_mask(boolean_mask)
                if self.packed and self.packed.has_shared_prefix
                else boolean_mask
            )
            mask = nn.functional.pad(mask, (0, key_count - mask.shape[-1]))
            additive_mask = torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, torch.finfo(dtype).min)
            # The reference to `boolean_mask` prevents the reuse of its id.
            self._masks[id(boolean_mask)] = (boolean_mask, additive_mask)
        return self._masks[id(boolean_mask)][1]


def _compute_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor,
    *,
    cast_context: ForwardContext | None = None,
    cast_override: AttentionOverride | None = None,
    **options: Any,
) -> tuple[Tensor, Any]:
    """The `AttentionInterface` function. Tensor shapes are those of `AttentionCall`.

    `attention_mask` is boolean. The output has shape [row_count, query_count, head_count, head_dim].
    """
    context = cast_context or ForwardContext()
    mask = context.get_additive_mask(attention_mask, query.dtype, key.shape[2])
    scaling = options.get("scaling") or query.shape[-1] ** -0.5
    call = AttentionCall(query, key, value, mask, scaling, options.get("softcap"))
    if context.attention_callback:
        context.attention_callback(call)
    if cast_override and options.get("s_aux") is None and options.get("position_bias") is None:
        return cast_override(call, lambda: _compute_default_attention(module, call, options)[0]), None
    return _compute_default_attention(module, call, options)


def _compute_default_attention(
    module: nn.Module, call: AttentionCall, options: dict[str, Any]
) -> tuple[Tensor, Any]:
    """Return the result of `_compute_attention`, from the fastest function that supports `options`."""
    query, key, value, mask, scaling = call.query, call.key, call.value, call.mask, call.scaling
    attention_function = sdpa_attention_forward
    if options.get("softcap") is not None or options.get("s_aux") is not None:  # unsupported by SDPA
        attention_function = sys.modules[type(module).__module__].eager_attention_forward
    elif options.get("position_bias") is None:
        is_decode_step = query.shape[2] == 1
        if query.is_cpu and query.dtype == torch.bfloat16 and (is_decode_step or query.requires_grad):
            return _compute_eager_attention(query, key, value, mask, scaling), None
        if is_decode_step:
            return _compute_decode_attention(query, key, value, mask, scaling), None
    return attention_function(module, query, key, value, mask, **options)


def _compute_decode_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scaling: float
) -> Tensor:
    """Compute attention for query_count=1. Shapes are those of `_compute_attention`; `mask` is additive.

    The heads of a group act as queries of one KV head. Stock attention would copy the cache for each head.
    """
    grouped_query = query.reshape(*key.shape[:2], -1, query.shape[-1])
    output = nn.functional.scaled_dot_product_attention(grouped_query, key, value, mask, scale=scaling)
    return output.reshape(len(query), 1, query.shape[1], -1)


def _compute_eager_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scaling: float
) -> Tensor:
    """Compute attention with matrix products. Shapes are those of `_compute_attention`; `mask` is additive.

    For decoding and training on a CPU in bfloat16, where SDPA takes twice as long.
    """
    grouped_query = (query * scaling).reshape(*key.shape[:2], -1, query.shape[-1])
    scores = (grouped_query @ key.mT).view(*query.shape[:3], -1) + mask
    output = scores.softmax(-1).view(*grouped_query.shape[:3], -1) @ value
    return output.view(*query.shape[:3], -1).transpose(1, 2).contiguous()


def _make_explicit_mask(**options: Any) -> Tensor:
    return sdpa_mask(**options | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})


AttentionInterface.register(IMPLEMENTATION, _compute_attention)
AttentionMaskInterface.register(IMPLEMENTATION, _make_explicit_mask)
