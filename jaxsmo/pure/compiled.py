"""Keeps the pure functions' compiled programs, but not those of every function ever passed."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxsmo.kernels import Function, parts
from jaxsmo.pure.kernels import Closed
from jaxsmo.runtime.xla import cpu_options

# A new lambda in each call is a new kernel, so only the programs of so many recent ones are kept.
_RECENT_KERNELS = 8


def _jitted(function: Callable[..., Any], static: int, has_options: bool, _: Any = ()) -> Any:
    # JAX frees what it has compiled for the new partial when that goes.
    own = functools.wraps(function)(functools.partial(function))
    options = cpu_options() if has_options else None
    return jax.jit(own, static_argnums=tuple(range(static)), compiler_options=options)


_for_formulas = functools.cache(_jitted)
_for_functions = functools.lru_cache(_RECENT_KERNELS)(_jitted)


def compiled(
    function: Callable[..., Any], kernel: Any, *, static: int = 0, has_options: bool = False
) -> Any:
    """Return `function` jitted for this kind of `kernel`, with its first arguments `static`."""
    users = [part for part in parts(kernel) if isinstance(part, Function | Closed)]
    if not users:
        return _for_formulas(function, static, has_options)
    return _for_functions(function, static, has_options, jax.tree.structure(users))
