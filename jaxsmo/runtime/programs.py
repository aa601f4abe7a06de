"""Keeps compiled programs: for good, or for as long as the user's function in them is in use."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax

from jaxsmo.kernels import Function, parts


class Programs(dict[Hashable, Callable[..., Any]]):
    """Jitted functions. JAX frees what it has compiled for one when the function itself goes."""


_SHARED = Programs()
# The keys are the `id`s of users' functions. Whoever holds the programs keeps the function alive.
_OF_FUNCTIONS: weakref.WeakValueDictionary[int, Programs] = weakref.WeakValueDictionary()


def hold_programs(kernel: Any) -> object:
    """Return an object whose end frees the programs that are compiled for a `Function` kernel.

    Every fit traces such a kernel anew, so its programs would otherwise pile up.
    """
    functions = [part.function for part in parts(kernel) if isinstance(part, Function)]
    return [(f, _OF_FUNCTIONS.setdefault(id(f), Programs())) for f in functions]


def programs_for(arguments: tuple[Any, ...]) -> Programs:
    """Return the place for a program that takes these arguments."""
    if _OF_FUNCTIONS:
        for leaf in jax.tree.leaves(arguments, lambda node: isinstance(node, Function)):
            if isinstance(leaf, Function):
                return _OF_FUNCTIONS.get(id(leaf.function), _SHARED)
    return _SHARED
