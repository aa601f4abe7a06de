"""How much memory this process may use."""

import functools
import os
from contextlib import suppress
from pathlib import Path

# Assumed where the system does not report its memory.
UNKNOWN_MEMORY = 4 << 30
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@functools.cache
def host_memory() -> int:
    """Return the bytes of host memory that this process may use."""
    if not hasattr(os, "sysconf"):
        return UNKNOWN_MEMORY
    import resource

    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limit for limit in limits if limit > 0)


def require_memory(needed: int, subject: str) -> None:
    """Raise if the `subject` of a sentence needs more bytes than the host has."""
    if needed > host_memory():
        raise ValueError(
            f"{subject} would take about {needed / 2**30:.1f} GiB, and this process may use "
            f"{host_memory() / 2**30:.1f} GiB."
        )
