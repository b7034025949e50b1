"""Weight matrices at each precision. Activations between matmuls, and all biases, stay in float32."""

import math
from typing import Literal

import ml_dtypes
import numpy as np

# The kernels behind onnxruntime.quantization, whose import would reconfigure the caller's logging.
from onnxruntime.capi._pybind_state import quantize_matmul_4bits, quantize_matmul_8bits
from scipy.linalg import dft, hadamard

from cast_export.errors import InputError
from cast_export.onnx.graphs.graph import Graph, Value
from cast_export.onnx.layout import FLOAT16_PRECISIONS

Role = Literal["vision", "decoder", "head"]
_BLOCK_SIZES = {8: 64, 4: 32}  # input features per scale, by bit width


def add_matmul(x: Value, weight: np.ndarray, role: Role, name: str | None = None) -> Value:
    """Return `x @ weight.T` at the graph's precision.

    Args:
        x: Shape [batch_size, token_count, in_features].
        weight: float32, shape [out_features, in_features].
        role: The part of the model, which selects the quantization scheme.
        name: The weight's initializer name in an fp32 graph.
    """
    graph = x.graph
    if graph.precision == "fp32":
        return x @ graph.add_weight(weight.T, name)
    if graph.precision == "fp16":
        return (x.cast(np.float16) @ graph.add_weight(_cast_to_float16(weight).T)).cast(np.float32)
    bits = 4 if graph.precision.startswith("int4") and role == "decoder" else 8
    if graph.precision in FLOAT16_PRECISIONS:
        if bits == 8 and not graph.fused:  # CUDA's DequantizeLinear takes blocks only at 4 bits
            rows, scales = _quantize_rows(weight)
            initializers = map(graph.add_weight, (rows.T, _cast_to_float16(scales)))
            return (x.cast(np.float16) @ graph.DequantizeLinear(*initializers, axis=1)).cast(np.float32)
        return _add_blockwise_matmul(x.cast(np.float16), weight, bits).cast(np.float32)
    if bits == 4:
        return _add_blockwise_matmul(x, weight, bits)
    if role == "head" and graph.precision == "int4":
        return _add_blockwise_matmul(*_apply_rotation(x, weight, across_blocks=False), bits)
    # A vision encoder is accurate enough without the second rotation, which costs about 4% of its time.
    return _add_rowwise_matmul(*_apply_rotation(x, weight, across_blocks=role != "vision"), role)


def add_range_scaled_matmul(x: Value, weight: np.ndarray, role: Role) -> Value:
    """`add_matmul` for an `x` or a result that may exceed the float16 range.

    Each token is divided by its largest magnitude before the product, and multiplied by it in float32 after.
    """
    graph = x.graph
    if graph.precision not in FLOAT16_PRECISIONS:
        return add_matmul(x, weight, role)
    scales = graph.Max(graph.ReduceMax(graph.Abs(x), [-1]), 1.0)
    return add_matmul(x / scales, weight, role) * scales


def add_embedding_lookup(indices: Value, table: np.ndarray) -> Value:
    """Return the float32 rows of `table`, [vocab_size, hidden_size], at the 2-D `indices`."""
    graph = indices.graph
    if graph.precision == "fp32":
        return graph.add_weight(table).take(indices)
    if graph.precision == "fp16":
        return graph.add_weight(_cast_to_float16(table)).take(indices).cast(np.float32)
    # With one scale per token, an outlier channel would take the precision of all the others.
    block_size = math.gcd(table.shape[1], _BLOCK_SIZES[8])
    blocks, scales = _quantize_rows(table.reshape(-1, block_size))
    levels = graph.add_weight(blocks.reshape(len(table), -1, block_size)).take(indices).cast(np.float32)
    rows = levels * graph.add_weight(scales.reshape(len(table), -1, 1)).take(indices)
    return rows.reshape(0, 0, table.shape[1])


def get_attention_dtype(graph: Graph) -> type[np.floating]:
    """Return the dtype of queries, keys and values, and therefore of the KV cache."""
    return np.float16 if graph.precision in FLOAT16_PRECISIONS else np.float32


def _cast_to_float16(weight: np.ndarray) -> np.ndarray:
    if max(weight.max(), -weight.min()) > np.finfo(np.float16).max:
        raise InputError("The model has weights outside the float16 range. Use precision='fp32'.")
    return weight.astype(np.float16)


