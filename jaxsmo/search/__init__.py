"""Choosing hyperparameters: batched grids and cross-validation, and tuning by gradient."""
