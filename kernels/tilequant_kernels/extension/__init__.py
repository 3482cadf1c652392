"""The Numba extension behind `tilequant.jit`: the code that joins a user's own functions."""
