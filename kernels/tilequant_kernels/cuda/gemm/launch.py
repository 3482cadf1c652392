"""The launch of a product on a GPU: staging for awkward arrays, then the planned kernels."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from tilequant_kernels.cuda.intrinsics.portable import KINDS
from tilequant_kernels.cuda.runtime.current import runtime
from tilequant_kernels.cuda.runtime.kernel import Maker
from tilequant_kernels.cuda.runtime.strided_copy import copy
from tilequant_kernels.cuda.runtime.views import View, dense_strides
from tilequant_kernels.cuda.runtime.workspace import Workspace
from tilequant_kernels.cuda.storage.layout import BLOCK_K, TILE_N, WARP, PackedWeights
from tilequant_kernels.jit.params import flatten
from tilequant_kernels.layout.counting import ceil_div, round_up
from tilequant_kernels.planning.plan import Plan
from tilequant_kernels.planning.problem import Problem

from .configs import ConvConfig, LargeMConfig, Mode, SimtConfig, SmallMConfig, Variant, WgmmaConfig
from .params import GemmParams
from .simt import simt_kernel


def mode_of(plan: Plan) -> Mode:
    rows, votes = plan.problem.grouping, isinstance(plan.tuning.config, SmallMConfig)
    if rows is None:
        return "conv" if plan.problem.convolution else "dense"
    return (
        "warp sorted" if votes and rows.kind == "routes" and plan.problem.m <= WARP else "grouped"
    )


def kernel_of(plan: Plan) -> tuple[Maker, tuple]:
    """The maker of a plan's kernel, and its options."""
    problem, shape = plan.problem, plan.tuning.config
    make, dtype = _maker(shape), "any" if isinstance(shape, SimtConfig) else problem.dtype
    return make, (plan.scheme, Variant(plan.field, dtype, mode_of(plan), problem.transposed), shape)


def _maker(shape: tuple) -> Maker:
    if isinstance(shape, SimtConfig):
        return simt_kernel
    from .sm80 import conv, large_m, small_m  # which the simulator cannot import
    from .sm90 import kernel

    makers: dict[type, Maker] = {
        SmallMConfig: small_m.small_m_kernel,
        LargeMConfig: large_m.large_m_kernel,
        WgmmaConfig: kernel.wgmma_kernel,
        ConvConfig: conv.conv_kernel,
    }
    return makers[type(shape)]


