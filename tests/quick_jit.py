"""`jax.jit` for tiny problems, nearly all of whose cost would be the compiler's optimisation."""

import jax

_OPTIONS = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):
    _OPTIONS["xla_cpu_use_fusion_emitters"] = False


def quick_jit(function):
    return jax.jit(function, compiler_options=_OPTIONS)
