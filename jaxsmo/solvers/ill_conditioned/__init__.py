"""How the block driver notices slow convergence, and its remedies for it."""
