"""Fitted models, multi-class coding and the pure fit functions."""
