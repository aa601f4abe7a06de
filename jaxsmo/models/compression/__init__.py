"""Learns a short kernel expansion whose scores are near those of a long one.

`examples` scores rows with the long one, `programs` has the device's work, and `learning` runs it.
`short` predicts with the result.
"""
