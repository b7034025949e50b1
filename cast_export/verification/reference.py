"""Reference outputs: a padded batch, then cached decoding, through stock `generate`."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cast_export.architectures import Family
from cast_export.datasets.controls import SyntheticImage
from cast_export.generation.prompts import PromptEncoder
from cast_export.hooks import steer
from cast_export.inference.features import move_to_device
from cast_export.inference.generation import require_finite
from cast_export.plan import Plan

STEP_COUNT = 32
_PROMPTS = ("Tell me all about this sign.", "Is a bicycle anywhere to be seen? Say yes or no, and then why.")
_IMAGES = (
    (SyntheticImage("", "HARBOR", "circle", "blue", ((120, 330), (380, 370))), (460, 112)),
    (SyntheticImage("", "LEMON", "square", "green", ((256, 350),)), (150, 330)),
)


@dataclass(frozen=True)
class GraphReference:
    """What each graph of an ONNX export must compute, as float32 tensors on the CPU."""

    image_features: Tensor  # [feature_level_count, image_token_count, hidden_size]
    embeddings: Tensor  # [vocab_size, hidden_size]
    base_biases: Tensor  # of the output projections, [layer_count, hidden_size]
    steering_biases: Tensor  # W_o · offset, [layer_count, hidden_size]


@dataclass(frozen=True)
class Reference:
    token_ids: Tensor  # the hooked model's output, [prompt_count, STEP_COUNT]; teacher-forces other runs
    hooked_logits: Tensor  # [prompt_count, STEP_COUNT, vocab_size]
    unsteered_logits: Tensor
    graphs: GraphReference | None


def make_inputs(processor: Any, family: Family) -> dict[str, np.ndarray]:
    """Return a left-padded batch of two synthetic images, which no calibration uses."""
    images = [image.open().resize(size) for image, size in _IMAGES]
    return PromptEncoder(processor, family.prompt_template).process_batch(images, _PROMPTS)


def compute_reference(
    network: Any, family: Family, plan: Plan, inputs: dict[str, np.ndarray], *, for_onnx: bool
) -> Reference:
    """Run the base model with and without hooks.

    Args:
        network: The base model, loaded by transformers.
        family: The base model's family.
        plan: The steering that the hooks apply.
        inputs: The result of `make_inputs`.
        for_onnx: Whether to collect a `GraphReference` too.
    """
    decoder_calls: list[dict[str, Any]] = []
    decoder = network.get_submodule(family.decoder)
    with (
        steer(network, plan, family=family),
        decoder.register_forward_pre_hook(
            lambda _module, _args, kwargs: decoder_calls.append(kwargs), with_kwargs=True
        ),
    ):
        token_ids, hooked_logits = generate_logits(network, inputs)
    require_finite(hooked_logits)
    graphs = _collect_graph_reference(network, family, plan, inputs, decoder_calls[0]) if for_onnx else None
    return Reference(token_ids, hooked_logits, generate_logits(network, inputs, token_ids)[1], graphs)


@torch.backends.cudnn.flags(enabled=False)  # its convolutions round float32 to TF32
def generate_logits(
    network: Any, inputs: dict[str, np.ndarray], forced_token_ids: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Decode `STEP_COUNT` greedy steps, ignoring EOS tokens.

    Args:
        network: A transformers model.
        inputs: The processor's output.
        forced_token_ids: Tokens to emit instead of the greedy ones, shape [prompt_count, STEP_COUNT].

    Returns:
        The tokens, and the float32 logits before each, shape [prompt_count, STEP_COUNT, vocab_size].
    """
    prompt_length = inputs["input_ids"].shape[1]

    def force_token(input_ids: Tensor, scores: Tensor) -> Tensor:
        assert forced_token_ids is not None
        token_ids = forced_token_ids[:, input_ids.shape[1] - prompt_length, None].to(scores.device)
        return torch.full_like(scores, -torch.inf).scatter(1, token_ids, 0)

    with accumulate_in_float32(network):
        output = network.generate(
            **move_to_device(inputs, network),
            max_new_tokens=STEP_COUNT,
            min_new_tokens=STEP_COUNT,
            do_sample=False,
            num_beams=1,
            num_return_sequences=1,
            stop_strings=None,
            logits_processor=[] if forced_token_ids is None else [force_token],
            output_logits=True,
            return_dict_in_generate=True,
        )
    return output.sequences[:, prompt_length:].cpu(), torch.stack(output.logits, dim=1).float().cpu()


def accumulate_in_float32(network: Any) -> AbstractContextManager[Any]:
    """Return a context manager that speeds up `network` if it runs in 16 bits on a CPU."""
    is_16_bit_on_cpu = network.device.type == "cpu" and network.dtype != torch.float32
    return _Float32Accumulation() if is_16_bit_on_cpu else nullcontext()


class _Float32Accumulation(TorchFunctionMode):
    """Run large 16-bit linear layers through the float32 kernel, and round the result.

    16-bit kernels accumulate in float32 too, so the rounding is the same. Without 16-bit instructions they
    take five times as long.
    """

    def __torch_function__(
        self, function: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is nn.functional.linear and not kwargs and args[0].shape[:-1].numel() > 16:
            return function(*(None if arg is None else arg.float() for arg in args)).to(args[0].dtype)
        return function(*args, **kwargs or {})


@torch.no_grad()
def _collect_graph_reference(
    network: Any, family: Family, plan: Plan, inputs: Mapping[str, np.ndarray], prefill_kwargs: dict[str, Any]
) -> GraphReference:
    is_image = torch.from_numpy(inputs["input_ids"] == network.config.image_token_id)
    levels = [
        prefill_kwargs["inputs_embeds"].cpu()[is_image],
        *(prefill_kwargs.get("deepstack_visual_embeds") or ()),
    ]
    embedding = network.get_input_embeddings()
    token_ids = torch.arange(embedding.num_embeddings, device=embedding.weight.device)
    projections = [network.get_submodule(path) for path in family.projections]
    offsets = torch.from_numpy(plan.offsets)
    return GraphReference(
        image_features=torch.stack([level.cpu().float() for level in levels]),
        embeddings=torch.cat([embedding(chunk).cpu() for chunk in token_ids.split(8192)]).float(),
        base_biases=torch.stack(
            [
                torch.zeros(projection.out_features)
                if projection.bias is None
                else projection.bias.cpu().float()
                for projection in projections
            ]
        ),
        steering_biases=torch.stack(
            [
                projection.weight.cpu().float() @ offset
                for projection, offset in zip(projections, offsets, strict=True)
            ]
        ),
    )
