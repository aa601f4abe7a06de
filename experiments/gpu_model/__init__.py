"""Estimates what the benchmark's cases would cost on an H100, with no card at hand."""