def _quantize_rows(weight: np.ndarray, *, bound_pair_sums: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Return `weight`, [row_count, width], as int8 within ±127, and a scale per row.

    With `bound_pair_sums`, the sum of columns 2i and 2i + 1 is also within ±128.
    """
    max_abs = np.maximum(weight.max(axis=1), -weight.min(axis=1))
    if bound_pair_sums:
        max_abs = np.maximum(max_abs, np.abs(weight[:, :-1:2] + weight[:, 1::2]).max(axis=1))
    scales = np.maximum(max_abs / 127, np.float32(1e-30))
    scaled = weight / scales[:, None]
    return np.rint(scaled, out=scaled).astype(np.int8), scales


def _apply_rotation(x: Value, weight: np.ndarray, *, across_blocks: bool) -> tuple[Value, np.ndarray]:
    """Multiply both operands of `add_matmul` by one orthogonal matrix, which preserves their product.

    A transformer's few outlier channels would otherwise determine the range of all 256 levels. The rotation
    spreads each over its block of channels and, with `across_blocks`, then over all blocks.
    """
    out_features, in_features = weight.shape
    block_size = math.gcd(in_features, _BLOCK_SIZES[8])
    block_count = in_features // block_size
    rotation = _make_mixing_matrix(block_size).T
    x = x.reshape(0, 0, block_count, block_size) @ rotation
    weight = weight.reshape(-1, block_size) @ rotation
    if across_blocks:
        rotation = _make_mixing_matrix(block_count)
        x, weight = x.graph.MatMul(rotation, x), rotation @ weight.reshape(-1, block_count, block_size)
    return x.reshape(0, 0, in_features), weight.reshape(out_features, in_features)


def _make_mixing_matrix(size: int) -> np.ndarray:
    """Return a Hadamard matrix if `size` is a power of 2, else a Hartley matrix: orthogonal, [size, size].

    Its columns have random signs, without which the mean of an input would become an outlier.
    """
    fourier = dft(size)
    matrix = hadamard(size) if size.bit_count() == 1 else fourier.real - fourier.imag
    return (matrix * np.random.default_rng(0).choice([-1, 1], size) / math.sqrt(size)).astype(np.float32)


def _add_rowwise_matmul(x: Value, weight: np.ndarray, role: Role) -> Value:
    """`add_matmul` with a scale per token and per output: the fastest kernel for several tokens."""
    graph, input_scale, zero_point = x.graph, 1 / 127, np.uint8(128)
    # Without VNNI, x86's fastest kernel takes signed weights, and adds adjacent products in 16 bits, where
    # 255 × 128 is the largest sum that fits. Unsigned weights are slower there, and keep all 8 bits.
    is_signed = role == "vision"
    rows, scales = _quantize_rows(weight, bound_pair_sums=is_signed)
    zero_points = [zero_point] if is_signed else [zero_point, zero_point]
    max_abs = graph.ReduceMax(graph.Abs(x), [-1]) + 1e-20
    operands = (
        graph.QuantizeLinear(x / max_abs, input_scale, zero_point),
        graph.add_weight((rows if is_signed else rows.view(np.uint8) + zero_point).T),
    )
    if graph.fused:
        weight_scales = graph.add_weight(scales)
        y = graph.MatMulIntegerToFloat(*operands, input_scale, weight_scales, *zero_points, contrib=True)
    else:
        y = graph.MatMulInteger(*operands, *zero_points).cast(np.float32)
        y = y * graph.add_weight(scales * input_scale)
    return y * max_abs


def _add_blockwise_matmul(x: Value, weight: np.ndarray, bits: int) -> Value:
    """`add_matmul` with a scale per block of input features: the lowest error for its size.

    `x` and the result have the graph's attention dtype.
    """
    graph, block_size = x.graph, _BLOCK_SIZES[bits]
    out_features, in_features = weight.shape
    block_count = math.ceil(in_features / block_size)
    packed = np.zeros((out_features, block_count, block_size * bits // 8), np.uint8)
    scales = np.zeros((out_features, block_count), np.float32)
    zero_points = np.zeros((out_features, math.ceil(block_count * bits / 8)), np.uint8)
    quantize, is_symmetric = (quantize_matmul_8bits, True) if bits == 8 else (quantize_matmul_4bits, False)
    quantize(
        packed,
        np.ascontiguousarray(weight.T),
        scales,
        zero_points,
        block_size,
        out_features,
        in_features,
        is_symmetric,
    )
    is_float16 = graph.precision in FLOAT16_PRECISIONS
    if is_float16:
        scales = _cast_to_float16(scales)
    if graph.fused:
        initializers = [packed, scales] if is_symmetric else [packed, scales, zero_points]
        attributes = {"K": in_features, "N": out_features, "bits": bits, "block_size": block_size}
        # Accuracy level 4 also quantizes the activations to 8 bits, per block.
        attributes |= {} if is_float16 else {"accuracy_level": 4}
        return graph.MatMulNBits(x, *map(graph.add_weight, initializers), contrib=True, **attributes)
    if bits == 8:
        initializers = [
            packed.reshape(out_features, -1)[:, :in_features],
            scales,
            np.full_like(zero_points, 128),
        ]
    else:
        initializers = [
            _unpack_uint4(packed)[:, :in_features],
            scales,
            _unpack_uint4(zero_points)[:, :block_count],
        ]
    return x @ graph.DequantizeLinear(
        *(graph.add_weight(array.T) for array in initializers), axis=0, block_size=block_size
    )


def _unpack_uint4(packed: np.ndarray) -> np.ndarray:
    """Split each byte of `packed`, [row_count, ...], into two uint4 values: [row_count, value_count]."""
    return np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(packed), -1).view(ml_dtypes.uint4)
