"""Builds ONNX nodes from arithmetic on named tensors.

Only operators whose form is the same from opset 13 on are used.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

OLDEST_OPSET = 13
# Protocol Buffers write no message of 2 GiB. The rest is left for the nodes.
LARGEST_BYTES = (1 << 31) - (1 << 24)
# A tile's widest tensor holds about this many values, so that it stays in the processor's cache.
_TILE_VALUES = 1 << 19
# A matrix product of fewer rows would spend its time reading the model, so its tile may grow to
# this many values.
_FEWEST_ROWS, _LARGEST_TILE = 128, 1 << 22


def element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


@dataclass(frozen=True)
class Tensor:
    """A value in a graph. An operand that is not a tensor becomes a constant of this dtype."""

    graph: Graph
    name: str
    dtype: Any

    def _like(self, value: Any) -> Tensor:
        return value if isinstance(value, Tensor) else self.graph.constant(value, self.dtype)

    def op(self, kind: str, *others: Any, **attributes: Any) -> Tensor:
        """Apply an operator whose operands and result all have this dtype."""
        return self.graph.node(kind, [self, *map(self._like, others)], self.dtype, **attributes)

    def test(self, kind: str, *others: Any) -> Tensor:
        """Apply an operator whose result is boolean."""
        return self.graph.node(kind, [self, *map(self._like, others)], np.bool_)

    def indexed(self, kind: str, *indices: Any, **attributes: Any) -> Tensor:
        """Apply an operator whose other operands are whole numbers: axes, sizes or places."""
        operands = [
            i if isinstance(i, Tensor) else self.graph.constant(i, np.int64) for i in indices
        ]
        return self.graph.node(kind, [self, *operands], self.dtype, **attributes)

    def __add__(self, other: Any) -> Tensor:
        return self.op("Add", other)

    def __sub__(self, other: Any) -> Tensor:
        return self.op("Sub", other)

    def __rsub__(self, other: Any) -> Tensor:
        return self._like(other) - self

    def __mul__(self, other: Any) -> Tensor:
        return self.op("Mul", other)

    def __truediv__(self, other: Any) -> Tensor:
        return self.op("Div", other)

    def __matmul__(self, other: Any) -> Tensor:
        return self.op("MatMul", other)

    def __neg__(self) -> Tensor:
        return self.op("Neg")

    def __abs__(self) -> Tensor:
        return self.op("Abs")

    def cast(self, dtype: Any) -> Tensor:
        return self if np.dtype(dtype) == self.dtype else self.always_cast(dtype)

    def always_cast(self, dtype: Any) -> Tensor:
        return self.graph.node("Cast", [self], dtype, to=element_type(dtype))

    def take(self, places: Any, axis: int = 1) -> Tensor:
        return self.indexed("Gather", places, axis=axis)

    def sum(self, axis: int = 1) -> Tensor:
        """Add along an axis, which stays with length one."""
        return self.indexed("ReduceSum", [axis])

    def argmax(self) -> Tensor:
        """Return the (n, 1) place of each row's first largest value."""
        return self.graph.node("ArgMax", [self], np.int64, axis=1)

    def extended(self, columns: int, value: float = 0.0, rank: int = 2) -> Tensor:
        """Add `columns` of a value at the end of the last axis. A negative count cuts some off."""
        if not columns:
            return self
        return self.op(
            "Pad", self.graph.constant([0] * (2 * rank - 1) + [columns], np.int64), value
        )

    def split(self, sizes: Sequence[int]) -> list[Tensor]:
        """Cut a matrix into blocks with these numbers of columns."""
        if len(sizes) == 1:
            return [self]
        operands = [self, self.graph.constant(sizes, np.int64)]
        return self.graph.nodes_of("Split", operands, [self.dtype] * len(sizes), axis=1)

    def replaced(self, condition: Tensor, value: Any) -> Tensor:
        """Return `value` where the condition holds, and this tensor elsewhere."""
        return self.graph.node("Where", [condition, self._like(value), self], self.dtype)

    def refusing(self, is_wrong: Tensor, message: str) -> Tensor:
        """Return this tensor, or have the runtime fail with a message if a scalar condition holds.

        ONNX has no assertion. An index out of range is an error, which quotes the node's name.
        """
        zero, name = self._like([0]), f"{message} ({self.name})"
        return self + zero.indexed("Gather", is_wrong.cast(np.int64), name=name)


