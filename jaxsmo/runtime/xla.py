"""How XLA is asked to compile our programs on a CPU."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata

from jaxsmo.kernels import Kernel
from jaxsmo.kernels.termwise import SUMS_ARE_FUSED

T = TypeVar("T")

# Left alone, XLA splits each reduction into a tree of small loops and hands elementwise work to
# a library. Plain fused loops make a pair step four times as fast. They apply to our programs only.
_DISABLED = "xla_disable_hlo_passes"
_CPU_OPTIONS: dict[str, Any] = {
    _DISABLED: "tree_reduction_rewriter",
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_cpu_parallel_codegen_split_count": 1,  # small programs compile sooner in one piece
}
# The pass that spreads each loop over the cores. On short loops they spend more than they save.
_SPREADING = "cpu-parallel-task-assigner"


@functools.cache
def cpu_options() -> dict[str, Any]:
    """Return those of the tuning options that this version of XLA knows."""
    options = dict(_CPU_OPTIONS)
    while True:
        try:
            with jax.default_device(jax.local_devices(backend="cpu")[0]):
                jax.jit(lambda: (), compiler_options=options).lower().compile()
        except jax.errors.JaxRuntimeError as error:
            unknown = [name for name in options if name in str(error)]
            if not unknown:
                return {}
            del options[unknown[0]]
        else:
            return options


def _holds_kernel(argument: Any) -> bool:
    nodes = jax.tree.leaves(argument, lambda node: isinstance(node, Kernel))
    return any(isinstance(node, Kernel) for node in nodes)


def _reading_kernels(function: Callable[..., T]) -> Callable[..., T]:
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


def as_one_kernel(function: Callable[..., T]) -> Callable[..., T]:
    """Have a CPU compile `function`, loops and all, as one routine, within a `Backend`'s program.

    XLA does that by itself only for loops over a few bytes, and otherwise dispatches each operation
    from a list. Such a routine can hold no sort, scatter or library call, so no matrix product.
    """

    @functools.wraps(function)
    def marked(*arguments: Any) -> T:
        if cpu_options() != _CPU_OPTIONS:  # any operation might then become a library call
            return function(*arguments)
        (first, *rest), tree = jax.tree.flatten(jax.jit(_reading_kernels(function))(*arguments))
        first = set_xla_metadata(first, xla_cpu_small_call=True, inlineable=False)  # type: ignore[no-untyped-call]
        result: T = jax.tree.unflatten(tree, [first, *rest])
        return result

    return marked


def jitted(
    function: Callable[..., T], is_cpu: bool, one_core: bool, **static: Any
) -> Callable[..., T]:
    """Return `function` under a new `jax.jit`, with its `static` keywords bound."""

    @functools.wraps(function)
    def bound(*arguments: Any) -> T:
        token = SUMS_ARE_FUSED.set(True)
        try:
            return function(*arguments, **static)
        finally:
            SUMS_ARE_FUSED.reset(token)

    options = cpu_options() if is_cpu else None
    if one_core and options and _DISABLED in options:
        options = options | {_DISABLED: f"{options[_DISABLED]},{_SPREADING}"}
    if "spare" in inspect.signature(function).parameters:  # see `Backend.spare`
        # Not `keep_unused`: JAX 0.12 then holds on to the program after its function has gone.
        return jax.jit(bound, compiler_options=options, donate_argnums=0)
    return jax.jit(bound, compiler_options=options)
