"""Products whose rows choose among a stack of matrices: by routes, or by the ends of groups."""

import functools
from typing import Any

import numpy as np

from tilequant.core.tensor_base import TensorBase, require_quantized
from tilequant.interop import host_arrays
from tilequant.interop.operand import Operand
from tilequant_kernels.planning.problem import Grouping, Problem

from . import call, dispatch, shapes
from .fusion import FusedSteps, checked_gate
from .shapes import GemmDescription, Shape, row_strides


def routed_matmul(
    a: Any,
    b: TensorBase,
    routes: Any,
    *,
    bias: Any = None,
    activations: str | None = None,
    decode: str | None = None,
    out: Any = None,
    function: str | None = None,
    gate: TensorBase | None = None,
) -> Any:
    """`out[m, s] = a[m] @ b[routes[m, s]]`, reading only the experts chosen. Shape (M, S, N).

    a       (M, K), or (M, S, K) for an input to each slot
    b       (E, K, N), usually `experts.mT`
    routes  (M, S) integers. -1 gives zeros. Others out of range are refused; on a GPU, where
            checking would stall the stream, they give NaN.
    bias    (E, N), or (N,) for all experts. The other options are those of `matmul`.

    >>> experts = tq.quantize(np.ones((4, 2, 32)) * np.arange(4)[:, None, None], "q4_0")
    >>> tq.routed_matmul(np.ones((1, 32)), experts.mT, [[3, -1]])
    array([[[96., 96.],
            [ 0.,  0.]]], dtype=float32)
    """
    op = "routed_matmul"
    options, b = dispatch.checked_options(op, activations, decode), _stack(op, b)
    x = call.float_operand(op, a, b)
    table = _table(op, "routes", routes, x)
    gemm = _routed(x.shape, b.shape, b._blocked_axis == 2, table.shape)
    if isinstance(table, np.ndarray):
        table = Operand(op, "routes", _checked_routes(table, len(b)))
    steps = None if function is None else FusedSteps(op, None, function, None, None)
    if gate is not None:
        gate = checked_gate(op, gate, b)
        gate_gemm = _routed(x.shape, gate.shape, gate._blocked_axis == 2, table.shape)
        steps = FusedSteps(op, None, function, (gate, gate_gemm), None)
    return call.run(op, gemm, x, b, options, bias, out, table, steps)


def grouped_matmul(
    a: Any,
    b: Any,
    ends: Any,
    *,
    bias: Any = None,
    activations: str | None = None,
    decode: str | None = None,
    out: Any = None,
) -> Any:
    """One product for each of G groups, where group `g` runs from `ends[g - 1]` to `ends[g]`.

    With `b` (G, K, N), the groups cut the rows of `a` (M, K). The result is (M, N), and rows
    past the last end are zeros. With `b` (K, N), they cut K, either operand may be the quantized
    one, and the result is (G, M, N).

    ends  (G,) integers that never decrease. Others are refused; on a GPU they give NaN.
    bias  (G, N), or (N,) for all groups. The other options are those of `matmul`.

    >>> w = tq.quantize(np.ones((1, 32)), "q4_0")
    >>> tq.grouped_matmul(np.ones((1, 32)), w.T, [5, 5, 32]).ravel()
    array([ 5.,  0., 27.], dtype=float32)
    """
    op = "grouped_matmul"
    options = dispatch.checked_options(op, activations, decode)
    cuts_rows = len(getattr(b, "shape", ())) == 3
    given, w, is_left = (a, _stack(op, b), False) if cuts_rows else shapes.split(op, a, b)
    x = call.float_operand(op, given, w)
    table = _table(op, "ends", ends, x)
    left, right = (w.shape, x.shape) if is_left else (x.shape, w.shape)
    transposed = w._blocked_axis != (w.ndim - 1 if is_left else w.ndim - 2)
    gemm = _grouped(left, right, is_left, transposed, table.shape)
    if isinstance(table, np.ndarray):
        limit = (left[0], "rows of a") if cuts_rows else (left[1], "columns of a")
        table = Operand(op, "ends", _checked_ends(table, *limit))
    return call.run(op, gemm, x, w, options, bias, out, table)


