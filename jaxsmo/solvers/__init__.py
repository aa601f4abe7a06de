"""The drivers that repeat the pair update until the optimum is verified."""
