"""The inner loop as one launch of a Pallas kernel, with each working set on one multiprocessor.

It is the loop of `core.inner`. Only the reading and writing of a single element differs, because
the vectors are spread over the registers of 128 threads.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxsmo.core.extrapolation import Position
from jaxsmo.core.inner import Goal, Matrix, descend
from jaxsmo.core.loops import Vectors, Window
from jaxsmo.core.update import Row
from jaxsmo.qp.problem import DualProblem

_THREADS = 128
# A thread loads at most this many neighbouring elements at once.
_VECTOR = 4


class _Registers(Vectors):
    """The vectors of one `block`, in registers. `shared` is memory for one vector of each dtype."""

    def __init__(self, block: Array, size: int, shared: dict[str, Any]) -> None:
        self.block, self._size, self._shared = block, size, shared
        self._copied: dict[str, Array] = {}
        self._layout = plgpu.Layout.WG_STRIDED(
            (size,), vec_size=np.gcd(_VECTOR, size // _THREADS).item()
        )
        self._index = self.index(Window(), np.zeros(size, np.int32))
        self._constants: list[tuple[Array, Any]] = []

    def load(self, reference: Any) -> Array:
        vector: Array = plgpu.load(reference, layout=self._layout, optimized=False)
        return vector

    def constant(self, reference: Any) -> Array:
        """Load the block's vector from a batch. Its elements can then be read from memory."""
        vector = self.load(reference.at[self.block])
        self._constants.append((vector, reference))
        return vector

    def index(self, window: Window, like: Any) -> Array:
        index = plgpu.broadcasted_iota(jnp.int32, (self._size,), 0, layout=self._layout)
        return index.astype(f"int{8 * like.dtype.itemsize}")

    def read(self, vector: Array, index: Array) -> Array:
        for constant, reference in self._constants:
            if constant is vector:
                element: Array = reference[self.block, index]
                return element
        # Only one thread holds the element, so the vector goes through shared memory.
        shared = self._shared[name := vector.dtype.name]
        if self._copied.get(name) is not vector:
            shared[...], self._copied[name] = vector, vector
        return jnp.asarray(shared[index])

    def put(self, vector: Array, index: Array, value: Array) -> Array:
        return jnp.where(self._index == index, value, vector)

    def for_all(self, flag: Array) -> Array:
        return self._index < jnp.where(flag, np.int32(self._size), np.int32(0))

    def once(self, *scalars: Array) -> Sequence[Array]:
        return scalars


class _Square(Matrix):
    """Values in the card's memory. `rows` is their (L, q, q) reference and the `_Registers`."""

    def row(self, row_cache: Any, i: Array) -> Row:
        K, registers = self.rows
        values = registers.load(K.at[registers.block, i])
        return lambda window: (
            values if window.first is None else K[registers.block, i, window.first]
        )


def launch(
    K: Array, problem: DualProblem, errors: Array, goal: Goal, *, interpret: Any = False
) -> tuple[Array, Array]:
    """Solve a batch of working sets, whose size is a multiple of 128; return β and the steps."""
    (count, size), has_two = errors.shape, problem.groups.shape[1] > 1

    def kernel(K: Any, *references: Any, **shared: Any) -> None:
        diagonal, lower, upper, first, start, errors, numbers, max_steps, beta, steps = references
        block = lax.axis_index("block")
        registers = _Registers(block, size, shared)
        groups = (
            [registers.constant(first), registers.load(first.at[block]) ^ 1] if has_two else [None]
        )
        floor, *scaled = (numbers[block, k] for k in range(numbers.shape[1]))
        tol, unit, *margin = scaled or (None, None)
        lower, upper = registers.constant(lower), registers.constant(upper)
        own = DualProblem(None, lower, upper, None, groups, None, unit, margin)
        position = Position(registers.load(start.at[block]), registers.load(errors.at[block]))
        matrix = _Square((K, registers), registers.constant(diagonal))
        end = descend(matrix, own, Goal(tol, floor, max_steps[block]), position, registers)
        beta[block, :], steps[block] = end.beta, end.steps

    call = plgpu.kernel(
        kernel,
        out_type=jax.eval_shape(lambda: (problem.start, goal.max_steps)),
        scratch_types={x.dtype.name: plgpu.SMEM((size,), x.dtype) for x in (problem.start, errors)},
        grid=(count,),
        grid_names=("block",),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
        interpret=interpret,
    )
    diagonal, first = K.diagonal(axis1=1, axis2=2), problem.groups[:, 0].astype(jnp.int32)
    vectors = diagonal, problem.lower, problem.upper, first, problem.start, errors
    scaled = [] if goal.tol is None else [goal.tol, problem.unit, problem.margin_weights]
    numbers = jnp.column_stack([goal.floor, *scaled]).astype(errors.dtype)
    # Traced outside its operands' mesh, the kernel would reshard constants, which Mosaic cannot do.
    operands, mesh = (K, *vectors, numbers, goal.max_steps), jax.sharding.get_abstract_mesh()
    for operand in operands:
        mesh = jax.typeof(operand).sharding.mesh if mesh.empty else mesh
    with jax.sharding.use_abstract_mesh(mesh):
        ends: tuple[Array, Array] = call(*operands)
    return ends
