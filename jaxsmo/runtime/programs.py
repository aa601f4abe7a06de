"""Keeps programs in memory: while there is room, or while the user's function in them is in use."""

import gc
import itertools
import weakref
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxsmo.kernels import Function, parts
from jaxsmo.runtime.program import Program
from jaxsmo.runtime.xla import jitted

# Linux limits a process's memory mappings, and XLA crashes at the limit. A program for a CPU takes
# up to several hundred. Old programs are dropped once this share of the limit is in use.
_MAPPINGS_SHARE = 0.5
# So many recent programs stay in any case, which is more than one fit or search uses.
_ALWAYS_KEPT = 32


class Programs(dict[Hashable, Program]):
    """Programs by their keys. JAX frees what it has compiled for one when that goes."""


_SHARED = Programs()
# The keys are the `id`s of users' functions. Whoever holds the programs keeps the function alive.
_OF_FUNCTIONS: weakref.WeakValueDictionary[int, Programs] = weakref.WeakValueDictionary()
_CLOCK = itertools.count(1)


def hold_programs(kernel: Any) -> object:
    """Return an object whose end frees the programs that are compiled for a `Function` kernel.

    Every fit traces such a kernel anew, so its programs would otherwise pile up.
    """
    functions = [part.function for part in parts(kernel) if isinstance(part, Function)]
    return [(f, _OF_FUNCTIONS.setdefault(id(f), Programs())) for f in functions]


def _place_for(arguments: tuple[Any, ...]) -> Programs:
    if _OF_FUNCTIONS:
        for leaf in jax.tree.leaves(arguments, lambda node: isinstance(node, Function)):
            if isinstance(leaf, Function):
                return _OF_FUNCTIONS.get(id(leaf.function), _SHARED)
    return _SHARED


def _kind(leaf: Any) -> Any:
    """Return what `jit` would compile anew for. An array that JAX may move is like NumPy's."""
    if isinstance(leaf, (np.ndarray, np.generic)):
        return leaf.shape, leaf.dtype, False, None
    if (aval := getattr(leaf, "aval", None)) is None or isinstance(leaf, jax.core.Tracer):
        return type(leaf)
    return aval.shape, aval.dtype, aval.weak_type, leaf.sharding if leaf.committed else None


def _is_short_of_mappings() -> bool:
    try:
        limit = int(Path("/proc/sys/vm/max_map_count").read_bytes())
        return Path("/proc/self/maps").read_bytes().count(b"\n") > _MAPPINGS_SHARE * limit
    except OSError:  # Other systems have no such limit.
        return False


def _make_room() -> None:
    """Drop the half of the programs that were used longest ago, if mappings are running out."""
    if len(_SHARED) > _ALWAYS_KEPT and _is_short_of_mappings():
        keys = [key for key, _ in sorted(_SHARED.copy().items(), key=lambda item: item[1].last_use)]
        for key in keys[: -max(len(keys) // 2, _ALWAYS_KEPT)]:
            _SHARED.pop(key, None)
        gc.collect()  # JAX's objects refer to each other.


def program_for(
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
    static: dict[str, Any],
    device: Any,
    *,
    is_cpu: bool,
    one_core: bool,
) -> Program:
    """Return the program that runs `function` on such arguments, with `device` as the default."""
    leaves, tree = jax.tree.flatten(arguments)
    key = function, device, is_cpu, one_core, tree, *static.items(), *map(_kind, leaves)
    programs = _place_for(arguments)
    if (program := programs.get(key)) is None:
        _make_room()
        new = Program(function, lambda own: jitted(own, is_cpu, one_core, **static), key, device)
        program = programs.setdefault(key, new)
    program.last_use = next(_CLOCK)
    return program
