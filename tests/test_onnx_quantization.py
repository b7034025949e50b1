"""int8 products and embeddings: no integer saturation, and no dependence on outliers or on other tokens."""

import numpy as np
import onnxruntime as ort
import pytest

from cast_export.onnx.graphs import precision
from cast_export.onnx.graphs.graph import write_graph


@pytest.fixture(params=[True, False], ids=["fused", "standard"])
def run_matmul(request, tmp_path):
    def build_and_run(add_matmul, x, weight, role):
        with write_graph(tmp_path / "matmul.onnx", "int8", request.param) as graph:
            y = add_matmul(graph.add_input("x", np.float32, *x.shape), weight, role)
            graph.add_output("y", y, np.float32, *x.shape[:2], len(weight))
        session = ort.InferenceSession(tmp_path / "matmul.onnx", providers=["CPUExecutionProvider"])
        return session.run(None, {"x": x})[0]

    return build_and_run


def compute_token_errors(actual, expected):
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


@pytest.mark.parametrize("role", ["vision", "decoder"])
@pytest.mark.parametrize("token_count", [1, 9])
@pytest.mark.parametrize("width", [64, 67])
def test_rowwise_matmul_with_extreme_operands_does_not_saturate(role, token_count, width, run_matmul):
    """The largest input meets every arrangement of extreme weights in four adjacent columns."""
    weight = np.tile(np.indices((3,) * 4, np.float32).reshape(4, -1).T - 1, 17)[:, :width]
    x = np.ones((1, token_count, width), np.float32)
    actual = run_matmul(precision._add_rowwise_matmul, x, weight, role)
    np.testing.assert_allclose(actual, x @ weight.T, atol=0.01 * width)


@pytest.mark.parametrize("width", [576, 1024, 1500])
def test_decoder_matmul_with_outlier_channel_keeps_8_bit_accuracy(width, run_matmul):
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((1, 4, width), np.float32), rng.standard_normal((256, width), np.float32)
    x[0, 0, 5], x[0, 1] = 60, x[0, 1] + 10
    actual = run_matmul(precision.add_matmul, x, weight, "decoder")
    assert compute_token_errors(actual, x @ weight.T).max() < 0.025


@pytest.mark.parametrize("role", ["vision", "decoder"])
def test_matmul_result_is_independent_of_other_tokens(role, run_matmul):
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((2, 3, 192), np.float32), rng.standard_normal((32, 192), np.float32)
    x[1, 0], x[1, 1] = 1e4, 0
    batched = run_matmul(precision.add_matmul, x, weight, role)
    alone = run_matmul(precision.add_matmul, x[:1], weight, role)
    assert compute_token_errors(batched[:1], alone).max() < 1e-3
    assert not batched[1, 1].any()


def test_embedding_lookup_with_outlier_channel_keeps_other_blocks_accurate(tmp_path):
    """One scale per row has an error of 0.06 here, which verification rejects, as on SmolVLM-500M."""
    table = np.random.default_rng(0).standard_normal((5, 960), np.float32)
    table[:, 7] = 60
    indices = np.array([[4, 0, 2], [1, 1, 3]])
    with write_graph(tmp_path / "embedding.onnx", "int8", fused=True) as graph:
        rows = precision.add_embedding_lookup(graph.add_input("indices", np.int64, 2, 3), table)
        graph.add_output("rows", rows, np.float32, 2, 3, 960)
    session = ort.InferenceSession(tmp_path / "embedding.onnx", providers=["CPUExecutionProvider"])
    assert compute_token_errors(session.run(None, {"indices": indices})[0], table[indices]).max() < 0.025
