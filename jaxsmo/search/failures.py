"""Tells the failure of a fit, which a search records, from one that must end the search."""

import jax

from jaxsmo import kernels
from jaxsmo.search.candidates import Candidate


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the host or a device ran out. That says nothing about a candidate's worth."""
    is_on_device = isinstance(error, jax.errors.JaxRuntimeError) and any(
        words in str(error) for words in ("RESOURCE_EXHAUSTED", "Out of memory")
    )
    return is_on_device or isinstance(error, MemoryError)


def is_a_fits_own(error: BaseException, candidate: Candidate) -> bool:
    """Whether an error of the work that fits share may be the failure of one of them.

    A fit refuses its input with a `ValueError`, but the caller's own kernel may raise anything.
    """
    if not isinstance(error, Exception) or is_out_of_memory(error):
        return False
    kernel = candidate.model.kernel
    return isinstance(error, ValueError) or (callable(kernel) and not kernels.is_built_in(kernel))
