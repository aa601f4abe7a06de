"""The CPU engine: a workspace for the inner loop, threaded products and a cache of columns."""
