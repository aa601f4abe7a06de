"""Where programs run: the device, the settings that they need and its memory."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxsmo._util.arrays import AnyArray, aligned
from jaxsmo._util.forks import is_xla_lost
from jaxsmo._util.jax_settings import standard_settings, without_mesh
from jaxsmo._util.memory import UNKNOWN_MEMORY, host_memory
from jaxsmo._util.threads import core_count
from jaxsmo.runtime.programs import program_for
from jaxsmo.runtime.xla import cpu_options

AXIS = "devices"
SPLIT, COPIED = PartitionSpec(AXIS), PartitionSpec()  # type: ignore[no-untyped-call]

# Kernel values take the first share of the memory by default, and at most the second if the user
# names a size. An accelerator gives less, because the rows and tiles need room there too.
_HOST_CACHE_SHARES, _ACCELERATOR_CACHE_SHARES = (0.25, 1.0), (1 / 3, 0.5)
# More threads than this would only wait for the interpreter lock.
_MOST_THREADS = 8
# A CPU takes a chunk's items in turn: this many spread the cost of a call, and stop promptly. An
# accelerator takes them side by side, and this many kernel matrices of 1,000 rows are 4 GB.
_HOST_CHUNK, _ACCELERATOR_CHUNK = 64, 1024


def require_xla(work: str = "A fit") -> None:
    """Raise in a forked process whose parent had started JAX, where `work` would never return."""
    if is_xla_lost():
        raise RuntimeError(
            f"{work} needs JAX, which cannot run in a process that was forked after JAX had "
            'started. Start the process with "spawn": multiprocessing.get_context("spawn").'
        )


@contextmanager
def refusing_jax(work: str) -> Iterator[None]:
    """Run a user's code where XLA is lost. If it turns to JAX, raise as `require_xla` does."""
    try:
        # Programs are cached by this setting too, so even one that ran before needs a trace.
        with jax.no_tracing(True):
            yield
    except RuntimeError as error:
        if "no_tracing" in str(error):
            require_xla(work)
        raise


# There is one shape of spare, so this holds a bounded amount: at most 100 MB for each thread.
_SPARES: defaultdict[Any, list[AnyArray]] = defaultdict(list)


def _how_to_get(platform: Any) -> str:
    if platform == "cpu":
        return (
            "JAX has no CPU back end, which device='cpu' and a TPU's float64 work need. "
            "Add it to JAX_PLATFORMS, as in JAX_PLATFORMS=tpu,cpu."
        )
    extra = (
        '".[tpu]"' if platform == "tpu" else '".[cuda]", or ".[cuda12]" for a driver before 580,'
    )
    return (
        f"device={platform!r} was asked for, but JAX finds none. Install support for it "
        f"with pip install {extra} in the jaxsmo source folder."
    )


def is_device_set() -> bool:
    """Whether the caller has told JAX which device or platforms to use."""
    return bool(jax.default_device.value or jax.config.jax_platforms)


