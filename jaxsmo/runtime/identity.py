"""Describes all that a compiled program depends on, in words that every process agrees on.

Only our own code and plain values have such a description. A program of a user's function or class
has none, so it never reaches the disk, and nor does the data that it may have captured.
"""

import dataclasses
import enum
import functools
import hashlib
import itertools
import os
import pkgutil
import platform
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import jaxlib.version
import numpy as np
from jax._src import config
from jax.sharding import Mesh, NamedSharding, Sharding
from jax.tree_util import PyTreeDef

from jaxsmo._util.threads import core_count

_PLAIN = (type(None), bool, int, float, str)
# The packages whose code is covered by the digest of our source or by a version number.
_KNOWN_PACKAGES = ("jaxsmo", "jax", "numpy", "ml_dtypes", "builtins")
# JAX's settings that reach the compiler, but not the tracer, have one of these in their names.
_COMPILER_SETTINGS = ("optimization", "memory_fitting", "xla_profile", "pgle")
# The lines of /proc/cpuinfo that tell which instructions a processor has, on x86 and on ARM.
_PROCESSOR_LINES = ("model name", "flags", "CPU part", "Features")


class Foreign(Exception):
    """A value has no description that would hold in another process."""


def _source_digest() -> str | None:
    with suppress(OSError):
        paths = sorted(Path(__file__).parents[1].rglob("*.py"))
        if paths:  # A frozen or zipped program has none.
            return hashlib.sha256(b"\0".join(path.read_bytes() for path in paths)).hexdigest()
    return None


_SOURCE = _source_digest()


def is_source_unchanged() -> bool:
    """Whether the files are as they were on import. After an upgrade, a process may mix the two."""
    return _source_digest() == _SOURCE


def _name(code: Any) -> str:
    """Name a function or class of a known package, if that name leads back to it."""
    with suppress(AttributeError, ImportError, ValueError):
        name = f"{code.__module__}:{code.__qualname__}"
        is_known = code.__module__.partition(".")[0] in _KNOWN_PACKAGES
        if is_known and pkgutil.resolve_name(name) is code:
            return name
    raise Foreign


def _contents(value: Any) -> Any:
    """Return what tells `value` from others of its class."""
    match value:
        case tuple() | list():
            return value
        case PyTreeDef():
            return value.node_data(), value.children(), value.num_leaves
        case enum.Enum():
            return (value.name,)
        case NamedSharding():
            return value.mesh, repr(value.spec), value.memory_kind
        case Sharding() if len(value.device_set) == 1:
            return *value.device_set, value.memory_kind
        case Mesh():
            return repr(value.abstract_mesh), *value.devices.flat
    if dataclasses.is_dataclass(value) and not callable(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    raise Foreign


def _described(value: Any) -> str:
    if type(value) in _PLAIN or value is type(None) or isinstance(value, np.dtype | np.generic):
        return repr(value)
    if isinstance(value, jax.Device):
        card = [getattr(value, name, None) for name in ("compute_capability", "core_count")]
        return repr((value.id, value.device_kind, value.client.platform_version, card))
    if callable(value) and not isinstance(value, Mesh):
        return _name(value)
    is_of_jax = isinstance(value, PyTreeDef | Mesh | Sharding)
    kind = type(value).__name__ if is_of_jax else _name(type(value))
    return f"{kind}({', '.join(map(_described, _contents(value)))})"


@functools.cache
def processor() -> list[str]:
    """Return lines that name the processor and its instructions."""
    with suppress(OSError), open("/proc/cpuinfo", encoding="utf-8") as lines:
        first = itertools.takewhile(str.strip, lines)
        return [line for line in first if line.startswith(_PROCESSOR_LINES)]
    # Where the instructions are not listed, only the same machine is sure to have them.
    return [platform.node()]


def identity(program: Any) -> str:
    """Describe `program`, a tuple of values, with our source, the settings and the hardware.

    Raises `Foreign` if any part of it is the user's.
    """
    if _SOURCE is None:
        raise Foreign
    versions = sys.version, jax.__version__, jaxlib.version.__version__, np.__version__
    compiler = [
        (name, value)
        for name, value in sorted(jax.config.values.items())
        if any(word in name for word in _COMPILER_SETTINGS)
    ]
    flags = [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")]
    host = sys.platform, platform.machine(), processor(), core_count()
    # The other items are the state of a caller's trace or mesh, which our programs do not see.
    tracer = [item for item in config.trace_context() if isinstance(item, (*_PLAIN, enum.Enum))]
    options = tracer, compiler, flags
    return repr((_described(program), _SOURCE, versions, options, host))
