"""Exports on ONNX Runtime's CUDA provider: node assignment on a mock driver, and results on a real GPU."""

import json
import shutil
from functools import cache

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest
import torch
from onnx.reference import ReferenceEvaluator

import cast_export
from cast_export.onnx import layout, selection, sessions
from cast_export.onnx.cuda_attention import convert_attention_to_float16
from cast_export.onnx.graphs.graph import write_graph
from cast_export.onnx.graphs.layers import LayerBuilder, add_standard_attention
from cast_export.onnx.runtime import OnnxModel
from cast_export.onnx.sessions import CPU, CUDA, Provider
from cast_export.record import PLAN_FILE, Record
from tests.helpers.exports import FAMILIES, export_checkpoint, fold_checkpoint
from tests.helpers.mock_cuda import PROVIDER_LIBRARY, build_mock_libraries, run_python
from tests.test_onnx import Reference

CUDA_PRECISIONS = ("fp32", *layout.FLOAT16_PRECISIONS)
requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


@pytest.fixture(scope="module")
def get_export(get_tiny_model, tmp_path_factory):
    """An export of a family with every precision."""

    @cache
    def export_family(name, fused=True):
        root = tmp_path_factory.mktemp("cuda")
        baked = fold_checkpoint(get_tiny_model(name), root / "baked")
        return export_checkpoint(baked, root / "onnx", precision=layout.PRECISIONS, fused=fused)

    return export_family


@pytest.fixture(scope="module")
def mock_environment(tmp_path_factory):
    if not (PROVIDER_LIBRARY.is_file() and shutil.which("gcc")):
        pytest.skip("needs onnxruntime-gpu for Linux, and gcc")
    return build_mock_libraries(tmp_path_factory.mktemp("mock-cuda"))


def list_graph_paths(directory, precisions, graphs=(layout.VISION, layout.DECODER)):
    graph_sets = [item for item in selection.read_graph_sets(directory) if item.precision in precisions]
    return [directory / graph_set.get_path(graph) for graph_set in graph_sets for graph in graphs]


def find_cpu_fallbacks(environment, paths):
    """Return, by file, the operators with a floating-point output that CUDA leaves to the CPU.

    ONNX Runtime keeps integer shape arithmetic on the CPU by design.
    """
    assignments = json.loads(run_python(environment, "-m", "tests.helpers.mock_cuda", *paths).stdout)
    assert all(nodes[CUDA] for nodes in assignments)
    fallbacks = {
        path: {operator for operator, name in nodes.get(CPU, ()) if name not in list_integer_nodes(path)}
        for path, nodes in zip(paths, assignments, strict=True)
    }
    return {path: operators for path, operators in fallbacks.items() if operators}


@cache
def list_integer_nodes(path):
    """Return the names of the nodes in `path` whose output is an integer or boolean tensor."""
    graph, dtypes = ir.load(path).graph, {}
    for node in graph:
        if node.op_type == "Cast":
            dtype = ir.DataType(node.attributes["to"].value)
        elif node.op_type in ("Shape", "ArgMax"):
            dtype = ir.DataType.INT64
        elif node.op_type == "If" or "Mat" in node.op_type or node.op_type == "DequantizeLinear":
            dtype = ir.DataType.FLOAT
        else:
            typed_input = node.inputs[node.op_type == "Where"]
            dtype = typed_input.dtype or dtypes[typed_input.producer().name]
        dtypes[node.name] = dtype
    return {name for name, dtype in dtypes.items() if not dtype.is_floating_point()}


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "standard"])
def test_cuda_provider_takes_every_floating_point_node(fused, get_export, mock_environment):
    names = ("idefics3", "llava_next_mistral", "qwen2_5_vl", "qwen3_vl", "internvl", "gemma3")
    paths = [path for name in names for path in list_graph_paths(get_export(name, fused), CUDA_PRECISIONS)]
    assert find_cpu_fallbacks(mock_environment, paths) == {}


def test_find_cpu_fallbacks_with_operator_or_dtype_without_kernel_reports_it(get_export, mock_environment):
    """CUDA has no MatMulIntegerToFloat, and no float32 GroupQueryAttention."""
    paths = list_graph_paths(get_export("idefics3"), ["int8"])
    fallbacks = find_cpu_fallbacks(mock_environment | {"SKIP_ATTENTION_CONVERSION": "1"}, paths)
    assert any("MatMul" in operator for operator in fallbacks[paths[0]])
    assert "GroupQueryAttention" in fallbacks[paths[1]]


def test_onnx_model_on_cuda_starts_silently_with_cache_on_device(get_export, mock_environment):
    script = """
import sys
sys.modules.update(torch=None, torchvision=None)  # torch does not link against the mock
from cast_export.onnx.runtime import OnnxModel
for precision in (None, "fp32", "int4-fp16"):
    model = OnnxModel(sys.argv[1], precision=precision)
    assert (model.precision, model.provider) == (precision or "fp16", "CUDAExecutionProvider")
    assert set(model.engine.cache_devices) == {("cuda", 0)} and model.engine.writes_in_place
"""
    assert run_python(mock_environment, "-c", script, get_export("idefics3")).stdout == ""


