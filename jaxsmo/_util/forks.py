"""Whether this process was forked from one in which XLA ran.

Such a child has XLA's state and none of its threads, so it would wait for them forever.
"""

import os
from contextlib import suppress
from pathlib import Path

# JAX's own way to ask takes a lock, which another of the parent's threads may have held.
from jax._src import xla_bridge

# The bit of a Linux process's flags that says it was forked and has run no new program.
_FORKED_WITHOUT_EXEC = 0x40


def _has_xla_started() -> bool:
    return bool(xla_bridge._backends)


def _was_forked_before_import() -> bool:
    """Recognise such a child by XLA's missing threads, since no hook was there to see the fork."""
    with suppress(OSError):
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        names = (path.read_bytes() for path in Path("/proc/self/task").glob("*/comm"))
        return bool(flags & _FORKED_WITHOUT_EXEC) and not any(b"XLA" in name for name in names)
    return False


_is_xla_lost = _has_xla_started() and _was_forked_before_import()


def _note_fork() -> None:
    global _is_xla_lost
    _is_xla_lost = _has_xla_started()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def is_xla_lost() -> bool:
    """Whether XLA's threads were left behind by a fork."""
    return _is_xla_lost
