"""Other libraries' arrays: NumPy, torch, CuPy, Numba, Dask and any with DLPack."""
