"""The measurements of `benchmark.py`. Each module's `measure` yields rows of its table."""
