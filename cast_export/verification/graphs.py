"""Check the steering biases and each graph of an ONNX export against the base model."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from cast_export.errors import CheckFailed
from cast_export.onnx import layout
from cast_export.onnx.runtime import OnnxModel
from cast_export.verification.reference import GraphReference, Reference
from cast_export.verification.result import BoundCheck, compute_logit_errors, require_finite_output

_LABELS = {
    "biases": "steering biases' relative error",
    "embedding": "token embedding's relative error",
    "vision": "vision encoder's relative error",
    "decoder": "decoder's relative logit error",
}
# In the order of `_LABELS`. docs/method.md has the errors of intact exports.
_LIMITS = {
    "fp32": (0.01, 0.01, 0.01, 0.01),
    "fp16": (0.01, 0.01, 0.03, 0.03),
    "int8": (0.01, 0.05, 0.2, 0.1),
    "int4": (0.01, 0.05, 0.2, 0.5),
    "int8-fp16": (0.01, 0.05, 0.2, 0.1),
    "int4-fp16": (0.01, 0.05, 0.2, 0.5),
}
_LIMITS_FOR_16_BIT_REFERENCE = (0.01, 0.01, 0.1, 0.1)
_REMEDY = "Do not ship it. Export it again, at a higher precision if this repeats."


def verify_graphs(
    model: OnnxModel,
    directory: Path,
    inputs: Mapping[str, np.ndarray],
    reference: Reference,
    precision: str,
    reference_dtype: torch.dtype,
    *,
    is_steered: bool = True,
) -> tuple[Tensor, dict[str, BoundCheck]]:
    """Return the export's end-to-end logits, [prompt_count, step_count, vocab_size], and its bound checks.

    The decoder's own check runs on the reference's image features, which excludes the encoder's error.

    Args:
        model: The export, loaded.
        directory: The export's directory.
        inputs: The result of `make_inputs` for the export's processor.
        reference: Computed with `for_onnx=True`.
        precision: The precision that `model` loaded, one of `layout.PRECISIONS`.
        reference_dtype: The torch dtype in which `reference` was computed.
        is_steered: False for the export of a base model.
    """
    expected = reference.graphs
    assert expected is not None
    continuation = reference.token_ids[:, :-1].numpy()
    image_outputs = model.engine.encode_images(inputs)
    logits = torch.from_numpy(model.compute_logits(inputs, continuation, image_outputs))

    first_level, *deep_levels = expected.image_features.numpy()
    expected_features = {"image_features": first_level} | (
        {"deepstack_features": np.stack(deep_levels, 1)} if deep_levels else {}
    )
    if any(image_outputs[name].size != features.size for name, features in expected_features.items()):
        raise CheckFailed(
            f"{directory.name} produces a different image token count than its base model. {_REMEDY}"
        )
    decoder_logits = torch.from_numpy(
        model.compute_logits(inputs, continuation, image_outputs | expected_features)
    )
    errors = {
        "biases": _compute_bias_errors(model.engine.graph_paths[layout.DECODER], expected),
        "embedding": _compute_embedding_errors(model, expected.embeddings),
        "vision": torch.tensor(
            [
                np.linalg.norm(image_outputs[name].ravel() - features.ravel()) / np.linalg.norm(features)
                for name, features in expected_features.items()
            ]
        ),
        "decoder": compute_logit_errors(decoder_logits, reference.hooked_logits).mean(),
    }
    limits = _LIMITS[precision]
    if reference_dtype != torch.float32:
        limits = tuple(np.maximum(limits, _LIMITS_FOR_16_BIT_REFERENCE).tolist())
    bounds = {}
    labels = _LABELS if is_steered else _LABELS | {"biases": "attention biases' relative error"}
    for (name, label), limit in zip(labels.items(), limits, strict=True):
        require_finite_output(errors[name], f"The values behind the {label}")
        bounds[name] = BoundCheck(label, float(errors[name].max()), limit, _REMEDY)
    return logits, bounds


def _compute_bias_errors(decoder_path: Path, expected: GraphReference) -> Tensor:
    """Return each layer's bias error, relative to its steering bias. An unused bias counts as zero.

    Without steering, the error is relative to the base model's bias.
    """
    initializers = ir.load(decoder_path).graph.initializers
    biases = torch.zeros_like(expected.base_biases)
    for layer_index, bias in enumerate(biases):
        value = initializers.get(layout.get_bias_name(layer_index))
        if value is not None and value.const_value is not None and value.uses():
            bias[:] = torch.tensor(value.const_value.numpy())
    if not expected.steering_biases.any():
        return _compute_row_errors(biases, expected.base_biases)
    return _compute_row_errors(biases - expected.base_biases, expected.steering_biases)


def _compute_embedding_errors(model: OnnxModel, expected: Tensor) -> Tensor:
    """Return the relative error of every token's embedding. `expected` is [vocab_size, hidden_size]."""
    chunks = torch.arange(len(expected)).split(8192)
    return torch.cat(
        [
            _compute_row_errors(
                torch.from_numpy(model.engine.embedding.run(None, {"input_ids": ids[None].numpy()})[0][0]),
                expected[ids],
            )
            for ids in chunks
        ]
    )


def _compute_row_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """Return each row's relative error. Both are [row_count, width]; small norms are clamped."""
    norms = expected.norm(dim=1)
    return (actual - expected).norm(dim=1) / norms.clamp(min=max(0.01 * float(norms.max()), 1e-4))
