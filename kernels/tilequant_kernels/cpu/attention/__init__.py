"""Attention over quantized keys and values, and the kernel that appends them."""
