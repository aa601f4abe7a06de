"""Sets aside the checks that a caller has turned on in JAX for their own code."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import jax

# Our programs broadcast, mix dtypes, take host arrays, and hold infinities and NaN on purpose.
# Their loops would take hours without `jit`.
_STANDARD: tuple[tuple[Any, Any], ...] = (
    (jax.numpy_rank_promotion, "allow"),
    (jax.numpy_dtype_promotion, "standard"),
    (jax.transfer_guard_host_to_device, "allow"),
    (jax.transfer_guard_device_to_device, "allow"),
    (jax.transfer_guard_device_to_host, "allow"),
    (jax.debug_nans, False),
    (jax.debug_infs, False),
)


@contextmanager
def standard_settings() -> Iterator[None]:
    """Use JAX's default for each of those settings, in this thread and for the moment."""
    with ExitStack() as stack:
        for setting, standard in _STANDARD:
            if setting.value not in (standard, None):
                stack.enter_context(setting(standard))
        if jax.config.jax_disable_jit:
            stack.enter_context(jax.disable_jit(False))
        yield


def without_mesh() -> AbstractContextManager[Any]:
    """Leave the caller's mesh of devices, which would shard our arrays, for the moment."""
    return nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(None)
