"""Fitted models, multi-class coding, probabilities and the textbook call."""
