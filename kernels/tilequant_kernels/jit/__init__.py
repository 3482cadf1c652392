"""What compiling needs on any device: its thread, the cache, and Numba's private names."""
