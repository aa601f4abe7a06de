"""SMO itself, in plain JAX: choose a pair, move it, and repeat."""
