"""The device engine: the whole decomposition as JAX programs that need nothing from the host."""
