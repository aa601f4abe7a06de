"""One program for arguments of one kind: loaded from the disk, or else compiled and stored there.

What is stored is the executable, so that a later process does not even trace the function.
"""

import copyreg
import functools
import math
import pickle
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
from jax._src import config
from jax.experimental import serialize_executable
from jax.experimental.layout import Layout

from jaxsmo.runtime import disk
from jaxsmo.runtime.identity import Foreign, identity, is_source_unchanged

# JAX links these routines while it lowers a call to one, so a loaded program would crash on them.
_LINKED_ON_LOWERING = b"lapack_"

# JAX compares this marker by identity, but pickles it as a copy. A loaded program's results would
# then have a type of their own, which a loop in the next program to be traced refuses.
copyreg.pickle(type(Layout.AUTO), lambda _: (getattr, (Layout, "AUTO")))


def _load(entry: Path, device: Any) -> Any:
    if (content := disk.read(entry)) is None:
        return None
    (executable, in_tree, out_tree), numbers = pickle.loads(content)
    known = {each.id: each for each in device.client.local_devices()}
    return serialize_executable.deserialize_and_load(
        executable, in_tree, out_tree, device.client, [known[number] for number in numbers]
    )


def _store(entry: Path, compiled: Any) -> None:
    with suppress(Exception):  # Not every back end can serialize every program.
        numbers = [device.id for device in compiled.runtime_executable().local_devices()]
        content = pickle.dumps((serialize_executable.serialize(compiled), numbers))
        if _LINKED_ON_LOWERING not in content and is_source_unchanged():
            disk.write(entry, content)


def _compile(function: Any, jit: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Compile apart from JAX's own cache, whose executables lose their code if stored again.

    It is not given this program, and holds none under this name.
    """
    renamed: Any = functools.wraps(function)(functools.partial(function))
    renamed.__name__ = f"{function.__name__}_lasting"
    with (
        config.persistent_cache_min_compile_time_secs(math.inf),
        # A traceback would name the user's files.
        config.traceback_in_locations_limit(0),
    ):
        return jit(renamed).lower(*arguments).compile()


class Program:
    """Calls `jit(function)` on arguments that are all described by `key`."""

    def __init__(
        self, function: Callable[..., Any], jit: Callable[..., Any], key: Hashable, device: Any
    ) -> None:
        self._function, self._jit, self._key, self._device = function, jit, key, device
        self._call: Callable[..., Any] | None = None
        self._lock = threading.Lock()
        self.last_use = 0

    def __call__(self, *arguments: Any) -> Any:
        if self._call is None:
            with self._lock:  # Other threads wait for this one's program.
                if self._call is None:
                    return self._first_call(arguments)
        try:
            return self._call(*arguments)
        except ValueError:
            # Unlike `jit`, an executable refuses an array that has another layout on its device.
            if not isinstance(self._call, jax.stages.Compiled):
                raise
        self._call = self._jit(self._function)
        return self._call(*arguments)

    def _first_call(self, arguments: tuple[Any, ...]) -> Any:
        entry = None
        with suppress(Foreign):
            entry = disk.entry_for(self._function.__name__, identity(self._key))
        if entry is None:
            call = self._jit(self._function)
        else:
            # Each back end has its own errors for what it cannot load, and some come only on a run.
            with suppress(Exception):
                if call := _load(entry, self._device):
                    result = jax.block_until_ready(call(*arguments))  # type: ignore[no-untyped-call]
                    self._call = call
                    return result
            call = _compile(self._function, self._jit, arguments)
            _store(entry, call)
        result, self._call = call(*arguments), call
        return result