class DeviceProduct:
    """A dense plan, compiled and bound to a matrix."""

    def __init__(self, k_tiles: PackedWeights, prescale: int, plan: Plan, rows: Any = 0) -> None:
        self._problem = plan.problem
        self._gpu = plan.device
        self._dtype = np.dtype(plan.problem.dtype)
        self._tiling, self._context = plan.tuning, runtime.using(plan.device.name)
        shape, split_k, (m, n, k) = plan.tuning.config, plan.tuning.split_k, plan.problem[:3]
        conv, is_plain = plan.problem.convolution, isinstance(shape, SimtConfig)
        self._width, self._is_mapped = conv.channels if conv else k, isinstance(shape, WgmmaConfig)
        self._x_piece = 1 if is_plain else 16
        self._out_piece = 1 if is_plain or conv or plan.problem.grouping else 4

        self._m_blocks = self._most_m_blocks(plan.problem)
        straddles = plan.problem.grouping and not plan.problem.transposed and n % TILE_N
        transposed = ceil_div(
            n + (TILE_N - 1) * bool(straddles), shape.rows * plan.tuning.warpgroups
        )
        self._blocks = (
            self._m_blocks * transposed * (split_k if self._is_mapped else 1) if m * n else 0
        )
        if self._is_mapped and split_k == 1:  # resident blocks take the jobs in turn
            self._blocks = min(self._blocks, plan.device.processors * shape.occupancy)
        sizes = (
            KINDS[self._dtype],
            self._m_blocks if conv else m,
            n,
            k,
            transposed,
            split_k,
            prescale,
        )
        self._fixed, self._rows = (*sizes, k_tiles), rows
        make, options = kernel_of(plan)
        with self._context:
            self._launch: Any = runtime.launcher(plan.device, make, *options)

    def _most_m_blocks(self, problem: Problem) -> int:
        return ceil_div(problem.m, self._tiling.config.block_m)

    def __call__(
        self,
        x: View,
        bias: View | None,
        out: View,
        space: Workspace,
        table: Any = None,
        addend: View | None = None,
    ) -> None:
        """The last axis of `x` is K. That of `out` is N, unless the weights are a vector.

        `addend` has the shape of `out`, and is added to it once it is rounded.
        """
        if not self._blocks:
            return
        x_pitch = self._pitch(x, self._width, self._x_piece)
        out_pitch = self._pitch(out, self._problem.n, self._out_piece)
        is_aliased = out.overlaps(x) or (bias is not None and out.overlaps(bias))
        with self._context, space:
            source, target = x, out
            if x_pitch is None:
                source, x_pitch = self._aligned_twin(x, self._width, space)
                if x_pitch > self._width:
                    nbytes = x.size // self._width * x_pitch * self._dtype.itemsize
                    runtime.clear(source.address, nbytes, space.stream)
                copy(self._gpu, x, source, space.stream)
            if out_pitch is None or is_aliased or addend is not None:
                target, out_pitch = self._aligned_twin(out, self._problem.n, space)
            biasing = (0, 0, 0, 0)
            if bias is not None:
                stride, pitch, *_ = (
                    step // bias.dtype.itemsize for step in (*bias.strides[::-1], 0)
                )
                biasing = bias.address, stride, pitch, KINDS[bias.dtype]
            places = source.address, x_pitch, target.address, out_pitch
            self._run(GemmParams._make((*places, *biasing, *self._fixed, self._rows)), space, table)
            if target is not out:
                copy(self._gpu, target, out, space.stream, addend)

    def in_place(self, x: View, out: View) -> Callable[[int, int, int], None] | None:
        """`launch(x address, out address, stream)` for arrays laid out so, if none needs a copy."""
        x_pitch = self._pitch(x, self._width, self._x_piece)
        out_pitch = self._pitch(out, self._problem.n, self._out_piece)
        if x_pitch is None or out_pitch is None:
            return None
        params = 0, x_pitch, 0, out_pitch, 0, 0, 0, 0, *flatten(self._fixed), 0
        if not self._is_mapped:
            return self._launch.prepared(params, self._blocks, 1, None)
        box = self._problem.m, self._problem.k, 2 * x_pitch, self._tiling.config.block_m
        describe = self._launch.tensor_map
        return self._launch.prepared(
            params, self._blocks, self._tiling.split_k, lambda x: describe(x, *box)
        )

    def from_host(
        self, x: np.ndarray, bias: np.ndarray | None, out: np.ndarray, table: Any = None
    ) -> None:
        mirrors = Workspace()
        with self._context, mirrors:
            result = View.dense(mirrors.take(out.nbytes), out.shape, out.dtype)
            copied = None if bias is None else uploaded(bias, mirrors)
            self(uploaded(x, mirrors), copied, result, Workspace(), table)
            runtime.download(result.address, out)

    def _pitch(self, view: View, width: int, piece: int) -> int | None:
        """The elements from row to row, if the kernel can use the array where it lies."""
        pitch = view.row_pitch(width) if view.dtype == self._dtype else None
        if pitch is None or (view.address | pitch | width * view.dtype.itemsize) % piece:
            return None if width else 0
        return pitch // self._dtype.itemsize

    def _aligned_twin(self, view: View, width: int, space: Workspace) -> tuple[View, int]:
        size, pitch = self._dtype.itemsize, round_up(width, 8)
        leading = view.shape[:-1] if view.shape[-1:] == (width,) else view.shape
        strides = dense_strides((*leading, pitch), size)[: len(view.shape)]
        return View(
            space.take(prod(leading) * pitch * size), view.shape, strides, self._dtype
        ), pitch

    def _run(self, params: GemmParams, space: Workspace, table: Any) -> None:
        if self._is_mapped:
            self._run_mapped(params, params.x, (params.m, params.k), params.x_pitch, space.stream)
        else:
            self._launch(params, self._blocks, space.stream)

    def _run_mapped(
        self, params: tuple, x: int, shape: tuple[int, int], pitch: int, stream: int
    ) -> None:
        described = self._launch.tensor_map(x, *shape, 2 * pitch, self._tiling.config.block_m)
        self._launch(
            params, self._blocks, stream, cluster=self._tiling.split_k, tensor_map=described
        )


def uploaded(array: np.ndarray, space: Workspace) -> View:
    view = View.dense(space.take(array.nbytes), array.shape, array.dtype)
    runtime.upload(array, view.address, space.stream)
    return view


class RoundedProduct(DeviceProduct):
    """Rounds `x` to 8 bits in scratch memory, and multiplies that."""

    def __init__(self, k_tiles: PackedWeights, prescale: int, plan: Plan) -> None:
        from tilequant_kernels.cuda.gemm.sm90.quantize_x import quantize_rows

        super().__init__(k_tiles, prescale, plan)
        with self._context:
            self._round = runtime.launcher(
                plan.device, quantize_rows, plan.problem.dtype, plan.activations
            )

    def in_place(self, x: View, out: View) -> None:
        return None  # it always needs scratch

    def _run(self, params: GemmParams, space: Workspace, table: Any) -> None:
        pitch = round_up(params.k, BLOCK_K)
        rounded = space.take(params.m * pitch + 4 * round_up(params.m, self._tiling.config.block_m))
        scales = rounded + params.m * pitch
        self._round(
            (params.x, params.x_pitch, params.k, rounded, pitch, scales), params.m, space.stream
        )
        # The copy engine is told of 16-bit elements, whatever they hold.
        self._run_mapped(
            params._replace(rows=scales), rounded, (params.m, pitch // 2), pitch // 2, space.stream
        )


class DeviceConvolution(DeviceProduct):
    def _most_m_blocks(self, problem: Problem) -> int:
        assert problem.convolution is not None
        return problem.convolution.out_tiles(self._tiling.out_tile)

    def _run(self, params: GemmParams, space: Workspace, table: Any) -> None:
        _, warps, _, warpgroups, nbytes = self._tiling
        extents = {"threads": WARP * warps * warpgroups, "shared_bytes": nbytes} if nbytes else {}
        self._launch(params, self._blocks, space.stream, **extents)
