"""What an engine must get right before its time counts."""

import numpy as np

from support import INT8_TOLERANCE, TOLERANCES, relative_error, rounded_as_q8_0

TIES = 1.01  # a value halfway between two levels may round the other way in float32


def _product(x, rows):
    return np.einsum("mk,nk->mn", x, rows, dtype=np.float64)  # BLAS would leave threads spinning


def check_product(engine, result, x, rows, activations=None) -> None:
    """`result` is `x @ w.T` in float64, where `w` repeats the engine's own dequantized `rows`."""
    error = relative_error(result, np.tile(_product(x, rows), result.shape[1] // len(rows)))
    tolerance = INT8_TOLERANCE if activations == "int8" else TOLERANCES["float32"]
    assert error < tolerance, f"{engine} is wrong by {error:.2g}"


def row_error(got, exact) -> float:
    """The root mean square of each row's relative error, so that no huge row hides the rest."""
    errors, sizes = (np.linalg.norm(rows, axis=1) for rows in (got - exact, exact))
    return float(np.sqrt(np.mean((errors / sizes) ** 2)))


def checked_int8_error(engine, result, x, rows) -> float:
    """Like `check_product`, for any `x`. Gives the `row_error`.

    Ours must be as exact as a scale for every 32 values. A peer may have one for 256.
    """
    block, slack = (32, TIES) if "tilequant" in engine else (256, 2)
    exact, rounded = _product(x, rows), _product(rounded_as_q8_0(x, block), rows)
    error = row_error(result, np.tile(exact, result.shape[1] // len(rows)))
    assert error < slack * row_error(rounded, exact), f"{engine} is wrong by {error:.2g}"
    return error
