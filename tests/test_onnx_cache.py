"""The decoder's cache is never stale, wherever attention runs. Devices are simulated on the CPU."""

from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

from cast_export.onnx import layout
from cast_export.onnx.batch import DecodeBatch
from cast_export.onnx.engine import Engine
from cast_export.onnx.sessions import CPU, CUDA, Provider
from tests.helpers.exports import export_checkpoint, fold_checkpoint


@pytest.fixture(scope="module")
def checkpoint_directory(get_tiny_model, tmp_path_factory):
    return fold_checkpoint(get_tiny_model("llava"), tmp_path_factory.mktemp("onnx") / "baked")


@pytest.fixture(scope="module")
def onnx_directory(checkpoint_directory):
    return export_checkpoint(checkpoint_directory, checkpoint_directory.with_name("onnx"))


def simulate_devices(monkeypatch, get_memory_name):
    """Place each tensor in `get_memory_name(name)`. As IOBinding does, copy inputs from other devices."""
    create_session, allocate = Provider.create_session, ort.OrtValue.ortvalue_from_numpy
    bind_input = ort.IOBinding.bind_ortvalue_input

    def create_cpu_session(_, graph, options):
        session = create_session(Provider(CPU), graph, options)
        inputs, outputs = (
            [SimpleNamespace(name=get_memory_name(tensor.name), device_id=0) for tensor in tensors]
            for tensors in (session.get_inputs(), session.get_outputs())
        )
        session.get_input_memory_infos, session.get_output_memory_infos = lambda: inputs, lambda: outputs
        return session

    def allocate_on_device(array, device_type="cpu", device_id=0):
        value = allocate(array)
        value.simulated_device = device_type
        return value

    def bind_with_copy(binding, name, value):
        if getattr(value, "simulated_device", "cpu") != get_memory_name(name).lower():
            value = allocate(value.numpy().copy())
            vars(binding).setdefault("copies", []).append(value)
        bind_input(binding, name, value)

    bind_output = ort.IOBinding.bind_output
    monkeypatch.setattr(Provider, "create_session", create_cpu_session)
    monkeypatch.setattr(ort.OrtValue, "ortvalue_from_numpy", allocate_on_device)
    monkeypatch.setattr(ort.IOBinding, "bind_ortvalue_input", bind_with_copy)
    monkeypatch.setattr(ort.IOBinding, "bind_output", lambda binding, name, *_: bind_output(binding, name))


def compute_logit_errors(engine):
    """Return the largest difference between cached and uncached logits, for each of five tokens."""
    input_ids = np.arange(10, 26).reshape(2, 8)

    def prefill(length):
        mask = np.ones_like(input_ids[:, :length])
        return engine.prefill(engine.make_prompt_inputs(input_ids[:, :length], mask, {}), mask)

    batch, errors = DecodeBatch(engine, [prefill(3)]), []
    for length in range(3, 8):
        errors.append(np.abs(batch.logits - prefill(length).logits).max())
        batch.decode_step(input_ids[:, length])
    return np.array(errors)


@pytest.mark.parametrize(
    ("get_memory_name", "in_place"),
    [
        pytest.param(lambda name: "Cpu", True, id="cpu-fallback"),
        pytest.param(lambda name: "Cuda", True, id="cuda"),
        pytest.param(lambda name: "Cuda" if ".0." in name else "Cpu", True, id="mixed-layers"),
        pytest.param(lambda name: "Cuda" if "present" in name else "Cpu", False, id="present-elsewhere"),
        pytest.param(lambda name: "DML", False, id="other-device"),
    ],
)
def test_decode_step_on_any_device_equals_uncached_logits(
    onnx_directory, get_memory_name, in_place, monkeypatch
):
    simulate_devices(monkeypatch, get_memory_name)
    engine = Engine(onnx_directory, Provider(CUDA), 1)
    assert compute_logit_errors(engine).max() < 1e-4
    assert engine.writes_in_place == in_place


def test_decode_step_with_cache_on_wrong_device_is_stale_from_third_token(onnx_directory, monkeypatch):
    simulate_devices(monkeypatch, lambda name: "Cpu")
    engine = Engine(onnx_directory, Provider(CUDA), 1)
    engine.cache_devices = [("cuda", 0)] * len(engine.past_names)
    assert (compute_logit_errors(engine) > 1e-4).tolist() == [False, False, True, True, True]


@pytest.mark.parametrize("precision", layout.PRECISIONS)
def test_fused_cache_at_any_precision_is_used_only_by_attention(checkpoint_directory, precision, tmp_path):
    """ONNX Runtime inserts a Memcpy node, whose device it would report, only for a tensor with other uses."""
    directory = export_checkpoint(checkpoint_directory, tmp_path / "onnx", precision=precision)
    graph = ir.load(directory / layout.DECODER).graph
    inputs = {value.name: value for value in graph.inputs}
    for present in graph.outputs[1:]:
        past = inputs[present.name.replace("present", "past_key_values")]
        assert present.producer().op_type == "GroupQueryAttention"
        assert (list(past.consumers()), list(present.consumers())) == ([present.producer()], [])
    assert Engine(directory, Provider(CPU), 1).writes_in_place
