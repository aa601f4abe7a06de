"""These tests need JAX's CUDA compiler but no card, and run by `make gpu-check`."""

import jax

jax.config.update("jax_platforms", "cpu")
# Programs for four cards are found by running them on four CPU devices.
jax.config.update("jax_num_cpu_devices", 4)
