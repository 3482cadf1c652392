"""The vocabulary of CUDA kernels: inline PTX, and stand-ins for Numba's simulator."""
