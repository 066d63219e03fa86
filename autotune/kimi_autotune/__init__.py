"""Compiles, tunes and measures the kernels at a model's shapes: `python -m kimi_autotune --help`."""
