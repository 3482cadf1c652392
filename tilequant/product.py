"""`matmul` and `explain`: check the arguments, read the device, choose a plan, launch."""

from typing import Any

import numpy as np

from tilequant_kernels import threads
from tilequant_kernels.layout.target import Device
from tilequant_kernels.plan import Plan

from . import arrays, dispatch, gpu_arrays, hardware, operands
from .dispatch import Request
from .operands import Arrangement
from .tensor import QuantizedTensor

_KEPT_LAUNCHES = 256  # for each tensor; a launch is rebuilt from compiled code in under 1 ms


def matmul(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    activations: str | None = None,
    decode: str | None = None,
    out: Any = None,
) -> Any:
    """`a @ b + bias`, where one operand is quantized and stays packed.

    For weights `w` of shape (N, K), `matmul(x, w.T)` takes (..., K) to (..., N), and
    `matmul(w, x)` takes (..., K, M) to (..., N, M). The result is the float operand's kind of
    array. It has that operand's dtype if it is float16 or bfloat16, and is otherwise float32.

    bias         shape (N,), added before the result is rounded
    activations  "int8" or "fp8" lets the kernel round `x` first, where that is faster
    decode       forces a strategy, such as "placed"; `explain` shows the one chosen
    out          receives the result. It may overlap the inputs.

    >>> w = tq.quantize(np.full((3, 32), 0.5), "q4_0")
    >>> tq.matmul(np.ones(32), w.T, bias=[0, 1, 2])
    array([16., 17., 18.], dtype=float32)
    """
    x, w, is_left = operands.split("matmul", a, b)
    if activations is not None or decode is not None:
        dispatch.require_options("matmul", activations, decode)
    if type(x) is not np.ndarray or bias is not None or out is not None:
        for what, operand in (("the float operand", x), ("bias", bias), ("out", out)):
            arrays.require_no_gradient("matmul", what, operand)
    multiply = _on_gpu if arrays.is_on_gpu(x) else _from_host
    return multiply(x, w, is_left, bias, (activations, decode), out)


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
    x, w, is_left = operands.split("explain", a, b)
    dispatch.require_options("explain", activations, decode)
    if not arrays.is_on_gpu(x):
        x = arrays.as_floats("explain", "the float operand", x)
    else:
        x = gpu_arrays.library_of(x).view("explain", "the float operand", x)
        if target is None:
            gpu_arrays.require_beside("explain", "the float operand", x, w.device)
    arrangement = operands.arrange("explain", x.shape, w, is_left)
    if bias is not None:
        operands.require_bias("explain", tuple(np.shape(bias)), w, arrangement)
    device = hardware.imagined("explain", w.device if target is None else target)
    dtype = arrays.result_dtype(x.dtype).name
    request = Request(arrangement.m, w.fact.m, w.fact.k, dtype, activations, decode)
    return dispatch.plan("explain", device, w.format, w._storage.hazards, request)


def _launcher(w: QuantizedTensor, m: int, dtype: np.dtype, options: tuple) -> Any:
    """The compiled product for `m` rows, planned once and kept with the weights."""
    storage, key = w._storage, (m, dtype, options, threads.count)
    if (ready := storage.products.get(key)) is None:
        request = Request(m, storage.rows, storage.columns, dtype.name, *options)
        device = hardware.present("matmul", storage.device)
        plan = dispatch.plan("matmul", device, w.format, storage.hazards, request)
        if len(storage.products) >= _KEPT_LAUNCHES:
            storage.products.clear()
        ready = storage.products[key] = storage.bind(plan)
    return ready


def _as_rows(array: Any, w: QuantizedTensor, arrangement: Arrangement) -> Any:
    """A view of the result with one row for each row of `x`, give or take a reshape."""
    return array.swapaxes(-1, -2) if arrangement.swapped and w.ndim == 2 else array


def _from_host(
    given: Any, w: QuantizedTensor, is_left: bool, bias: Any, options: tuple, out: Any
) -> Any:
    x = arrays.as_floats("matmul", "the float operand", given)
    arrangement, dtype = (
        operands.arrange("matmul", x.shape, w, is_left),
        arrays.result_dtype(x.dtype),
    )
    if bias is not None:
        bias = arrays.as_float32(_host_bias(bias, w, arrangement))
    result = (
        np.empty(arrangement.result, dtype) if out is None else _host_out(out, arrangement, dtype)
    )
    x, target = x.swapaxes(-1, -2) if arrangement.swapped else x, _as_rows(result, w, arrangement)

    kernel_dtype = arrays.FLOAT32 if w.device == "cpu" else dtype
    launch = _launcher(w, arrangement.m, kernel_dtype, options)
    x = arrays.as_float32(x) if kernel_dtype is arrays.FLOAT32 else np.ascontiguousarray(x, dtype)
    if target.flags.c_contiguous and dtype == kernel_dtype:
        launch.from_host(x, bias, target)
    else:
        sums = np.empty(target.shape, kernel_dtype)
        launch.from_host(x, bias, sums)
        with np.errstate(over="ignore", invalid="ignore"):
            target[...] = sums
    return arrays.in_kind(given, result) if out is None else out


def _host_bias(bias: Any, w: QuantizedTensor, arrangement: Arrangement) -> np.ndarray:
    values = arrays.as_floats("matmul", "bias", bias)
    operands.require_bias("matmul", values.shape, w, arrangement)
    return values


def _host_out(out: Any, arrangement: Arrangement, dtype: np.dtype) -> np.ndarray:
    if not (isinstance(out, np.ndarray) or arrays.is_torch(out) or arrays.is_on_gpu(out)):
        raise TypeError(f"matmul: out must be an array, but got {type(out).__name__}.")
    array = arrays.as_numpy("matmul", "out", out)
    operands.require_out("matmul", array.shape, array.dtype, arrangement.result, dtype)
    operands.require_writable("matmul", array.shape, array.strides, array.flags.writeable)
    return array


def _on_gpu(
    given: Any, w: QuantizedTensor, is_left: bool, bias: Any, options: tuple, out: Any
) -> Any:
    library = gpu_arrays.library_of(given)
    x = library.view("matmul", "the float operand", given)
    gpu_arrays.require_beside("matmul", "the float operand", x, w.device)
    arrangement, dtype = (
        operands.arrange("matmul", x.shape, w, is_left),
        arrays.result_dtype(x.dtype),
    )
    if bias is not None:
        bias = gpu_arrays.view_beside("matmul", "bias", bias, w.device)
        operands.require_bias("matmul", bias.shape, w, arrangement)
    if out is None:
        out, result = library.empty(given, w.device, arrangement.result, dtype)
    else:
        result = gpu_arrays.view_beside("matmul", "out", out, w.device)
        operands.require_out("matmul", result.shape, result.dtype, arrangement.result, dtype)
        operands.require_writable("matmul", result.shape, result.strides, result.writable)
    launch = _launcher(w, arrangement.m, dtype, options)
    x = x.swapaxes(-1, -2) if arrangement.swapped else x
    launch(x, bias, _as_rows(result, w, arrangement), library.stream(given))
    return out