def _stack(op: str, b: TensorBase) -> TensorBase:
    require_quantized(op, "b", b)
    if b.ndim != 3:
        raise ValueError(f"{op}: b must be a stack of shape (E, K, N), but has shape {b.shape}.")
    return shapes.with_whole_matrices(op, b)


def _table(op: str, what: str, table: Any, x: Operand) -> Any:
    """Integers, as a NumPy array whose values are yet to be checked, or as a GPU's `Operand`."""
    if host_arrays.is_on_gpu(table):
        if x.library is None:
            raise ValueError(f"{op}: {what} is on a GPU, but a is in host memory. Move one.")
        return Operand(op, what, table)
    array = host_arrays.as_numpy(op, what, table)
    if array.dtype.kind not in "iu" and (array.size or isinstance(table, np.ndarray)):
        raise host_arrays.not_integers(op, what, str(array.dtype))
    return array


@functools.lru_cache(maxsize=4096)
def _routed(x: Shape, w: Shape, transposed: bool, routes: Shape) -> GemmDescription:
    op, (experts, k, n) = "routed_matmul", w
    if len(routes) != 2 or len(x) not in (2, 3) or x[:-1] != routes[: len(x) - 1]:
        raise ValueError(
            f"{op}: needs routes of shape (M, S), and a of shape (M, K) or (M, S, K), but got "
            f"routes {routes} and a {x}."
        )
    shapes.require_depth(op, x, w, "Experts are (E, N, K), so pass experts.mT.")
    grouping = Grouping("routes", routes, (*row_strides(x[:-1]), 0)[:2], (0, 0))
    problem = Problem(routes[0] * routes[1], n, k, "float32", transposed, experts, grouping)
    return GemmDescription(problem, (*routes, n), ((experts, n), (n,)))


@functools.lru_cache(maxsize=4096)
def _grouped(
    left: Shape, right: Shape, is_left: bool, transposed: bool, ends: Shape
) -> GemmDescription:
    op = "grouped_matmul"
    if len(left) != 2 or len(right) not in (2, 3) or len(ends) != 1 or right[:-2] not in ((), ends):
        raise ValueError(
            f"{op}: needs a of shape (M, K), b of shape (K, N) or (G, K, N), and ends of shape "
            f"(G,), but got a {left}, b {right} and ends {ends}."
        )
    shapes.require_depth(op, left, right, "Weights are (N, K), so pass w.mT.")
    (m, k), n, groups = left, right[-1], ends[0]
    if len(right) == 3:
        problem = Problem(
            m, n, k, "float32", transposed, groups, Grouping("row ends", (m,), (1,), (0,))
        )
        return GemmDescription(problem, (m, n), ((groups, n), (n,)))
    rows, outputs = (n, m) if is_left else (m, n)
    grouping = Grouping("k ends", (groups, rows), (0, 1), (1, 0))
    problem = Problem(groups * rows, outputs, k, "float32", transposed, groups, grouping)
    biases = (groups, n), (n,)
    return GemmDescription(problem, (groups, m, n), biases, is_left, is_left, not is_left)


def _checked_routes(routes: np.ndarray, experts: int) -> np.ndarray:
    if routes.size and (routes.min() < -1 or routes.max() >= experts):
        m, s = np.argwhere((routes < -1) | (routes >= experts))[0]
        choices = f"0 to {experts - 1}, or " if experts else ""
        raise ValueError(
            f"routed_matmul: routes[{m}, {s}] is {routes[m, s]}, but there are {experts} experts. "
            f"Use {choices}-1 for none."
        )
    return np.array(routes, np.int64, order="C")  # a copy, which no other thread can change


def _checked_ends(ends: np.ndarray, limit: int, what: str) -> np.ndarray:
    is_wrong = (ends < 0) | (ends > limit) | np.append(False, ends[1:] < ends[:-1])[: len(ends)]
    if is_wrong.any():
        raise ValueError(
            f"grouped_matmul: ends[{is_wrong.argmax()}] is {ends[is_wrong.argmax()]}, but ends "
            f"must rise from 0 to at most the {limit} {what}. From group sizes, use np.cumsum."
        )
    return np.array(ends, np.int64)