def joined(blocks: Sequence[Tensor], axis: int = 1) -> Tensor:
    return blocks[0].op("Concat", *blocks[1:], axis=axis) if len(blocks) > 1 else blocks[0]


class Graph:
    """Nodes and constants whose names start with `prefix`, in a model that has `size` bytes."""

    def __init__(self, prefix: str, size: int = 0) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self._names = (f"{prefix}.{number}" for number in itertools.count())
        self._size, self._height = size, _TILE_VALUES

    def check_room(self, size: int) -> None:
        """Raise if so many more bytes would not fit, before any memory is spent on them."""
        if self._size + size > LARGEST_BYTES:
            raise ValueError(
                f"This model takes at least {(self._size + size) / 2**30:.1f} GiB in ONNX, where "
                "the limit for a file is 2 GiB. Use fewer vectors or columns."
            )

    def constant(self, value: Any, dtype: Any = np.float64) -> Tensor:
        size = math.prod(np.shape(value)) * np.dtype(dtype).itemsize
        self.check_room(size)
        self._size += size
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), next(self._names)))
        return Tensor(self, self.constants[-1].name, np.dtype(dtype))

    def nodes_of(
        self, kind: str, operands: Sequence[Tensor], dtypes: Sequence[Any], **attributes: Any
    ) -> list[Tensor]:
        """Add a node that has a result for each of the dtypes."""
        results = [Tensor(self, next(self._names), np.dtype(dtype)) for dtype in dtypes]
        inputs, outputs = ([tensor.name for tensor in side] for side in (operands, results))
        attributes.setdefault("name", outputs[0])
        self.nodes.append(helper.make_node(kind, inputs, outputs, **attributes))
        return results

    def node(self, kind: str, operands: Sequence[Tensor], dtype: Any, **attributes: Any) -> Tensor:
        return self.nodes_of(kind, operands, [dtype], **attributes)[0]

    def holds(self, values: int, *, is_product: bool = False) -> None:
        """Note that a tile holds so many values for each of its rows."""
        fewest = min(_FEWEST_ROWS, _LARGEST_TILE // values) if is_product else 1
        self._height = min(self._height, max(_TILE_VALUES // values, fewest, 1))

    def _tiles(self, rows: Tensor, count: Tensor) -> Tensor:
        """Stack the rows in tiles of one height. The last tile repeats the last row."""
        tiles = ((count + (self._height - 1)) / self._height).op("Max", 1)
        height, zero = (count + tiles - 1) / tiles, self.constant(0, np.int64)
        starts = (zero.op("Range", tiles, 1) * height).indexed("Unsqueeze", [1])
        return rows.take((starts + zero.op("Range", height, 1)).op("Min", count - 1), axis=0)

    def in_tiles(self, rows: Tensor, function: Callable[[Tensor], list[Tensor]]) -> list[Tensor]:
        """Apply a function from rows to matrices to a few rows at a time, which bounds the memory.

        The function says through `holds` how much a row takes.
        """
        outer, self.nodes = self.nodes, []
        tile = Tensor(self, next(self._names), rows.dtype)
        results = function(tile)
        distinct = list(dict.fromkeys(results))
        inputs, outputs = (
            [helper.make_tensor_value_info(t.name, element_type(t.dtype), [None] * 2) for t in side]
            for side in ([tile], distinct)
        )
        body, self.nodes = helper.make_graph(self.nodes, next(self._names), inputs, outputs), outer
        count = self.node("Shape", [rows], np.int64).take(0, axis=0)
        dtypes = [result.dtype for result in distinct]
        stacks = self.nodes_of(
            "Scan", [self._tiles(rows, count)], dtypes, body=body, num_scan_inputs=1
        )
        stop = count.indexed("Unsqueeze", [0])
        whole = [stack.op("Flatten", axis=2).indexed("Slice", [0], stop) for stack in stacks]
        return [whole[distinct.index(result)] for result in results]
