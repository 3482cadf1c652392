"""Compiles, caches and loads CPU kernels, and runs them on a pool of threads."""
