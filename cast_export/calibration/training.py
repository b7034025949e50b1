"""Train each head's steering vector, with the model's weights frozen."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import batched

import torch
from torch import Tensor, nn
from xxhash import xxh3_128_hexdigest

from cast_export.calibration.examples import TrainingExample
from cast_export.calibration.loss import Loss, LossWeights
from cast_export.errors import is_out_of_memory
from cast_export.hooks import add_offsets
from cast_export.inference.batching import make_out_of_memory_error
from cast_export.inference.generation import require_finite
from cast_export.inference.model import Model
from cast_export.inference.tensor_cache import TensorCache
from cast_export.plan import Float32Array
from cast_export.utils import distributed
from cast_export.utils.progress import track_progress

BATCH_SIZE = 4
LEARNING_RATE = 0.006  # in standard deviations of a head output
_WARMUP_STEP_COUNT = 5
_DEVIATION_CAPTION_COUNT = 4
_CHECKPOINTING_PARAMETER_COUNT = 1e9
# A small model on a GPU is bound by kernel launches. On a CPU, padding would only add work.
_BATCHED_DEVICE_TYPES = {"cuda"}


def fit_offsets(
    model: Model,
    shifts: Float32Array,
    examples: Sequence[TrainingExample],
    head_mask: Float32Array,
    loss_weights: LossWeights,
) -> Float32Array:
    """Return steering vectors in the shape of `shifts`, trained from zero with Adam.

    A head's vector is a free vector plus a multiple of its shift, so the shift's direction trains fastest.
    The learning rate warms up, then decays linearly to zero. Each step is cached, so that a run can resume.

    Args:
        model: The base model.
        shifts: CAST's shifts, shape [layer_count, head_count, head_dim].
        examples: The examples of all epochs, in training order.
        head_mask: 1 for trainable heads and 0 for the others, shape [layer_count, head_count].
        loss_weights: The weight of each loss term.
    """
    batches = list(batched(examples, BATCH_SIZE, strict=False))
    loss = Loss(model, examples, loss_weights)
    deviations = distributed.all_gather(measure_deviations(model, examples))[0].view(shifts.shape)
    standardized_shifts = (torch.from_numpy(shifts) / deviations).nan_to_num(0, 0, 0)
    directions = nn.functional.normalize(standardized_shifts, dim=-1) * shifts.shape[-1] ** 0.5
    units = deviations * torch.from_numpy(head_mask)[..., None]
    # The last coordinate of each head is the multiple of its shift.
    parameters = torch.zeros(*head_mask.shape, shifts.shape[-1] + 1, requires_grad=True)

    def compute_offsets() -> Tensor:
        return units * (parameters[..., :-1] + parameters[..., -1:] * directions)

    digests = [xxh3_128_hexdigest(array) for array in (shifts, head_mask)]
    cache = TensorCache("vector-fit", model.key, digests, [example.key for example in examples])
    state_key = loss_weights, LEARNING_RATE
    optimizer = torch.optim.Adam([parameters], betas=(0.8, 0.99))
    start_step = 0
    if saved_state := distributed.all_gather(cache.get(state_key))[0]:
        parameters.data = saved_state.pop("parameters")
        optimizer.state[parameters] = saved_state
        start_step = int(saved_state["step"])

    for step in track_progress(range(start_step, len(batches)), "Fitting", unit="step"):
        offsets = compute_offsets().flatten(1)
        gradient = _compute_gradient(model, loss, distributed.shard_items(batches[step]), offsets.detach())
        gradient = torch.stack(distributed.all_gather(gradient)).sum(0) / BATCH_SIZE
        require_finite(gradient)
        optimizer.zero_grad()
        offsets.backward(gradient)
        schedule = min((step + 1) / _WARMUP_STEP_COUNT, 1 - step / len(batches))
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * schedule
        optimizer.step()
        cache.put(state_key, {"parameters": parameters.detach(), **optimizer.state[parameters]})
    return compute_offsets().detach().numpy()


@torch.no_grad()
def measure_deviations(model: Model, examples: Sequence[TrainingExample]) -> Tensor:
    """Return the standard deviation of each output projection input, [layer_count, head_count * head_dim].

    Head outputs differ in scale by a factor of 100. In these units, one learning rate suits any model.

    Args:
        model: The base model.
        examples: The tokens of the first few with a caption are measured.
    """
    variances: list[Tensor] = []

    def record_variance(_projection: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        variances.append(inputs[0].float().flatten(0, -2).var(0).cpu())

    captions = [(example.image, example.caption.reference) for example in examples if example.caption]
    with ExitStack() as hooks:
        for projection in model.projections:
            hooks.enter_context(projection.register_forward_pre_hook(record_variance))
        for image, reference in captions[:_DEVIATION_CAPTION_COUNT]:
            model.compute_completion_logits(image, [reference.prompt], [reference.tokens])
    deviations = torch.stack(variances).unflatten(0, (-1, len(model.projections))).mean(0).sqrt()
    require_finite(deviations)
    return deviations


def group_examples(
    model: Model, examples: Sequence[TrainingExample], use_checkpointing: bool
) -> list[list[TrainingExample]]:
    """Return the examples of each forward pass. `use_checkpointing` means that memory is scarce."""
    if use_checkpointing and not model.family.shares_prefix:  # each prompt is a row with all the image tokens
        return [[part] for example in examples for part in example.split_by_prompt()]
    if use_checkpointing or model.network.device.type not in _BATCHED_DEVICE_TYPES:
        return [[example] for example in examples]
    groups = [e for e in examples if e.image], [e for e in examples if not e.image]
    return list(filter(None, groups))


def _compute_gradient(
    model: Model,
    loss: Loss,
    examples: Sequence[TrainingExample],
    offsets: Tensor,
    use_checkpointing: bool = False,
) -> Tensor:
    """Return the gradient of the summed loss of `examples` with respect to `offsets`.

    Args:
        model: The base model.
        loss: The training loss.
        examples: The examples to run.
        offsets: A leaf tensor, shape [layer_count, head_count * head_dim].
        use_checkpointing: Forces activation checkpointing, which a large model or an OOM error enables too.
    """
    use_checkpointing = use_checkpointing or model.network.num_parameters() > _CHECKPOINTING_PARAMETER_COUNT
    leaf = offsets.requires_grad_()
    try:
        for group in group_examples(model, examples, use_checkpointing):
            with model.enable_gradients(use_checkpointing), add_offsets(model.projections, leaf):
                loss(*group).backward()
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    else:
        return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
    if use_checkpointing:
        raise make_out_of_memory_error()
    return _compute_gradient(model, loss, examples, offsets.detach(), use_checkpointing=True)
