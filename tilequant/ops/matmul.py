"""`matmul` and `explain`."""

import functools
from math import isnan
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tilequant.core import hardware
from tilequant.core.tensor_base import TensorBase, require_quantized
from tilequant.interop import dask_arrays, host_arrays
from tilequant_kernels.layout.target import Device
from tilequant_kernels.planning.plan import Plan

from . import call, dispatch, doubles, shapes
from .fusion import FusedSteps, checked_gate


def matmul(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    activations: str | None = None,
    decode: str | None = None,
    out: Any = None,
    norm: tuple[Any, float] | None = None,
    function: str | None = None,
    gate: TensorBase | None = None,
    residual: Any = None,
    dtype: DTypeLike | None = None,
) -> Any:
    """`a @ b + bias` by NumPy's rules, where either operand is quantized and stays packed.

    For weights `w` of shape (N, K), `matmul(x, w.T)` takes (..., K) to (..., N), and
    `matmul(grad, w)` takes (..., N) to (..., K). Stacks broadcast. If both operands are
    quantized, the smaller is decoded. The result is the float operand's kind of array. It has
    that operand's dtype if it is float16 or bfloat16, and is otherwise float32.

    bias         one value for each column of the result
    activations  "int8" or "fp8" lets the kernel round the float operand first, where that is faster
    decode       forces a strategy, such as "placed"; `explain` shows the one chosen
    out          receives the result. It may overlap the inputs.
    dtype        of the result. With float64 the sums are float64 too, and the only other options
                 are `bias` and `out`.

    These steps run inside the kernels, in this order:

    norm      `(weight, eps)`. Rows of `a` first become `a * weight / sqrt(mean(a * a) + eps)`.
    function  "relu", "gelu", "gelu_tanh" or "silu", which gives `function(a @ b + bias)`
    gate      quantized, and shaped like `b`. It gives `function(a @ gate) * (a @ b + bias)`.
    residual  shaped like the result, and added last. It may be `out`.

    >>> w = tq.quantize(np.full((3, 32), 0.5), "q4_0")
    >>> tq.matmul(np.ones(32), w.T, bias=[0, 1, 2])
    array([16., 17., 18.], dtype=float32)
    >>> tq.matmul(np.ones(32), w.T, gate=w.T, function="relu", residual=[0, 1, 2])
    array([256., 257., 258.], dtype=float32)
    """
    options, steps = dispatch.checked_options("matmul", activations, decode), None
    if norm is None and gate is None:
        given, w, is_left = shapes.split("matmul", a, b)
    else:
        require_quantized("matmul", "with a norm or a gate, b", b, "Write the product as x @ w.T.")
        given, w, is_left = a, b, False
    if dtype is not None:
        dtype = _checked_dtype(dtype, options, norm, function, gate, residual)
    kind: type = type(given)
    if kind is not np.ndarray and dask_arrays.is_lazy(kind) and out is None:
        settings = {"norm": norm, "function": function, "dtype": dtype, **options._asdict()}
        return _lazily(given, w, is_left, gate, bias, residual, settings)
    x = call.float_operand("matmul", given, w)
    if len(w._axes) > 2:
        w = shapes.with_whole_matrices("matmul", w)
    gemm = shapes.describe_matmul("matmul", x.layout[0], w._fact.shape, w._axes, is_left)
    if gate is not None:
        gate = checked_gate("matmul", gate, w)
        gate_gemm = shapes.describe_matmul(
            "matmul", x.layout[0], gate._fact.shape, gate._axes, False
        )
        steps = FusedSteps("matmul", norm, function, (gate, gate_gemm), residual)
    elif norm is not None or function is not None or residual is not None:
        steps = FusedSteps("matmul", norm, function, None, residual)
    if dtype is doubles.FLOAT64:
        return doubles.run("matmul", gemm, x, w, bias, out)
    return call.run("matmul", gemm, x, w, options, bias, out, None, steps, dtype)


