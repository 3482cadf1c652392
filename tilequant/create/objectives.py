"""Checks what a search is to minimise: errors weighed by `importance`, or by a `hessian`."""

from typing import Any

import numpy as np

from tilequant.interop import host_arrays
from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.jit.compiler_thread import imported

_ADVICE = "Give X.T @ X for sample inputs X, summed in float32 or float64."


def searching(op: str, option: str, method: Any) -> str:
    if method is not None and not (isinstance(method, str) and method == "search"):
        raise ValueError(f"{op}: {option} guides a search, but method is {method!r}. Leave it out.")
    return "search"


def checked_importance(importance: Any, columns: int) -> np.ndarray:
    given = host_arrays.as_numpy("quantize", "importance", importance)
    if given.shape != (columns,) or not np.can_cast(given.dtype, float):
        raise ValueError(
            f"quantize: importance needs one number for each column, shape {(columns,)}, but is "
            f"{given.dtype} of shape {given.shape}."
        )
    weights = given.astype(float)
    if not (np.isfinite(weights).all() and (weights >= 0).all() and (weights.any() or not columns)):
        raise ValueError(
            "quantize: importance must be finite, not negative and not all zero, but runs from "
            f"{weights.min()} to {weights.max()}. The mean square of each input column suits."
        )
    return (weights / weights.max(initial=0)).astype(np.float32)


def checked_hessian(hessian: Any, scheme: Scheme, columns: int) -> tuple[np.ndarray | None, Any]:
    """The importance, and the `Feedback`. Zeros, as from no samples, give neither."""
    given = host_arrays.as_numpy("quantize", "hessian", hessian)
    if given.shape != (columns, columns) or not np.can_cast(given.dtype, float):
        raise ValueError(
            f"quantize: hessian needs real numbers of shape {(columns, columns)}, but is "
            f"{given.dtype} of shape {given.shape}. {_ADVICE}"
        )
    halves = given.astype(float)
    if not np.isfinite(halves).all():
        raise ValueError(f"quantize: hessian must be finite, but has NaN or infinity. {_ADVICE}")
    if not halves.any():
        return None, None
    halves /= 2
    symmetric = halves + halves.T  # which weighs every error as the given one does
    refusal = ValueError(f"quantize: hessian is not positive semidefinite. {_ADVICE}")
    if symmetric.diagonal().min() < 0 or not symmetric.diagonal().any():
        raise refusal
    try:
        feedback = imported("tilequant_kernels.cpu.quantize.feedback").Feedback(scheme, symmetric)
    except np.linalg.LinAlgError:
        raise refusal from None
    return checked_importance(symmetric.diagonal(), columns), feedback
