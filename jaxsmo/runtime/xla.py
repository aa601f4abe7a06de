"""Every flag and tag by which we ask XLA to compile our programs for a CPU.

They are internal to XLA and may go in any release. Each is therefore tried by itself, and one that
XLA refuses is left out. `tests/runtime/test_xla.py` fails when one no longer has its effect.
"""

import contextvars
import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata

from jaxsmo.kernels import Kernel
from jaxsmo.kernels.termwise import SUMS_ARE_FUSED


class Flag(NamedTuple):
    """One compiler option. It applies to our programs only, never to the whole process."""

    name: str
    value: Any


# Left alone, XLA splits each reduction into a tree of small loops. A plain loop makes a pair update
# four times as fast.
PLAIN_REDUCTIONS = Flag("xla_disable_hlo_passes", "tree_reduction_rewriter")
# Left alone, XLA hands sums and elementwise work to a library, whose calls cannot be fused. This
# leaves the library only the matrix products.
FUSED_SUMS = Flag("xla_cpu_experimental_ynn_fusion_type", "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT")
# The default is 256 bits, even on a processor that has AVX-512.
WIDE_VECTORS = Flag("xla_cpu_prefer_vector_width", 512)
# At its default level, LLVM unrolls a loop over 16 values into scalar code before it vectorises.
# The lower level slows some other programs, so only those `with_short_vectors` get it.
SHORT_VECTORS = Flag("xla_backend_optimization_level", 2)
# Spreading a short loop over the cores costs more than it saves. Only some programs ask for this.
ONE_CORE = Flag("xla_disable_hlo_passes", "cpu-parallel-task-assigner")
# These tags on a call have XLA compile it as one routine: see `as_one_routine`.
ONE_KERNEL_TAGS = {"xla_cpu_small_call": True, "inlineable": False}

# Whether the program that is being traced may hold such a routine.
_MAY_TAG = contextvars.ContextVar("may_tag", default=False)


@functools.cache
def is_accepted(flag: Flag) -> bool:
    """Whether this version of XLA takes the flag. If it does not, warn once."""
    try:
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            jax.jit(lambda: (), compiler_options={flag.name: flag.value}).lower().compile()
    except jax.errors.JaxRuntimeError:
        warnings.warn(
            f"JAX {jax.__version__} does not take the option {flag.name}, so fits on a CPU will "
            "be slower. Their results stay right.",
            stacklevel=1,
        )
        return False
    return True


def cpu_options(*, one_core: bool = False, short_vectors: bool = False) -> dict[str, Any]:
    """Return the `compiler_options` for an outermost `jax.jit` on a CPU."""
    options: dict[str, Any] = {}
    flags = [PLAIN_REDUCTIONS, FUSED_SUMS, WIDE_VECTORS]
    flags += [ONE_CORE] * one_core + [SHORT_VECTORS] * short_vectors
    for name, value in filter(is_accepted, flags):
        options[name] = f"{options[name]},{value}" if name in options else value
    return options


def with_short_vectors[T](function: Callable[..., T]) -> Callable[..., T]:
    """Mark a program whose arrays are mostly one or two vector registers long."""
    vars(function)["has_short_vectors"] = True
    return function


def _holds_kernel(argument: Any) -> bool:
    nodes = jax.tree.leaves(argument, lambda node: isinstance(node, Kernel))
    return any(isinstance(node, Kernel) for node in nodes)


def _reading_kernels[T](function: Callable[..., T]) -> Callable[..., T]:
    """Make a result depend on all of each argument that holds a kernel. No value changes.

    XLA aborts the process if a routine ignores an argument, as a constant kernel ignores its rows.
    """

    @functools.wraps(function)
    def reading(*arguments: Any) -> T:
        results, tree = jax.tree.flatten(function(*arguments))
        # Reading any other argument, such as a store that was written in place, could copy it.
        held = jax.tree.leaves([argument for argument in arguments if _holds_kernel(argument)])
        if leaves := [leaf for leaf in held if leaf.size]:
            total = sum(leaf[(0,) * leaf.ndim].astype(np.float32) for leaf in leaves)
            place = int(np.argmin([result.size for result in results]))
            smallest, is_never = results[place], (total < 0) & (total > 0)
            results[place] = jax.lax.select(is_never, jax.lax.full_like(smallest, 0), smallest)
        result: T = jax.tree.unflatten(tree, results)
        return result

    return reading


def as_one_routine[T](function: Callable[..., T]) -> Callable[..., T]:
    """Have a CPU compile `function`, loops and all, as one routine, within a `jitted` program.

    XLA does that by itself only for small loops, and otherwise dispatches each operation from a
    list. The function must use every argument. It can hold no sort, scatter or library call, so no
    matrix product, and no operation so large that XLA spreads it over the cores.
    """

    @functools.wraps(function)
    def tagged(*arguments: Any) -> T:
        if not _MAY_TAG.get():
            return function(*arguments)
        (first, *rest), tree = jax.tree.flatten(jax.jit(_reading_kernels(function))(*arguments))
        first = set_xla_metadata(first, **ONE_KERNEL_TAGS)  # type: ignore[no-untyped-call]
        result: T = jax.tree.unflatten(tree, [first, *rest])
        return result

    return tagged


def jitted[T](
    function: Callable[..., T], is_cpu: bool, one_core: bool, **static: Any
) -> Callable[..., T]:
    """Return `function` under a new `jax.jit` with our options, and its `static` keywords bound."""
    # This is the one flag that anything else depends on. Without it any operation might become a
    # library call, which aborts the process if it is inside a tagged routine.
    are_sums_fused = not is_cpu or is_accepted(FUSED_SUMS)

    @functools.wraps(function)
    def bound(*arguments: Any) -> T:
        sums, tags = SUMS_ARE_FUSED.set(are_sums_fused), _MAY_TAG.set(is_cpu and are_sums_fused)
        try:
            return function(*arguments, **static)
        finally:
            SUMS_ARE_FUSED.reset(sums)
            _MAY_TAG.reset(tags)

    short_vectors = hasattr(function, "has_short_vectors")
    options = cpu_options(one_core=one_core, short_vectors=short_vectors) if is_cpu else None
    if "spare" in inspect.signature(function).parameters:  # see `Backend.spare`
        # With `keep_unused` instead, JAX 0.12 would hold the program after its function has gone.
        return jax.jit(bound, compiler_options=options, donate_argnums=0)
    return jax.jit(bound, compiler_options=options)