def _checked_dtype(dtype: Any, options: dispatch.Options, *steps: Any) -> np.dtype:
    chosen = host_arrays.as_result_dtype("matmul", dtype, "give")
    if chosen != doubles.FLOAT64:
        return chosen
    if any(option is not None for option in (*options, *steps)):
        raise ValueError(
            "matmul: with dtype=float64, the only other options are bias and out. Apply the rest "
            "to the operand or the result."
        )
    return doubles.FLOAT64


def _lazily(
    x: Any, w: TensorBase, is_left: bool, gate: Any, bias: Any, residual: Any, settings: dict
) -> Any:
    """For a Dask array. Each task takes all of the axes that meet the weights' own."""
    host_arrays.require_float("matmul", call.FLOATS, x.dtype.name)
    dtype = call.result_dtype("matmul", x.dtype, settings["dtype"])
    w = shapes.with_whole_matrices("matmul", w)
    known = tuple(1 if isnan(size) else size for size in x.shape)  # a mask leaves lengths unknown
    gemm = shapes.describe_matmul("matmul", known, w._fact.shape, w._axes, is_left)
    if bias is not None:
        shapes.require_bias("matmul", np.shape(bias), gemm)
    if residual is not None and np.shape(residual) != gemm.result:
        raise ValueError(
            f"matmul: residual must have the result's shape, {gemm.result}, but has shape "
            f"{np.shape(residual)}."
        )
    FusedSteps("matmul", settings["norm"], settings["function"], None, None)  # which checks them
    gate = None if gate is None else checked_gate("matmul", gate, w)

    batch_axes, last = max(x.ndim, w.ndim, 2) - 2, len(gemm.result) - 1
    stack = (*[1] * batch_axes, *w.shape[:-2])
    places = [batch_axes + at if stack[at] == 1 else None for at in range(2 - x.ndim, 0)]
    if x.ndim > 1:
        places += [None, last] if is_left else [last - (w.ndim > 1), None]
    task = functools.partial(_chunk_product, is_left=is_left, **settings)
    return dask_arrays.over_chunks(
        task, x, places or [None], gemm.result, dtype, (w, gate), (bias, residual)
    )


def _chunk_product(
    x: Any, w: TensorBase, gate: Any, bias: Any, residual: Any, is_left: bool, **settings: Any
) -> Any:
    a, b = (w, x) if is_left else (x, w)
    return matmul(a, b, gate=gate, bias=bias, residual=residual, **settings)


def explain(
    a: Any,
    b: Any,
    *,
    target: str | Device | None = None,
    bias: Any = None,
    activations: str | None = None,
    decode: str | None = None,
) -> Plan:
    """The `Plan` that `matmul` would run, without compiling anything. Print it for its tiles.

    `target` plans for another device, present or not: "sm_80", "sm_100", "avx2", "neon".

    >>> w = tq.quantize(np.ones((64, 64)), "mxfp4")
    >>> tq.explain(np.ones((1, 64), np.float16), w.T, target="sm_100").decode
    'converted'
    """
    options = dispatch.checked_options("explain", activations, decode)
    given, w, is_left = shapes.split("explain", a, b)
    shape, dtype = _shape_and_dtype(given, w if target is None else None)
    w = shapes.with_whole_matrices("explain", w)
    gemm = shapes.describe_matmul("explain", shape, w.fact.shape, w._axes, is_left)
    if bias is not None:
        shapes.require_bias("explain", tuple(np.shape(bias)), gemm)
    device = hardware.target_device("explain", w.device if target is None else target)
    problem = gemm.problem._replace(dtype=dtype.name)
    return dispatch.plan("explain", device, w.format, w._storage, problem, options)


def _shape_and_dtype(given: Any, w: TensorBase | None) -> tuple[tuple[int, ...], np.dtype]:
    """The float operand's shape and the result's dtype. It runs no kernel."""
    if isinstance(given, TensorBase):
        call.require_together("explain", given, w)
        return given.shape, host_arrays.FLOAT32
    x = call.float_operand("explain", given.detach() if host_arrays.is_torch(given) else given, w)
    view = call.checked_view("explain", x, w)
    return view.shape, host_arrays.result_dtype(view.dtype)