def test_find_failure_reason_with_missing_library_prints_to_standard_error(monkeypatch, capsys):
    monkeypatch.setattr(sessions, "_has_nvidia_driver", lambda: True)
    monkeypatch.setattr(ort, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(ort, "preload_dlls", lambda: print("Failed to load libcurand.so.10"))
    monkeypatch.setattr(
        Provider, "create_session", lambda _, path, __: ort.InferenceSession(path, None, [CPU])
    )
    assert Provider(CUDA).find_failure_reason() == "its libraries did not load"
    assert tuple(capsys.readouterr()) == ("", "Failed to load libcurand.so.10\n")


@pytest.mark.parametrize(
    ("precisions", "requested", "available", "expected"),
    [
        (["int8", "fp32", "int4-fp16"], None, CUDA, ("int4-fp16", CUDA)),
        (["int8", "fp32"], None, CUDA, ("fp32", CUDA)),
        (["int8"], None, CUDA, ("int8", CPU)),
        (["int8"], "cuda", CUDA, ("int8", CUDA)),
        (["fp16", "int8", "fp32"], None, CPU, ("int8", CPU)),
        (["fp16"], None, CPU, ("fp16", CPU)),
    ],
)
def test_select_graphs_and_provider_prefers_native_kernels(
    precisions, requested, available, expected, monkeypatch, tmp_path
):
    Record("onnx", details={"precisions": precisions}).save(tmp_path)
    (tmp_path / "onnx").mkdir()
    for path in list_graph_paths(tmp_path, precisions):
        path.touch()
    monkeypatch.setattr(selection, "choose_provider", lambda _: Provider(available))
    graph_set, provider = selection.select_graphs_and_provider(tmp_path, None, requested)
    assert (graph_set.precision, provider.name) == expected


@pytest.mark.parametrize(
    ("name", "has_bias"), [("idefics3", False), ("llava_next_mistral", False), ("gemma3", True)]
)
def test_fused_attention_has_bias_only_if_bidirectional(name, has_bias, get_export):
    for path in list_graph_paths(get_export(name), layout.PRECISIONS, [layout.DECODER]):
        nodes = [node for node in ir.load(path).graph if node.op_type == "GroupQueryAttention"]
        assert {len(node.inputs) > 10 for node in nodes} == {has_bias}


@pytest.mark.parametrize("name", ["idefics3", "gemma3"])
def test_convert_attention_to_float16_keeps_logits(name, get_tiny_model, get_export, tmp_path):
    directory = shutil.copytree(get_export(name), tmp_path / "onnx")
    (path,) = list_graph_paths(directory, ["fp32"], [layout.DECODER])
    path.write_bytes(convert_attention_to_float16(path))
    assert convert_attention_to_float16(path) is None
    reference = Reference(get_tiny_model(name), directory / PLAN_FILE)
    assert reference.measure_error(directory, precision="fp32") < 0.01 * reference.effect


def evaluate_in_float16(path, precision, build, x):
    """Run `build(graph, input)` in ONNX's NumPy evaluator. ONNX Runtime's CPU kernels would use float32."""
    with write_graph(path, precision, False) as graph:
        graph.add_output("y", build(graph, graph.add_input("x", np.float32, *x.shape)), np.float32, *x.shape)
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(str(path)).run(None, {"x": x})[0]


@pytest.mark.parametrize("precision", layout.FLOAT16_PRECISIONS)
def test_mlp_output_beyond_float16_range_stays_finite(precision, tmp_path):
    torch.manual_seed(0)
    linear, x = torch.nn.Linear(64, 64), torch.randn(1, 3, 64) * torch.tensor([[1e6], [1.0], [0.0]])

    def evaluate_linear(**options):
        def build(graph, value):
            return LayerBuilder(graph, lambda item: item.detach().numpy(), "vision").add_linear(
                value, linear, **options
            )

        return evaluate_in_float16(tmp_path / "graph.onnx", precision, build, x.numpy())

    expected = linear(x).detach().numpy()
    errors = np.abs(evaluate_linear(may_overflow=True) - expected).max(-1) / np.abs(expected).max(-1)
    assert errors.max() < 0.02
    assert not np.isfinite(evaluate_linear()).all()


def test_standard_attention_with_scores_beyond_float16_range_stays_finite(tmp_path):
    def build(_, value):
        x = value.cast(np.float16)
        return add_standard_attention(x, x.transpose(0, 2, 1), x, 1.0, None).cast(np.float32)

    x = 1000 * np.eye(4, dtype=np.float32)[None]
    np.testing.assert_array_equal(evaluate_in_float16(tmp_path / "graph.onnx", "fp16", build, x), x)


@requires_gpu
@pytest.mark.parametrize("fused", [True, False], ids=["fused", "standard"])
@pytest.mark.parametrize("name", FAMILIES)
def test_every_precision_on_gpu_equals_cpu(name, fused, get_tiny_model, get_export):
    directory = get_export(name, fused)
    reference = Reference(get_tiny_model(name), directory / PLAN_FILE)
    # CUDA's DequantizeLinear rejects the 8-bit blocks of standard int8 and int4 graphs.
    for precision in layout.PRECISIONS if fused else CUDA_PRECISIONS:
        models = [OnnxModel(directory, precision=precision, provider=device) for device in ("cuda", "cpu")]
        assert models[0].provider == CUDA
        actual, expected = (
            model.compute_logits(reference.inputs, reference.continuation) for model in models
        )
        limit = 0.02 if precision in CUDA_PRECISIONS else 0.1  # the CPU also quantizes activations
        assert np.abs(actual - expected).max() < limit * reference.effect, precision


@requires_gpu
def test_export_onnx_on_gpu_verifies_float16_precisions_on_cuda(get_tiny_model, tmp_path):
    result = cast_export.export_onnx(
        get_tiny_model("idefics3"), tmp_path / "out", precision=layout.FLOAT16_PRECISIONS
    )
    assert result.verification.summary().count(CUDA) == len(layout.FLOAT16_PRECISIONS)
