"""The steps that a product runs inside its kernels: a norm, a function, a gate and a residual."""

import math
import weakref
from numbers import Real
from typing import Any

from tilequant.core.tensor_base import TensorBase, require_quantized
from tilequant.interop import host_arrays
from tilequant.interop.operand import Operand
from tilequant_kernels.planning.problem import FUNCTIONS

from . import shapes
from .shapes import GemmDescription

Gate = tuple[TensorBase, GemmDescription]
PAIRS = tuple | list


class FusedSteps:
    """One call's arguments. `key` has all that a prepared call assumes of them."""

    __slots__ = ("eps", "function", "gate", "gate_storage", "key", "norm", "residual")

    def __init__(self, op: str, norm: Any, function: Any, gate: Gate | None, residual: Any) -> None:
        if function is not None and not (isinstance(function, str) and function in FUNCTIONS):
            raise ValueError(
                f"{op}: there is no function {function!r}. "
                f"Use one of {', '.join(map(repr, FUNCTIONS))}."
            )
        weight, eps = (None, None) if norm is None else _weight_and_eps(op, norm)
        self.norm: Operand | None = weight
        self.residual = None if residual is None else Operand(op, "residual", residual)
        self.function, self.eps, self.gate = function, eps, gate
        # Held here, it outlasts the call. The key must not hold it, since that lives with `b`.
        self.gate_storage = gate and gate[0]._handle.laid_out()
        self.key = (
            function,
            eps,
            self.norm and self.norm.layout,
            self.residual and self.residual.layout,
            gate and (gate[1], weakref.ref(self.gate_storage)),
        )

    def require_fit(self, op: str, gemm: GemmDescription, has_bias: bool) -> None:
        if self.norm and self.norm.float_view(op).shape != (gemm.problem.k,):
            raise ValueError(
                f"{op}: the norm's weight needs one value for each column of a, shape "
                f"{(gemm.problem.k,)}, but has shape {self.norm.shape}."
            )
        if self.residual and self.residual.float_view(op).shape != gemm.result:
            raise ValueError(
                f"{op}: residual must have the result's shape, {gemm.result}, but has shape "
                f"{self.residual.shape}."
            )
        if (self.function or self.gate) and has_bias and not gemm.fuses_bias:
            raise ValueError(
                f"{op}: with a function or a gate, the bias must run along the weights' outputs. "
                "Write the product as x @ w.T, with a matrix for w."
            )

    def are_dense(self, op: str) -> bool:
        arrays = filter(None, (self.norm, self.residual))
        return all(one.view(op).is_dense(host_arrays.FLOAT32) for one in arrays)


def _weight_and_eps(op: str, norm: Any) -> tuple[Operand, float]:
    if not isinstance(norm, PAIRS) or len(norm) != 2:
        raise TypeError(f"{op}: norm is a pair, (weight, eps), but got {type(norm).__name__}.")
    weight, eps = norm
    if type(eps) is not float and not isinstance(eps, Real):  # the second test is the slower
        raise TypeError(f"{op}: the norm's eps must be a number, but got {type(eps).__name__}.")
    if not 0 <= float(eps) < math.inf:
        raise ValueError(f"{op}: the norm's eps must be finite and not negative, but is {eps}.")
    return Operand(op, "the norm's weight", weight), float(eps)


def checked_gate(op: str, gate: Any, b: TensorBase) -> TensorBase:
    require_quantized(op, "gate", gate)
    is_alike = gate._axes == b._axes and gate._fact.shape == b._fact.shape  # quicker than `shape`
    if not is_alike and gate.shape != b.shape:
        raise ValueError(
            f"{op}: gate must be shaped like b, {b.shape}, but has shape {gate.shape}. "
            "If b is transposed, transpose it too."
        )
    return shapes.with_whole_matrices(op, gate)
