"""What an engine must get right before its time counts."""

import numpy as np

from support import INT8_TOLERANCE, TOLERANCES, relative_error


def check_product(engine, result, x, rows, activations=None) -> None:
    """`result` is `x @ w.T` in float64, where `w` repeats the engine's own dequantized `rows`."""
    exact = np.einsum("mk,nk->mn", x, rows, dtype=np.float64)  # BLAS would leave threads spinning
    error = relative_error(result, np.tile(exact, result.shape[1] // len(rows)))
    tolerance = INT8_TOLERANCE if activations == "int8" else TOLERANCES["float32"]
    assert error < tolerance, f"{engine} is wrong by {error:.2g}"
