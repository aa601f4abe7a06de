"""`jax.jit` for tiny problems, nearly all of whose cost would be the compiler's optimisation."""

import jax

_OPTIONS = {"xla_backend_optimization_level": 0}


def quick_jit(function):
    return jax.jit(function, compiler_options=_OPTIONS)