@dataclass(frozen=True)
class Backend:
    """JAX devices of one `platform`, with the settings that the solver's programs need.

    Only the device engine uses more than the first.
    """

    devices: tuple[Any, ...]
    platform: str

    @classmethod
    def named(cls, platform: str | None = None, count: int = 1, holder: Any = None) -> Backend:
        """Find `count` devices (-1 for all) of `platform`; `None` means JAX's default.

        The device that is the `holder` of the data goes first, unless another platform is named.
        """
        require_xla()
        is_wanted = holder is not None and platform in (None, holder.platform)
        chosen = holder if is_wanted else platform or jax.default_device.value
        first = [] if chosen is None or isinstance(chosen, str) else [chosen]
        try:
            found = jax.local_devices(backend=first[0].platform if first else chosen)
        except RuntimeError as error:
            raise ValueError(_how_to_get(chosen)) from error
        found = list(dict.fromkeys(first + found))
        if count > len(found):
            raise ValueError(
                f"n_devices={count}, but JAX finds {len(found)} of {found[0].platform}."
            )
        return cls(tuple(found if count == -1 else found[:count]), found[0].platform)

    @classmethod
    def available(cls, platform: str | None, holder: Any = None) -> Backend:
        """Like `named`, or else the default: a model trained on a GPU predicts without one."""
        try:
            return cls.named(platform, 1, holder)
        except ValueError:
            return cls.named(None, 1, holder)

    @property
    def device(self) -> Any:
        return self.devices[0]

    @property
    def is_cpu(self) -> bool:
        return self.platform == "cpu"

    @property
    def is_split(self) -> bool:
        return len(self.devices) > 1

    @property
    def has_float64(self) -> bool:
        return self.platform != "tpu"

    def only(self, device: Any) -> Backend:
        return Backend((device,), self.platform)

    def sharding(self, *, is_split: bool) -> NamedSharding:
        """Split the first axis of an array over the devices, or else give each all of it."""
        return NamedSharding(Mesh(np.array(self.devices), (AXIS,)), SPLIT if is_split else COPIED)

    @property
    def chunk_items(self) -> int:
        """How many small fits a call of a `mapped` function should be given."""
        return _HOST_CHUNK if self.is_cpu else _ACCELERATOR_CHUNK

    def mapped(self, function: Callable[..., Any]) -> Any:
        """Like `jax.jit(jax.vmap(function))`, in the way that is fastest on this device."""
        if not self.is_cpu:
            return jax.jit(jax.vmap(function))

        def in_turn(*batches: Any) -> Any:
            # Under `vmap` every item would wait for the slowest.
            return jax.lax.map(lambda item: function(*item), batches)

        return jax.jit(in_turn, compiler_options=cpu_options())

    @property
    def precise(self) -> Backend:
        """Where float64 work goes: here, or to the host if this device has none."""
        return self if self.has_float64 else Backend.named("cpu")

    @property
    def workers(self) -> int:
        """How many host threads can usefully drive this device."""
        if not self.is_cpu or self.is_split:
            return 1
        return min(core_count(), _MOST_THREADS)

    @property
    def search_threads(self) -> int:
        """How many of a search's batches to solve at once.

        One more than the `workers` keeps them busy while a thread waits for the interpreter lock.
        """
        return self.workers + (self.workers > 1)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Set JAX up for the solver, in this thread only and only for the moment."""
        require_xla()
        with (
            standard_settings(),
            without_mesh(),
            jax.enable_x64(self.has_float64),
            jax.default_device(self.device),
            jax.default_matmul_precision("highest"),
        ):
            yield

    def run[T](
        self, function: Callable[..., T], *arguments: Any, one_core: bool = False, **static: Any
    ) -> T:
        """Call `function` jitted, once compiled per shape and per value of the keywords.

        With `one_core`, a CPU's other cores are left to the caller's other threads.
        """
        program = program_for(
            function, arguments, static, self.device, is_cpu=self.is_cpu, one_core=one_core
        )
        with self.scope():
            result: T = program(*arguments)
        return result

    def spare(self, shape: tuple[int, ...], dtype: Any, *, for_host: bool = False) -> AnyArray:
        """Return an array for the host to overwrite, or a program that takes it first as `spare`.

        Such a program's result takes over its memory. Touching fresh pages costs more than
        computing most kernel values, so what is handed to `recycle` is used again.
        """
        with suppress(IndexError):
            return _SPARES[None if for_host else self.device, shape, np.dtype(dtype)].pop()
        if for_host:
            return aligned(shape, dtype)
        with self.scope():
            return jax.device_put(np.zeros(shape, dtype), may_alias=False)

    def recycle(self, array: AnyArray) -> None:
        """Give up a `spare` that will not be read again."""
        spares = _SPARES[
            self.device if isinstance(array, Array) else None, array.shape, array.dtype
        ]
        if len(spares) < self.search_threads:
            spares.append(array)

    def put[T](self, tree: T) -> T:
        """Move arrays to the device, keeping their dtype."""
        with self.scope():
            moved: T = jax.device_put(tree)
        return moved

    def memory(self) -> int:
        """Return one device's memory in bytes; a container's or process's limit counts."""
        if self.is_cpu:
            return host_memory()
        return int((self.device.memory_stats() or {}).get("bytes_limit", UNKNOWN_MEMORY))

    def cache_bytes(self, megabytes: float | None = None) -> int:
        """Return each device's budget for stored kernel values."""
        usual, most = _HOST_CACHE_SHARES if self.is_cpu else _ACCELERATOR_CACHE_SHARES
        if megabytes is None:
            return int(usual * self.memory())
        return int(min(megabytes * 2**20, most * self.memory()))


# The host's memory and cores, which are known even where JAX has no CPU back end.
HOST = Backend((), "cpu")
