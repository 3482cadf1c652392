"""The vocabulary of CPU kernels: instruction sets, register tiles and their operations."""
