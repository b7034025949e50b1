"""Build an ONNX graph from Python expressions. Each weight is written to disk when it is added."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

from cast_export.onnx.layout import get_data_path

OPSET = 21
_CONTRIB_DOMAIN = "com.microsoft"
_PAGE_BYTES = 4096  # ONNX Runtime memory-maps aligned weights instead of reading them


def _make_operator(name: str, *, reflected: bool = False) -> Callable[[Value, Any], Value]:
    def apply_operator(self: Value, other: Any) -> Value:
        return self.graph.add_node(name, *((other, self) if reflected else (self, other)))

    return apply_operator


@dataclass(frozen=True, eq=False)
class Value:
    """A symbolic tensor with NumPy-style methods. An int operand is int64, and a float is float32."""

    graph: Graph
    ir_value: ir.Value

    __add__ = _make_operator("Add")
    __sub__ = _make_operator("Sub")
    __rsub__ = _make_operator("Sub", reflected=True)
    __mul__ = _make_operator("Mul")
    __truediv__ = _make_operator("Div")
    __rtruediv__ = _make_operator("Div", reflected=True)
    __floordiv__ = _make_operator("Div")  # for non-negative integers
    __mod__ = _make_operator("Mod")
    __matmul__ = _make_operator("MatMul")
    __lt__ = _make_operator("Less")
    __le__ = _make_operator("LessOrEqual")
    __gt__ = _make_operator("Greater")
    __ge__ = _make_operator("GreaterOrEqual")
    __and__ = _make_operator("And")
    __or__ = _make_operator("Or")
    equals = _make_operator("Equal")

    def cast(self, dtype: DTypeLike) -> Value:
        return self.graph.Cast(self, to=_to_ir_dtype(dtype))

    def reshape(self, *sizes: int | Value) -> Value:
        """Reshape to `sizes`. A size of 0 copies that axis from the input."""
        return self.graph.Reshape(self, self.graph.make_vector(*sizes))

    def transpose(self, *axes: int) -> Value:
        return self.graph.Transpose(self, perm=axes)

    def unsqueeze(self, *axes: int) -> Value:
        return self.graph.Unsqueeze(self, axes)

    def take(self, indices: Any, axis: int = 0) -> Value:
        return self.graph.Gather(self, indices, axis=axis)

    def slice_from(self, start: int | Value, axis: int) -> Value:
        return self.graph.Slice(self, self.graph.make_vector(start), [np.iinfo(np.int64).max], [axis])

    def size(self, axis: int) -> Value:
        return self.graph.Shape(self).take(axis)

    def reduce(self, reduction: str, *axes: int) -> Value:
        """Apply `reduction` (Sum, Prod, Max, Min or Mean) over `axes`, or over all axes."""
        return self.graph.add_node(f"Reduce{reduction}", self, *([axes] if axes else []), keepdims=0)

    def split(self, sizes: Sequence[int]) -> list[Value]:
        return self.graph.add_multi_output_node(len(sizes), "Split", self, sizes, axis=-1)


class Graph:
    """A graph under construction. Every ONNX operator is a method: `graph.Softmax(x, axis=-1)`.

    Args:
        data_file: The external data file, which receives the weights.
        precision: One of `layout.PRECISIONS`.
        fused: Whether ONNX Runtime's fused operators may be used.
    """

    def __init__(self, data_file: BinaryIO, precision: str, fused: bool) -> None:
        self.precision = precision
        self.fused = fused
        self.metadata: dict[str, Any] = {
            "precision": precision,
            "operators": "fused" if fused else "standard",
        }
        self._data_file = data_file
        self._main_graph = self._current_graph = ir.Graph(
            [], [], nodes=[], name="main", opset_imports={"": OPSET}
        )
        self._constants: dict[tuple[Any, ...], Value] = {}
        self._name_index = 0

    def __getattr__(self, name: str) -> Callable[..., Value]:
        if not name[0].isupper():
            raise AttributeError(name)
        return partial(self.add_node, name)

    def add_node(self, name: str, *inputs: Any, **attributes: Any) -> Value:
        return self.add_multi_output_node(1, name, *inputs, **attributes)[0]

    def add_multi_output_node(
        self, output_count: int, name: str, *inputs: Any, contrib: bool = False, **attributes: Any
    ) -> list[Value]:
        """Add a node, and return its outputs.

        Args:
            output_count: The number of outputs.
            name: The operator type.
            *inputs: `Value`s, None for an omitted input, or data to add as constants.
            contrib: Whether the operator is in ONNX Runtime's domain.
            **attributes: The operator's attributes.
        """
        if contrib:
            self._main_graph.opset_imports[_CONTRIB_DOMAIN] = 1
        values = [
            item if item is None or isinstance(item, Value) else self.add_constant(item) for item in inputs
        ]
        self._name_index += 1
        node = ir.node(
            name,
            [value.ir_value if value else None for value in values],
            attributes,
            domain=_CONTRIB_DOMAIN if contrib else "",
            outputs=[ir.Value(name=f"{name}_{self._name_index}_{index}") for index in range(output_count)],
            name=f"{name}_{self._name_index}",
            graph=self._current_graph,
        )
        return [Value(self, output) for output in node.outputs]

    def add_input(self, name: str, dtype: DTypeLike, *shape: int | str, default: Any = None) -> Value:
        """Declare a graph input. A string in `shape` is a dynamic axis; `default` makes it optional."""
        value = ir.val(name, _to_ir_dtype(dtype), shape)
        self._main_graph.inputs.append(value)
        if default is not None:
            value.const_value = ir.tensor(np.asarray(default, dtype), name=name)
            self._main_graph.register_initializer(value)
        return Value(self, value)

    def add_output(self, name: str, value: Value, dtype: DTypeLike, *shape: int | str) -> None:
        """Declare `value` as a graph output. A string in `shape` is a dynamic axis."""
        value.ir_value.name, value.ir_value.dtype, value.ir_value.shape = (
            name,
            _to_ir_dtype(dtype),
            ir.Shape(shape),
        )
        self._main_graph.outputs.append(value.ir_value)

    def add_constant(self, data: Any, name: str | None = None) -> Value:
        """Store `data` in the graph file. Equal constants are deduplicated unless `name` differs."""
        array = np.asarray(data, np.float32 if isinstance(data, float) else None)
        key = (name, array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            tensor = ir.tensor(array, name=name or f"constant_{len(self._constants)}")
            self._constants[key] = self._add_initializer(tensor)
        return self._constants[key]

    def add_weight(self, array: np.ndarray, name: str | None = None) -> Value:
        """Append `array`, of any shape, to the external data file."""
        self._name_index += 1
        tensor = ir.Tensor(np.ascontiguousarray(array))
        self._data_file.write(bytes(-self._data_file.tell() % _PAGE_BYTES))
        external_tensor = ir.ExternalTensor(
            Path(self._data_file.name).name,
            self._data_file.tell(),
            tensor.nbytes,
            tensor.dtype,
            shape=ir.Shape(array.shape),
            name=name or f"weight_{self._name_index}",
        )
        tensor.tofile(self._data_file)
        return self._add_initializer(external_tensor)

    def make_vector(self, *items: int | Value) -> Value:
        """Concatenate static or symbolic scalars into an int64 vector."""
        if not any(isinstance(item, Value) for item in items):
            return self.add_constant(items)
        return self.Concat(
            *(item.unsqueeze(0) if isinstance(item, Value) else [item] for item in items), axis=0
        )

    def arange(self, stop: Value) -> Value:
        return self.Range(0, stop, 1)

    def add_if(
        self, condition: Value, build_then: Callable[[], Value], build_else: Callable[[], Value]
    ) -> Value:
        """Add an If node, which evaluates only the branch that the scalar `condition` selects."""
        outer_graph, branches = self._current_graph, {}
        for name, build in (("then_branch", build_then), ("else_branch", build_else)):
            self._current_graph = branches[name] = ir.Graph(
                [], [], nodes=[], name=f"{name}_{self._name_index}"
            )
            self._current_graph.outputs.append(build().ir_value)
        self._current_graph = outer_graph
        return self.If(condition, **branches)

    def save(self, path: Path) -> None:
        metadata = {name: str(value) for name, value in self.metadata.items()}
        ir.save(
            ir.Model(self._main_graph, ir_version=10, producer_name="cast-export", metadata_props=metadata),
            path,
        )

    def _add_initializer(self, tensor: Any) -> Value:
        value = ir.val(tensor.name, tensor.dtype, tensor.shape, const_value=tensor)
        self._main_graph.register_initializer(value)
        return Value(self, value)


@contextmanager
def write_graph(path: Path, precision: str, fused: bool) -> Iterator[Graph]:
    """Yield an empty `Graph`, and save it to `path` on exit."""
    path.parent.mkdir(exist_ok=True)
    with get_data_path(path).open("wb") as data_file:
        graph = Graph(data_file, precision, fused)
        yield graph
    graph.save(path)


def _to_ir_dtype(dtype: DTypeLike) -> ir.DataType:
    return ir.DataType.from_numpy(np.dtype(dtype))
