"""Packed weights in host memory: their layout, and the kernels that pack and unpack them."""
