"""NVIDIA cards that are only described, for which XLA's real GPU compiler runs all the same."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding

from jaxsmo.runtime.backend import AXIS, COPIED

MULTIPROCESSORS = 132
# JAX takes three quarters of a card's 80 GB as its pool.
POOL_BYTES = 60 * 10**9
# CUB's radix sort cannot be compiled without a card, so large sorts keep XLA's sorting network.
OPTIONS: dict[str, Any] = {"xla_gpu_enable_cub_radix_sort": False}

# Every card gets an H100's sizes. Its capability alone decides which code is legal.
_DESCRIPTION = """
platform_name: "CUDA"
device_description_str: "{name}"
dnn_version_info {{ major: 9 minor: 10 }}
gpu_device_info {{
  name: "{name}"
  cuda_compute_capability {{ major: {major} minor: {minor} feature_extension: {features} }}
  core_count: {multiprocessors}
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  device_memory_size: 84942979072
  memory_bandwidth: 3352320000000
  l2_cache_size: 52428800
  shared_memory_per_core: 233472
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  registers_per_core_limit: 65536
  registers_per_block_limit: 65536
  threads_per_warp: 32
  threads_per_core_limit: 2048
  threads_per_block_limit: 1024
  thread_dim_limit_x: 1024
  thread_dim_limit_y: 1024
  thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  driver_version: "13.0.0"
  runtime_version: "13.0.0"
  compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.10.0"
  cub_version: "3.1.2"
}}
"""


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]


H100 = Card("NVIDIA H100 80GB HBM3", (9, 0))
A100 = Card("NVIDIA A100-SXM4-80GB", (8, 0))
T4 = Card("Tesla T4", (7, 5))


@functools.cache
def mesh_of(card: Card, count: int = 1) -> Mesh:
    """Return a mesh of so many described cards, which needs JAX's CUDA plugin."""
    major, minor = card.capability
    description = _DESCRIPTION.format(
        name=card.name,
        major=major,
        minor=minor,
        features="ACCELERATED_FEATURES" if major >= 9 else "NONE",
        multiprocessors=MULTIPROCESSORS,
    )
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=description, topology=f"1x1x{count}"
    )
    return Mesh(np.array(topology.devices), (AXIS,))


def placed(arguments: Any, mesh: Mesh) -> Any:
    """Return the shapes of some arrays on the cards of `mesh`, split as they are now."""

    def shape(array: Any) -> Any:
        kind = array if isinstance(array, jax.ShapeDtypeStruct) else jax.typeof(array)
        sharding = NamedSharding(mesh, getattr(getattr(array, "sharding", None), "spec", COPIED))
        return jax.ShapeDtypeStruct(  # type: ignore[no-untyped-call]
            kind.shape, kind.dtype, sharding=sharding, weak_type=kind.weak_type
        )

    return jax.tree.map(shape, arguments)
