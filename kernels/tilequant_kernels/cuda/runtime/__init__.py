"""Compiles, caches and launches CUDA kernels, and manages device memory."""
