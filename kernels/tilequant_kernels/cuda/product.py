"""The launch of a product on a GPU: staging for awkward arrays, then the planned kernel."""

import contextlib
from importlib import import_module
from typing import Any

import numpy as np

from ..layout.axes import M, N
from ..layout.packing import round_up
from ..plan import Plan
from .copying import copy
from .kernel import Maker
from .portable import KINDS
from .runtime import runtime
from .slabs import Slabs
from .tiles import Product
from .views import View, dense_strides

_MODULES = {"plain": "plain", "mma.sync": "few_rows", "wgmma": "many_rows"}


def kernel_of(plan: Plan) -> tuple[Maker, tuple]:
    """The maker of a plan's kernel, and its options. The simulator can import only the plain."""
    name = _MODULES[plan.kernel]
    make = getattr(import_module(f"{__package__}.{name}"), f"multiply_{name}")
    dtype = "any" if plan.kernel == "plain" else plan.activations
    return make, (plan.scheme, plan.field, dtype, plan.tuning.shape)


class DeviceProduct:
    """A plan, compiled and bound to a matrix."""

    def __init__(self, slabs: Slabs, plan: Plan) -> None:
        self._slabs, self._gpu, self._dtype = slabs, plan.device, np.dtype(plan.activations)
        self._m, (self._shape, self._splits) = plan.partitioning.space.size(M), plan.tuning
        self._context, self._is_mapped = runtime.using(plan.device.name), plan.kernel == "wgmma"
        self._blocks = plan.partitioning.count(0, M) * plan.partitioning.count(0, N) * self._splits
        if self._is_mapped and self._splits == 1:  # resident blocks take the jobs in turn
            self._blocks = min(self._blocks, plan.device.processors * self._shape.resident)
        self._x_piece, self._out_piece = (1, 1) if plan.kernel == "plain" else (16, 4)
        make, options = kernel_of(plan)
        with self._context:
            self._launch: Any = runtime.launcher(plan.device, make, *options)

    def __call__(self, x: View, bias: View | None, out: View, stream: int) -> None:
        """The last axis of `x` is K. That of `out` is N, unless the weights are a vector."""
        if not self._blocks:
            return
        x_pitch = self._pitch(x, self._slabs.columns, self._x_piece)
        out_pitch = self._pitch(out, self._slabs.rows, self._out_piece)
        if out.overlaps(x) or (bias and out.overlaps(bias)):
            out_pitch = None
        with self._context:
            if x_pitch is None or out_pitch is None:
                self._staged(x, x_pitch, bias, out, out_pitch, stream)
            else:
                self._run(x.address, x_pitch, bias, out.address, out_pitch, stream)

    def from_host(self, x: np.ndarray, bias: np.ndarray | None, out: np.ndarray) -> None:
        with self._context, contextlib.ExitStack() as scratch:

            def mirror(array: np.ndarray, is_input: bool = True) -> View:
                address = scratch.enter_context(runtime.borrow(array.nbytes))
                if is_input:
                    runtime.upload(array, address)
                return View.dense(address, array.shape, array.dtype)

            result = mirror(out, is_input=False)
            self(mirror(x), None if bias is None else mirror(bias), result, 0)
            runtime.download(result.address, out)

    def _pitch(self, view: View, width: int, piece: int) -> int | None:
        """The elements from row to row, if the kernel can use the array where it lies."""
        pitch = view.row_pitch(width) if view.dtype == self._dtype else None
        if pitch is None or (view.address | pitch | width * view.dtype.itemsize) % piece:
            return None
        return pitch // self._dtype.itemsize

    def _staged(
        self, x: View, x_pitch: Any, bias: View | None, out: View, out_pitch: Any, stream: int
    ) -> None:
        with contextlib.ExitStack() as scratch:

            def aligned_twin(view: View, width: int) -> tuple[View, int]:
                size, pitch = self._dtype.itemsize, round_up(width, 8)
                address = scratch.enter_context(runtime.borrow(self._m * pitch * size, stream))
                shape = view.shape if view.shape[-1:] == (width,) else (*view.shape, 1)
                strides = dense_strides((*shape[:-1], pitch), size)[: len(view.shape)]
                return View(address, view.shape, strides, self._dtype), pitch

            source, target = x, out
            if x_pitch is None:
                source, x_pitch = aligned_twin(x, self._slabs.columns)
                if x_pitch > self._slabs.columns:
                    runtime.clear(source.address, self._m * x_pitch * self._dtype.itemsize, stream)
                copy(self._gpu, x, source, stream)
            if out_pitch is None:
                target, out_pitch = aligned_twin(out, self._slabs.rows)
            self._run(source.address, x_pitch, bias, target.address, out_pitch, stream)
            if target is not out:
                copy(self._gpu, target, out, stream)

    def _run(
        self, x: int, x_pitch: int, bias: View | None, out: int, out_pitch: int, stream: int
    ) -> None:
        biasing = (0, 0, 0)
        if bias is not None:
            biasing = bias.address, bias.strides[0] // bias.dtype.itemsize, KINDS[bias.dtype]
        places = x, x_pitch, out, out_pitch, KINDS[self._dtype], *biasing
        job = Product(*places, self._m, self._splits, self._slabs)
        if not self._is_mapped:
            self._launch(job, self._blocks, stream)
            return
        from .launch import tensor_map

        described = tensor_map(x, self._m, self._slabs.columns, 2 * x_pitch, self._shape.tokens)
        self._launch(job, self._blocks, stream, self._splits, described)
