"""Runs the inner loop on a batch of working sets, each with its own square of kernel values."""

import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxsmo._util.arrays import AnyArray
from jaxsmo.core.extrapolation import Position
from jaxsmo.core.inner import Goal, Matrix, descend
from jaxsmo.core.loops import Paired, Vectors, at, each, into_one_batch
from jaxsmo.qp import formulations
from jaxsmo.qp.problem import DualProblem, stack

# The inner loop is tested after every step, or after every run of steps, or is one GPU kernel.
type Inner = Literal["tested", "counted", "launched"]


class Blocks(NamedTuple):
    """L working sets of q variables, whose problems start at the current point."""

    K: AnyArray  # (L, q, q)
    problem: DualProblem
    errors: AnyArray  # (L, q)
    goal: Goal


class _Counted(Vectors):
    """Takes whole runs of steps, because an accelerator waits for the host at every loop test.

    XLA needs no test in a loop of a fixed count.
    """

    def repeat[T](
        self, body: Callable[[T], T], state: T, goes_on: Callable[[T], Array], most: int
    ) -> T:
        def guarded(_: Array, old: T) -> T:
            new: T = jax.tree.map(partial(jnp.where, goes_on(old)), body(old), old)
            return new

        end: T = lax.fori_loop(0, most, guarded, state)
        return end


def _in_xla(vectors: Vectors, blocks: Blocks) -> tuple[Array, Array]:
    def solve(K: Array, problem: DualProblem, errors: Array, goal: Goal) -> tuple[Array, Array]:
        matrix = Matrix(partial(at, K), K.diagonal())
        end = descend(matrix, problem, goal, Position(problem.start, errors), vectors)
        return end.beta, end.steps

    return each(solve)(*blocks)


@custom_vmap
def _launched(blocks: Blocks) -> tuple[Array, Array]:
    # Pallas takes long to import, and only a GPU needs it.
    from jaxsmo.engines.device.launch import launch

    return launch(*blocks)


@_launched.def_vmap
def _(count: int, is_batched: list[Any], blocks: Blocks) -> tuple[Any, Any]:
    """Put the elements of a caller's `vmap` into the same launch."""
    return into_one_batch(_launched, count, is_batched[0], blocks), (True, True)


def solve_blocks(blocks: Blocks, inner: Inner) -> tuple[Array, Array]:
    """Return the (L, q) β at which the working sets end, and their (L,) steps."""
    in_xla = partial(_in_xla, Paired() if inner == "tested" else _Counted())
    if inner != "launched":
        return in_xla(blocks)
    ends: tuple[Array, Array] = lax.platform_dependent(blocks, cuda=_launched, default=in_xla)
    return ends


def _trial() -> Blocks:
    """Return a small working set with two groups, which needs an extrapolation or two."""
    x = np.linspace(-3, 3, 256)
    y = np.where(np.sin(3 * x) + np.cos(40 * x) > 0, 1.0, -1.0)
    problem = formulations.nu_svc(y, np.ones(len(x)), 0.6)
    exact = np.exp(-((x[:, None] - x) ** 2) * 20)
    K, errors = (array[None].astype(np.float32) for array in (exact, -exact @ problem.start))
    goal = Goal(None, np.full(1, 1e-3, np.float32), np.full(1, 20_000, np.int32))
    return Blocks(K, stack([problem], 1, len(x), np.float64), errors, goal)


def pallas_agrees(device: Any) -> bool:
    """Whether the kernel compiles for an attached card, and reaches the plain loop's optimum."""
    blocks, inners = _trial(), ("launched", "counted")

    def scores(inner: Inner) -> Any:
        with jax.enable_x64(True), jax.default_device(device):
            beta, _ = jax.jit(solve_blocks, static_argnums=1)(blocks, inner)
        return np.asarray(beta)[0] @ blocks.K[0]

    try:
        # The caller may be in the middle of a trace, which a new thread does not inherit.
        with ThreadPoolExecutor(1) as pool:
            found, expected = pool.map(scores, inners)
        np.testing.assert_allclose(found, expected, atol=0.02)
    except Exception as error:  # Mosaic has no one kind of error for what it cannot do
        warnings.warn(
            f"The GPU kernel failed its check on {device.device_kind}, so a slower loop is used: "
            f"{error!r:.300}",
            stacklevel=2,
        )
        return False
    return True
