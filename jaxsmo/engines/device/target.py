"""The hardware that a program is being compiled for, and the inner loop that suits it."""

import functools
import os
import re
from typing import Any, NamedTuple

import jax

from jaxsmo.engines.device.blocks import Inner, pallas_agrees
from jaxsmo.engines.tuning import ACCELERATOR, CPU, Tuning

# Set to anything but "0", this keeps the inner loop in plain XLA on every card.
PLAIN_LOOP = "JAXSMO_PLAIN_LOOP"
# The compute capabilities that the kernel is known to compile for. Below them it aborts the process
# in LLVM.
_OLDEST, _NEWEST = 8.0, 12.0
# A card that is only described shows nothing but its name, and Mosaic then assumes a Hopper.
_HOPPERS = re.compile(r"\bG?H(20|[128]00)\b")


class Target(NamedTuple):
    tuning: Tuning
    inner: Inner


@functools.cache
def _runs_kernel(device: Any) -> bool:
    """Whether an attached card is of a known capability, and gets the plain loop's answer."""
    capability = str(getattr(device, "compute_capability", ""))
    is_known = re.fullmatch(r"\d+\.\d", capability) and _OLDEST <= float(capability) <= _NEWEST
    return bool(is_known) and pallas_agrees(device)


def target_for(platform: str, name: str) -> Target:
    """Return the target for a device, which need not be attached, by its platform and name."""
    if platform == "cpu":
        return Target(CPU, "tested")
    may_launch = platform in ("gpu", "cuda") and os.environ.get(PLAIN_LOOP, "0") in ("", "0")
    if may_launch:
        attached = [device for device in jax.local_devices() if device.device_kind == name]
        may_launch = _runs_kernel(attached[0]) if attached else bool(_HOPPERS.search(name))
    return Target(ACCELERATOR, "launched" if may_launch else "counted")


def traced_target(arguments: Any) -> Target:
    """Return the target of the program that is being traced with these arguments.

    A mesh names it, whether the arguments' or the context's. Otherwise it is the device of a
    concrete argument, or JAX's default. A program that runs elsewhere after all is still right.
    """
    arrays = [leaf for leaf in jax.tree.leaves(arguments) if isinstance(leaf, jax.Array)]
    meshes = [jax.typeof(array).sharding.mesh for array in arrays]
    for mesh in (*meshes, jax.sharding.get_abstract_mesh()):
        if (described := mesh.abstract_device) is not None:
            return target_for(described.platform, described.device_kind)
    placed = [array for array in arrays if not isinstance(array, jax.core.Tracer)]
    device = next(iter(placed[0].devices())) if placed else jax.default_device.value
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    return target_for(device.platform, device.device_kind)
