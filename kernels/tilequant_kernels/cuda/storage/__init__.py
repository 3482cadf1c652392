"""Packed weights in GPU memory: their layout, and the kernels that pack and unpack them."""
