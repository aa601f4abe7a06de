"""Makes the CPU answer to "gpu" or "tpu", so that an accelerator's code paths run without one."""

import jax
import numpy as np

from experiments.gpu_model.pretence import named_on_cpu
from jaxsmo.gram import remote
from jaxsmo.runtime.backend import Backend


def pretend(monkeypatch, platform):
    """Make `platform` JAX's default, and the holder of every JAX array. A real GPU is used."""
    if platform == jax.default_backend():
        return
    monkeypatch.setattr(Backend, "named", named_on_cpu(platform))
    monkeypatch.setattr(remote, "_HOST_PLATFORM", None)


class Tensor:
    """Another library's array on the accelerator, which NumPy cannot read."""

    def __init__(self, values):
        with jax.enable_x64(True):
            self.values = jax.device_put(np.asarray(values))
        self.shape = self.values.shape

    def __len__(self):
        return self.shape[0]

    def __getitem__(self, index):
        return Tensor(np.asarray(self.values)[index])

    def __array__(self, *_, **__):
        raise TypeError("This tensor is not on the host.")

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.values.__dlpack_device__()


def pretend_tensors(monkeypatch):
    """Have DLPack's code for the CPU pass for a card's, unless there is a real one."""
    if jax.default_backend() == "cpu":
        monkeypatch.setattr(remote, "_HOST_MEMORY", ())
