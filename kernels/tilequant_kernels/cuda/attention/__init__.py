"""Attention over packed keys and values, and the kernels that append to a buffer."""
