"""The hardware and the software, and the rates that the floor of a case is reckoned from."""

import datetime
import functools
import importlib.metadata
import os
import platform
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from joblib import cpu_count
from threadpoolctl import threadpool_info  # type: ignore[import-untyped]

import jaxsmo

_PACKAGES = {"jax", "jaxlib", "numpy", "scipy", "scikit-learn", "scikit-learn-intelex"}
# The shapes of tile tried. A CPU's stay in its cache; an accelerator's must hide its launches.
_CPU_TILES, _ACCELERATOR_TILES = ((256, 2048), (1024, 2048)), ((8192, 8192), (16384, 16384))
_TILES_PER_CALL = 16


def _fastest(call: Callable[[], Array], threads: int = 1) -> float:
    """Return the least seconds that a call takes, with `threads` of them made at once."""
    times = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(5):
            start = time.perf_counter()
            list(pool.map(lambda _: call().block_until_ready(), range(threads)))
            times.append(time.perf_counter() - start)
    return min(times) / threads


def _random(device: str, *shape: int) -> Array:
    values = np.random.default_rng(0).random(shape, np.float32) / shape[-1] ** 0.5
    return jnp.asarray(jax.device_put(values.astype(np.float32), jax.devices(device)[0]))


@jax.jit
def _expand(tiles: Array, vectors: Array) -> Array:
    kernel = jaxsmo.kernels.RBF(1.0)
    return jnp.asarray(
        jax.lax.map(lambda tile: (kernel(tile, vectors) * vectors[:, 0]).sum(1), tiles)
    )


def seconds_per_value(device: str, columns: int) -> float:
    """Measure the least cost of a float32 RBF value and its product with a weight."""
    costs = []
    for rows, count in _CPU_TILES if device == "cpu" else _ACCELERATOR_TILES:
        arguments = _random(device, _TILES_PER_CALL, rows, columns), _random(device, count, columns)
        for threads in {1, cpu_count() if device == "cpu" else 1}:
            seconds = _fastest(functools.partial(_expand, *arguments), threads)
            costs.append(seconds / (_TILES_PER_CALL * rows * count))
    return min(costs)


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", listing.read_text()) if listing.exists() else None
    return found[1] if found else platform.processor()


def describe(device: str) -> dict[str, Any]:
    """Name the hardware and the versions, and measure the device's arithmetic and its memory."""
    jaxsmo.SVC(device=device).fit([[0.0], [1.0]], [0, 1])  # says how to get a missing device
    side, length = (2048, 1 << 25) if device == "cpu" else (8192, 1 << 28)
    square, long = _random(device, side, side), _random(device, length)
    product = _fastest(lambda: jnp.matmul(square, square, precision="highest"))
    installed = {
        package.name: package.version
        for package in importlib.metadata.distributions()
        if package.name in _PACKAGES or package.name.startswith("cuml")
    }
    blas = {pool.get("architecture") for pool in threadpool_info()} - {None}
    return {
        "date": datetime.date.today().isoformat(),
        "processor": _processor(),
        "cores": cpu_count(),
        "memory_gib": os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30,
        "device": jax.devices(device)[0].device_kind,
        "float32_gflops": 2 * side**3 / product / 1e9,
        "read_gb_per_second": long.nbytes / _fastest(lambda: jnp.vdot(long, long)) / 1e9,
        "blas_kernels": sorted(blas),
        "versions": {"python": platform.python_version(), "jaxsmo": jaxsmo.__version__}
        | dict(sorted(installed.items())),
    }
