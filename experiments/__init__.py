"""Benchmarks and studies, on jaxsmo's public API. Run one with `python -m experiments.NAME`."""
