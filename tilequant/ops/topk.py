"""`topk`: a product that keeps only each row's best columns."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from tilequant.core import hardware
from tilequant.core.tensor_base import TensorBase, require_quantized
from tilequant.interop import host_arrays
from tilequant.interop.operand import Operand
from tilequant_kernels.cpu.runtime import thread_count
from tilequant_kernels.jit.compiler_thread import imported
from tilequant_kernels.planning.plan import Plan
from tilequant_kernels.planning.problem import Problem
from tilequant_kernels.planning.search import METRICS, MOST_VECTORS, SearchProblem
from tilequant_kernels.storage.base import Storage

from . import call, dispatch, shapes
from .dispatch import Options

_OP, _INT64 = "topk", np.dtype(np.int64)
_ADVICE = "Quantize the vectors as the rows of w, of shape (N, K), and pass w.T."

PreparedSearch = Callable[[Storage, Operand], tuple[Any, Any]]


def topk(
    a: Any, b: Any, k: int, *, metric: str = "dot", activations: str | None = None
) -> tuple[Any, Any]:
    """`(scores, indices)` of each row's best `k` columns of `a @ b`, without making that matrix.

    For queries `a` of shape (..., K) and quantized vectors `w` of shape (N, K), `topk(a, w.T, k)`
    gives two arrays of (..., k), of the kind that `a` is. The best comes first, ties go to the
    lower index, and NaN comes last. Scores are ranked in float32, and have `matmul`'s dtype.

    metric       "dot", "cosine", or "l2" for the least squared distances
    activations  "int8" lets the kernel round the queries first, where that is faster

    >>> w = tq.quantize([[1.0, 0.0], [0.0, 2.0], [4.0, 4.0]], "mxfp4")
    >>> tq.topk([0.0, 1.0], w.T, 2)
    (array([4., 2.], dtype=float32), array([2, 1]))
    >>> tq.topk([0.0, 1.0], w.T, 2, metric="l2")
    (array([1., 2.], dtype=float32), array([1, 0]))
    """
    options = dispatch.checked_options(_OP, activations, None)
    if not isinstance(metric, str) or metric not in METRICS:
        raise ValueError(f"topk: no metric is called {metric!r}. Use 'dot', 'cosine' or 'l2'.")
    _require_vectors(b)
    k, x = _checked_count(k, b.shape[1]), call.float_operand(_OP, a, b)
    shapes.require_depth(_OP, x.shape, b.shape)
    key, matrix = (_OP, x.layout, k, metric, options, thread_count.count), b._handle.laid_out()
    if (search := matrix.prepared_calls.get(key)) is None:
        problem = SearchProblem(prod(x.shape[:-1]), k, METRICS.index(metric))
        call.keep(matrix, key, search := _prepare(x, b, matrix, problem, options))
    return search(matrix, x)


def _require_vectors(b: Any) -> None:
    require_quantized(_OP, "b", b, _ADVICE)
    if b.ndim != 2:
        raise ValueError(f"topk: b must be one matrix, (K, N), but has shape {b.shape}. {_ADVICE}")
    if b._blocked_axis:
        raise ValueError(
            f"topk: the columns of b are the vectors, but the blocks of this one, of shape "
            f"{b.shape}, run along its rows. {_ADVICE}"
        )
    if b.shape[1] > MOST_VECTORS:
        raise ValueError(f"topk: takes up to 2**31 - 1 vectors, but got {b.shape[1]}. Split them.")


def _checked_count(k: Any, vectors: int) -> int:
    if isinstance(k, bool) or not isinstance(k, int | np.integer):
        raise TypeError(f"topk: k must be an integer, but got {k!r}.")
    if not 0 <= k <= vectors:
        raise ValueError(f"topk: b has {vectors} vectors, so k can be 0 to {vectors}, but got {k}.")
    return int(k)


def _prepare(
    x: Operand, b: TensorBase, matrix: Storage, problem: SearchProblem, options: Options
) -> PreparedSearch:
    view, device = call.checked_view(_OP, x, b), hardware.present(_OP, matrix.device)
    shape, dtype = (*x.shape[:-1], problem.k), host_arrays.result_dtype(view.dtype)

    def planner(queries: int, vectors: int) -> Plan:
        product = Problem(queries, vectors, matrix.columns)
        return dispatch.plan(_OP, device, b.format, matrix, product, options)

    launches = imported(f"tilequant_kernels.{device.backend}.search.launch")
    given = matrix, b._handle.order, planner, problem
    if not x.library:
        return _on_host(launches.HostSearch(*given) if prod(shape) else None, shape, dtype)
    search = launches.DeviceSearch(*given, view, dtype) if prod(shape) else None
    return _on_device(search, x, device.name, shape, dtype)


def _on_host(search: Any, shape: tuple[int, ...], dtype: np.dtype) -> PreparedSearch:
    """For queries in host memory, wherever the vectors are. An empty result needs no `search`."""
    rows = prod(shape[:-1]), shape[-1]

    def run(matrix: Storage, x: Operand) -> tuple[Any, Any]:
        scores, indices = np.empty(rows, np.float32), np.empty(rows, _INT64)
        if search:
            queries = host_arrays.as_float32(x.data).reshape(rows[0], matrix.columns)
            search.run(matrix, queries, scores, indices)
        scores = host_arrays.as_contiguous(scores, dtype)
        return (
            host_arrays.in_kind(x.given, scores.reshape(shape)),
            host_arrays.in_kind(x.given, indices.reshape(shape)),
        )

    return run


def _on_device(
    search: Any, example: Operand, device: str, shape: tuple[int, ...], dtype: np.dtype
) -> PreparedSearch:
    """It runs on the stream of the queries."""
    library = example.library
    assert library is not None
    allocators = [library.allocator(example.given, device, shape, one) for one in (dtype, _INT64)]

    def run(matrix: Storage, x: Operand) -> tuple[Any, Any]:
        (scores, scores_at), (indices, indices_at) = (make(x.given) for make in allocators)
        if search:
            search.run(matrix, x.data, scores_at, indices_at, library.workspace(x.given))
        library.release(x.given)
        return library.in_kind(x.given, scores), library.in_kind(x.given, indices)

    return run
