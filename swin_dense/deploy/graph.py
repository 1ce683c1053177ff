"""A small writer of ONNX graphs, in which sizes are tensors like any other.

A traced model keeps whatever Python worked out from the example's size. Here there is no example:
every size is computed by the graph, from its input.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from .. import __version__

OPSET = 17  # the first with LayerNormalization
IR_VERSION = 8  # of the same release, so that runtimes as old can read the file
FLOAT, INT, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL


def _binary(kind: str, reflected: bool = False) -> Callable[["Value", Any], "Value"]:
    return lambda a, b: a.graph.op(kind, *((b, a) if reflected else (a, b)))


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in the graph. A size is an int64 tensor of shape (1,).

    Nothing is promoted: beside floats write 1.0, and beside integers 1.
    """

    graph: "Graph"
    name: str

    __add__ = __radd__ = _binary("Add")
    __mul__ = __rmul__ = _binary("Mul")
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", reflected=True)
    __truediv__ = __floordiv__ = _binary("Div")  # `//` is for integers that are not negative
    __matmul__ = _binary("MatMul")
    __mod__ = _binary("Mod")
    __and__ = _binary("And")
    __lt__, __gt__, __ge__ = _binary("Less"), _binary("Greater"), _binary("GreaterOrEqual")

    def __bool__(self) -> bool:
        raise TypeError("Python cannot branch on a value that the graph computes")

    def op(self, kind: str, *others: Any, **attributes: Any) -> "Value":
        return self.graph.op(kind, self, *others, **attributes)

    def size(self, axis: int) -> "Value":
        return self.op("Shape", start=axis, end=axis + 1)

    def reshape(self, *sizes: Any) -> "Value":
        return self.op("Reshape", sizes, allowzero=1)

    def permute(self, *axes: int) -> "Value":
        return self.op("Transpose", perm=axes)

    def unsqueeze(self, *axes: int) -> "Value":
        return self.op("Unsqueeze", axes)

    def take(self, indices: Any, axis: int = 0) -> "Value":
        return self.op("Gather", indices, axis=axis)

    def to(self, dtype: int) -> "Value":
        return self.op("Cast", to=dtype)

    def where(self, if_true: Any, if_false: Any) -> "Value":
        return self.op("Where", if_true, if_false)

    def clamp(self, low: Any, high: Any) -> "Value":
        return self.op("Max", low).op("Min", high)

    def arange(self) -> "Value":
        """0 to this size, exclusive."""
        return self.graph.op("Range", 0, self.op("Squeeze"), 1)

    def round_up(self, multiple: Any) -> "Value":
        return (self + (multiple - 1)) // multiple * multiple


@dataclass(frozen=True)
class Output:
    value: Value
    shape: Sequence[int | str]
    dtype: int = FLOAT


def concat(values: Sequence[Value], axis: int = 0) -> Value:
    return values[0].op("Concat", *values[1:], axis=axis)


class Graph:
    """Operands may be values, numbers, tensors, or lists of numbers and sizes."""

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._arrays: dict[str, np.ndarray] = {}
        self._constant_names: dict[Any, str] = {}
        self._numbers = count()

    def input(self, name: str, shape: Sequence[int | str]) -> Value:
        self._inputs.append(helper.make_tensor_value_info(name, FLOAT, shape))
        return Value(self, name)

    def constant(self, value: Any, name: str | None = None) -> Value:
        array = np.asarray(value.detach().cpu() if isinstance(value, Tensor) else value)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64, copy=False)
        if name is None:  # a layer that runs on several maps is stored once
            content = hashlib.sha256(np.ascontiguousarray(array).data).digest()
            key = array.dtype, array.shape, content
            name = self._constant_names.setdefault(key, self._new_name("constant"))
        self._arrays[name] = array
        return Value(self, name)

    def op(self, kind: str, *operands: Any, **attributes: Any) -> Value:
        return self.op_with_outputs(1, kind, *operands, **attributes)[0]

    def op_with_outputs(
        self, outputs: int, kind: str, *operands: Any, **attributes: Any
    ) -> list[Value]:
        inputs = ["" if x is None else self._as_value(x).name for x in operands]
        names = [self._new_name(kind) for _ in range(outputs)]
        self._nodes.append(helper.make_node(kind, inputs, names, names[0], **attributes))
        return [Value(self, name) for name in names]

    def stack(self, times: Value, step: Callable[[Value], Value], dtype: int) -> Value:
        """The results of `step(0)`, `step(1)`..., computed one after another."""
        index, going = self._new_name("index"), self._new_name("going")
        outer, self._nodes = self._nodes, []
        still_going, result = self.op("Identity", Value(self, going)), step(Value(self, index))
        info = helper.make_tensor_value_info
        body = helper.make_graph(
            self._nodes,
            self._new_name("step"),
            [info(index, INT, []), info(going, BOOL, [])],
            [info(still_going.name, BOOL, []), info(result.name, dtype, None)],
        )
        self._nodes = outer
        return self.op("Loop", times.op("Squeeze"), None, body=body)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays.values())

    def model(self, outputs: Mapping[str, Output], metadata: Mapping[str, str]) -> onnx.ModelProto:
        renamings = [helper.make_node("Identity", [x.value.name], [k]) for k, x in outputs.items()]
        described = [helper.make_tensor_value_info(k, x.dtype, x.shape) for k, x in outputs.items()]
        model = helper.make_model(
            helper.make_graph(self._nodes + renamings, "swin_dense", self._inputs, described),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
            producer_name="swin-dense",
            producer_version=__version__,
        )
        for name, array in self._arrays.items():
            model.graph.initializer.append(numpy_helper.from_array(array, name))
        helper.set_model_props(model, dict(metadata))
        return model

    def _as_value(self, x: Any) -> Value:
        if isinstance(x, Value):
            return x
        if isinstance(x, list | tuple) and any(isinstance(item, Value) for item in x):
            return concat(
                [item if isinstance(item, Value) else self.constant([item]) for item in x]
            )
        return self.constant(x)

    def _new_name(self, kind: str) -> str:
        return f"{kind}_{next(self._numbers)}"
