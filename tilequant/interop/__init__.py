"""Other libraries' arrays: NumPy, torch, CuPy and Numba, in host or GPU memory."""
