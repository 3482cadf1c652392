"""The operators that packed weights cannot have. Each says what to do instead."""

import warnings
from collections.abc import Callable
from numbers import Number
from typing import Any, NoReturn

import numpy as np

from tilequant.core.tensor_base import TensorBase

_ARITHMETIC = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**",
}  # fmt: skip
_ORDERINGS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_UNARY = {"neg": "-w", "pos": "+w", "abs": "abs(w)"}
_DECODE = "Use w.dequantize() for its values, and quantize the result if you need it packed."
_SCALE = "Scale the other operand or the product, as in 2 * (x @ w.T), or use w.dequantize()."


def _refusal(symbol: str) -> TypeError:
    advice = _SCALE if symbol in ("*", "/", "-w") else _DECODE
    return TypeError(
        f"{symbol} cannot work on a QuantizedTensor, whose values are packed. {advice}"
    )


def _binary(symbol: str) -> Callable[..., Any]:
    def refuse(self: Any, other: Any) -> Any:
        if isinstance(other, Number | TensorBase):
            raise _refusal(symbol)
        return NotImplemented  # another type may know what to do, as a list does with `+=`

    return refuse


def _unary(spelling: str) -> Callable[..., Any]:
    def refuse(self: Any) -> NoReturn:
        raise _refusal(spelling)

    return refuse


def _equals(self: Any, other: Any) -> Any:
    """Identity, so that tensors can be keys. It cannot raise: `w in [0, w]` asks it too."""
    is_foreign_array = hasattr(other, "__dlpack__") and not isinstance(
        other, np.ndarray | TensorBase
    )
    if is_foreign_array or type(other) in (bool, int, float, complex, list, tuple):
        warnings.warn(
            "== and != on a QuantizedTensor compare identity, so it never equals a number or "
            "an array. To compare its values, use w.dequantize().",
            stacklevel=2,
        )
    return True if other is self else NotImplemented


def _change(self: Any, *arguments: Any) -> NoReturn:
    raise TypeError(
        "A QuantizedTensor is immutable. Make another, as in tq.concatenate([w[:3], "
        "tq.quantize(rows, w.format), w[4:]]), or keep rows that grow in a tq.Buffer."
    )


OPERATORS: dict[str, Callable[..., Any]] = {
    **{f"__{name}__": _binary(symbol) for name, symbol in (_ARITHMETIC | _ORDERINGS).items()},
    **{f"__r{name}__": _binary(symbol) for name, symbol in _ARITHMETIC.items()},
    **{f"__{name}__": _unary(spelling) for name, spelling in _UNARY.items()},
    "__eq__": _equals,
    "__hash__": object.__hash__,
    "__setitem__": _change,
    "__delitem__": _change,
}
