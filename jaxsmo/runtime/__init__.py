"""How JAX programs are compiled, kept and run: devices, their memory, and every XLA flag."""
