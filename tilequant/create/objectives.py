"""Checks what a search is to minimise: errors weighed by `importance`, or by a `hessian`."""

from typing import Any

import numpy as np

from tilequant.core import hardware
from tilequant.interop import host_arrays
from tilequant_kernels.codec.encode.couplings import Couplings
from tilequant_kernels.jit.compiler_thread import imported

_ADVICE = "Give X.T @ X for sample inputs X, summed in float32 or float64."


def searching(op: str, option: str, method: Any) -> str:
    if method is not None and not (isinstance(method, str) and method == "search"):
        raise ValueError(f"{op}: {option} guides a search, but method is {method!r}. Leave it out.")
    return "search"


def checked_importance(importance: Any, columns: int) -> np.ndarray:
    given = _on_the_host("importance", importance)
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


def checked_hessian(hessian: Any, columns: int) -> Couplings | None:
    """Zeros, as from no samples, give None."""
    if isinstance(hessian, Couplings):  # which matrices with the same inputs share
        return hessian
    given = _on_the_host("hessian", hessian)
    if given.shape != (columns, columns) or not np.can_cast(given.dtype, float):
        raise ValueError(
            f"quantize: hessian needs real numbers of shape {(columns, columns)}, but is "
            f"{given.dtype} of shape {given.shape}. {_ADVICE}"
        )
    halves = given.astype(float)
    if not np.isfinite(halves).all():
        raise ValueError(f"quantize: hessian must be finite, but has NaN or infinity. {_ADVICE}")
    if not halves.any():
        return None
    halves /= 2
    symmetric = halves + halves.T  # which weighs every error as the given one does
    refusal = ValueError(f"quantize: hessian is not positive semidefinite. {_ADVICE}")
    if symmetric.diagonal().min() < 0 or not symmetric.diagonal().any():
        raise refusal
    try:
        return Couplings(symmetric)
    except np.linalg.LinAlgError:
        raise refusal from None


def _on_the_host(what: str, given: Any) -> np.ndarray:
    """Statistics are summed where the inputs are, and searches run on the CPU."""
    if not host_arrays.is_on_gpu(given):
        return host_arrays.as_numpy("quantize", what, given)
    gpu_arrays = imported("tilequant.interop.gpu_arrays")
    view = (library := gpu_arrays.library_of(given)).view("quantize", what, given)
    device = hardware.present("quantize", view.device or "cuda").name
    return gpu_arrays.to_host(view, device, library.stream(given) or 0)
