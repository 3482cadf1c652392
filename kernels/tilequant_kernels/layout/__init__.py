"""Immutable, hashable descriptions of data and devices. They key the compiled kernels."""
