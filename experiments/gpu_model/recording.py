"""Records what a call asks of the card, and plays the answers back to time the host alone."""

import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from experiments.gpu_model.costs import Cost
from experiments.gpu_model.pretence import pretending, run_here
from experiments.gpu_model.program import Place, Program, signature
from jaxsmo.runtime.backend import Backend
from jaxsmo.runtime.xla import jitted

_PROGRAMS: dict[Hashable, Program] = {}
_LINK = Place("the link")


def _host_bytes(tree: Any) -> int:
    leaves = jax.tree.leaves(tree)
    return sum(np.asarray(leaf).nbytes for leaf in leaves if not isinstance(leaf, jax.Array))


def _zeros(*, shape: Any, dtype: Any) -> jax.Array:
    return jnp.full(shape, 0, dtype)


def _nothing(*arguments: Any, results: int) -> list[jax.Array]:
    return [jnp.int32(number) for number in range(results)]


class Recording:
    """The `costs` of one call on the card, apart from the host's time."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self.costs: defaultdict[Place, Cost] = defaultdict(Cost)
        self._call, self._seconds = call, 0.0
        # Each program's results in turn, as their tree and a cell for each array, and their cost.
        self._tape: defaultdict[Hashable, deque[tuple[Any, list[Any], float]]] = defaultdict(deque)
        # An array that the host never reads is played back as any other of its shape.
        self._alike: dict[Hashable, list[Any]] = {}
        self._unread: dict[int, tuple[weakref.ref[Any], list[Any], int]] = {}
        self._lock = threading.Lock()
        with self._on_card(self._record), self._watching_link():
            call()

    @contextmanager
    def _on_card(self, runner: Any) -> Iterator[None]:
        """Give the programs to `runner`. The library paces itself by the card's time, not ours."""
        zeros, self._seconds = jnp.zeros, 0.0

        def allocate(shape: Any, dtype: Any = None, *, device: Any = None, **rest: Any) -> Any:
            if device is None:
                return zeros(shape, dtype, **rest)
            return Backend((device,), "gpu").run(_zeros, shape=shape, dtype=dtype)

        with (
            pretending(runner),
            mock.patch.object(time, "monotonic", lambda: self._seconds),
            mock.patch.object(jnp, "zeros", allocate),
        ):
            yield

    def _record(self, backend: Backend, function: Any, arguments: Any, static: Any) -> Any:
        key = signature(function, arguments, static)
        with self._lock, backend.scope():
            if key not in _PROGRAMS:
                program = jitted(function, False, False, **static)
                _PROGRAMS[key] = Program(function.__name__, program, arguments)
            result, costs = _PROGRAMS[key](*arguments)
            for place, cost in costs.items():
                self.costs[place].add(cost)
            self.costs[_LINK]["bytes_up"] += _host_bytes(arguments)
            leaves, tree = jax.tree.flatten(result)
            cells = [self._alike.setdefault((own.shape, own.dtype), [own]) for own in leaves]
            for number, leaf in enumerate(leaves):
                self._unread[id(leaf)] = weakref.ref(leaf), cells, number
            seconds = sum(cost.seconds for cost in costs.values())
            self._tape[key].append((tree, cells, seconds))
            self._seconds += seconds
        return result

    def _read(self, *arrays: Any) -> None:
        """Count one wait for those of the card's arrays that the host has no copy of yet."""
        has_waited = False
        for array in arrays:
            found = self._unread.pop(id(array), None)
            if found and id(found[0]()) == id(array):
                _, cells, number = found
                cells[number], has_waited = [array], True
                self.costs[_LINK]["bytes_down"] += array.nbytes
        self.costs[_LINK]["waits"] += has_waited

    def _put(self, put: Any) -> Any:
        def counting(tree: Any, *rest: Any, **options: Any) -> Any:
            self.costs[_LINK]["bytes_up"] += _host_bytes(tree)
            moved = put(tree, *rest, **options)
            for leaf in jax.tree.leaves(moved):
                self._unread.setdefault(id(leaf), (weakref.ref(leaf), [None], 0))
            return moved

        return counting

    def _get(self, get: Any, *, takes_trees: bool = False) -> Any:
        def counting(source: Any, *rest: Any, **options: Any) -> Any:
            self._read(*jax.tree.leaves(source) if takes_trees else [source])
            return get(source, *rest, **options)

        return counting

    @contextmanager
    def _watching_link(self) -> Iterator[None]:
        # NumPy reads a CPU's array without telling JAX, so its conversions are watched too.
        array: Any = type(jax.device_put(0))
        watched = [
            (jax, "device_put", self._put(jax.device_put)),
            (jax, "device_get", self._get(jax.device_get, takes_trees=True)),
            (array, "_value", property(self._get(array._value.fget))),
            *((np, name, self._get(getattr(np, name))) for name in ("array", "asarray")),
        ]
        with ExitStack() as stack:
            for patch in watched:
                stack.enter_context(mock.patch.object(*patch))
            yield

    def host_seconds(self) -> float:
        """Repeat the call with the card's answers at hand, and return the processor time."""
        tape = {key: deque(results) for key, results in self._tape.items()}

        def play(backend: Backend, function: Any, arguments: Any, static: Any) -> Any:
            tree, cells, seconds = tape[signature(function, arguments, static)].popleft()
            # An empty program leaves the cost of dispatching one with these arguments.
            run_here(backend, _nothing, *arguments, results=len(cells))
            self._seconds += seconds
            return jax.tree.unflatten(tree, [array for (array,) in cells])

        # Idle BLAS threads spin, which would count as work.
        with self._on_card(play), threadpool_limits(1):
            start = time.process_time()
            self._call()
            seconds = time.process_time() - start
        if any(tape.values()):
            raise RuntimeError("The call took another course when it was repeated.")
        return seconds
