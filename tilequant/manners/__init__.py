"""What NumPy, SciPy and Python ask of an array, answered without decoding all of it."""
