"""Fits as pure functions, for `jit`, `vmap` and `grad`."""
