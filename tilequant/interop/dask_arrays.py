"""Dask arrays, whose products stay lazy. Importing this module does not import Dask."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilequant_kernels.jit.compiler_thread import imported


@functools.cache
def is_lazy(kind: type) -> bool:
    dask_array = sys.modules.get("dask.array")
    return dask_array is not None and issubclass(kind, dask_array.Array)


def over_chunks(
    function: Callable[..., Any],
    x: Any,
    places: Sequence[int | None],
    shape: tuple[int, ...],
    dtype: np.dtype,
    constants: Sequence[Any],
    addends: Sequence[Any],
) -> Any:
    """A lazy array of `shape`, whose chunks are `function(chunk of x, *constants, *addends)`.

    places     for each axis of `x`, the result's axis that it becomes, or None if a task needs all
               of it
    constants  held once in the graph, however many tasks use them
    addends    None, or arrays along the result's last axes, which are cut as it is
    """
    dask, dask_array = imported("dask"), imported("dask.array")
    chunks = [(size,) for size in shape]
    for place, sizes in zip(places, x.chunks, strict=True):
        if place is not None:
            chunks[place] = sizes
    axes = tuple(range(len(shape)))
    arguments = [x, tuple(len(shape) + at if to is None else to for at, to in enumerate(places))]
    for constant in constants:
        arguments += None if constant is None else dask.delayed(constant, traverse=False), None
    for addend in addends:
        if addend is None or not np.ndim(addend) or not shape:
            arguments += addend, None
        else:
            addend = dask_array.asarray(addend, dtype=getattr(addend, "dtype", np.float64))
            arguments += addend.rechunk(tuple(chunks[-addend.ndim :])), axes[-addend.ndim :]
    return dask_array.blockwise(
        function,
        axes,
        *arguments,
        new_axes={axis: shape[axis] for axis in axes if axis not in places},
        align_arrays=False,
        concatenate=True,
        meta=imported("dask.array.utils").meta_from_array(x, len(shape), dtype),
        token="tilequant-matmul",
    )
