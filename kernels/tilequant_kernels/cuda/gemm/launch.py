"""Prepares the launch of a plan's kernels, for arrays that they can use where they lie.

Everything but the arrays' addresses is packed once, here. `copying.py` copies arrays that do not
suit the kernels, and `grouped/launch.py` has the launches that first sort rows.
"""

import secrets
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tilequant_kernels.cuda.intrinsics.portable import KINDS
from tilequant_kernels.cuda.runtime.current import runtime
from tilequant_kernels.cuda.runtime.kernel import LaunchShape, Maker, TmaSource
from tilequant_kernels.cuda.runtime.workspace import Scratch, Workspace
from tilequant_kernels.cuda.storage.layout import BLOCK_K
from tilequant_kernels.cuda.storage.matrix import DeviceMatrix
from tilequant_kernels.jit.compiler_thread import imported
from tilequant_kernels.jit.params import Address
from tilequant_kernels.layout.axes import M
from tilequant_kernels.layout.counting import ceil_div, round_up
from tilequant_kernels.planning.plan import tile_size
from tilequant_kernels.storage.views import View

from .configs import FLOAT32_TERMS, LargeMConfig, SmallMConfig, WgmmaConfig
from .params import FusedParams, GemmParams, StreamK
from .plan import CudaPlan
from .simt import simt_kernel

# `launch(x, bias, out, table, workspace)`. An absent bias is 0. The table of a grouped product is
# an address too, or an int64 array in host memory. A plan with steps also takes `_FUSED`.
DeviceLaunch = Callable[..., None]
_FUSED = "fused.norm", "fused.gates", "fused.residual"


class KernelOperands(NamedTuple):
    """The arrays as the kernel meets them. Pitches are the elements from one row to the next."""

    x_rows: int
    x_pitch: int
    out_pitch: int
    bias: View | None
    table: View | None
    fused: FusedParams


def kernel_of(plan: CudaPlan) -> tuple[Maker, tuple]:
    """The maker of a plan's kernel, and its options."""
    return _maker(plan), (plan.scheme, plan.variant, plan.config)


def _maker(plan: CudaPlan) -> Maker:
    """Tensor-core kernels are imported late: they have PTX, which the simulator cannot import."""
    if plan.kernel == "plain":
        return simt_kernel
    if plan.kernel == "wgmma":
        return imported("tilequant_kernels.cuda.gemm.sm90.kernel").wgmma_kernel
    if isinstance(plan.config, SmallMConfig):
        return imported("tilequant_kernels.cuda.gemm.sm80.small_m").small_m_kernel
    if isinstance(plan.config, LargeMConfig):
        return imported("tilequant_kernels.cuda.gemm.sm80.large_m").large_m_kernel
    return imported("tilequant_kernels.cuda.gemm.sm80.conv").conv_kernel


def _stream_k(plan: CudaPlan) -> StreamK:
    if not plan.shares:
        return StreamK()
    blocks, tiles = plan.shares
    share, longer = divmod(tiles * ceil_div(plan.problem.k, BLOCK_K), blocks)
    return StreamK(tiles, share, longer, partials=0, salt=secrets.randbits(63))


def gemm_params(
    matrix: DeviceMatrix, plan: CudaPlan, operands: KernelOperands, row_info: Any = 0
) -> GemmParams:
    """The kernel's parameters, with null addresses."""
    problem, grid, bias = plan.problem, plan.grid, operands.bias
    bias_steps = [step // bias.dtype.itemsize for step in bias.strides] if bias else [0]
    return GemmParams(
        x=0,
        x_pitch=operands.x_pitch,
        out=0,
        out_pitch=operands.out_pitch,
        bias=0,
        bias_stride=bias_steps[-1],
        bias_pitch=bias_steps[0] if len(bias_steps) == 2 else 0,
        bias_kind=KINDS[bias.dtype] if bias else 0,
        kind=KINDS[np.dtype(problem.dtype)],
        m=grid.m_blocks if problem.convolution else problem.m,
        n=problem.n,
        k=problem.k,
        n_blocks=grid.n_blocks,
        split_k=plan.split_k,
        prescale=matrix.prescale,
        stream_k=_stream_k(plan),
        weights=matrix.packed,
        row_info=row_info,
        fused=operands.fused,
    )


def prepare_gemm(
    plan: CudaPlan,
    params: GemmParams,
    also_late: tuple[str, ...] = (),
    x_extents: tuple[int, int, int] | None = None,
) -> Callable[..., None]:
    """Make `gemm(space, x, bias, out, *fused, *also_late)`.

    `x_extents` gives the TMA the rows, columns and pitch of `x`, if they are not the problem's.
    """
    make, options = kernel_of(plan)
    extents = x_extents or (params.m, params.k, params.x_pitch)
    tma = TmaSource(*extents, tile_size(plan, "block", M)) if plan.kernel == "wgmma" else None
    launcher = runtime.launcher(plan.device, make, *options)
    late = (
        "x",
        "bias",
        "out",
        *_FUSED * plan.steps.are_any,
        *also_late,
        *["stream_k.partials"] * bool(plan.shares),
    )
    gemm = launcher.prepare(params, late, plan.launch_shape, tma)
    if not plan.shares:
        return lambda space, *addresses: gemm(space.stream, *addresses)
    assert isinstance(plan.config, WgmmaConfig)
    nbytes = plan.shares.blocks * plan.config.partial_bytes

    def with_partials(space: Workspace, *addresses: Address) -> None:
        with Scratch(space) as scratch:
            gemm(space.stream, *addresses, scratch.take(nbytes))

    return with_partials


def dense_launch(
    matrix: DeviceMatrix, plan: CudaPlan, operands: KernelOperands, row_info: Any = 0
) -> DeviceLaunch:
    gemm = prepare_gemm(plan, gemm_params(matrix, plan, operands, row_info))
    return lambda x, bias, out, table, space, *fused: gemm(space, x, bias, out, *fused)


def conv_launch(matrix: DeviceMatrix, plan: CudaPlan, operands: KernelOperands) -> DeviceLaunch:
    assert plan.problem.convolution is not None
    im2col = matrix.im2col(plan.problem.convolution, plan.out_tile)
    return dense_launch(matrix, plan, operands, im2col)


def quantizing_launch(
    matrix: DeviceMatrix, plan: CudaPlan, operands: KernelOperands
) -> DeviceLaunch:
    """Quantizes `x` to 8 bits in scratch memory, with a scale for each row, and multiplies that."""
    quantize_x = imported("tilequant_kernels.cuda.gemm.sm90.quantize_x")
    m, _, k, dtype = plan.problem[:4]
    pitch = round_up(k, BLOCK_K)
    scales_at, scale_bytes = m * pitch, 4 * round_up(m, tile_size(plan, "block", M))
    params = quantize_x.QuantizeParams(0, operands.x_pitch, k, quantized=0, pitch=pitch, scales=0)
    launcher = runtime.launcher(plan.device, quantize_x.quantize_rows, dtype, plan.activations)
    quantize = launcher.prepare(params, ("x", "quantized", "scales"), LaunchShape(m))
    as_halves = m, pitch // 2, pitch // 2  # tensor maps are of 16-bit elements, whatever they hold
    gemm = prepare_gemm(plan, gemm_params(matrix, plan, operands), ("row_info",), as_halves)

    def launch(
        x: Address, bias: Address, out: Address, table: Any, space: Workspace, *fused: Address
    ) -> None:
        with Scratch(space) as scratch:
            quantized = scratch.take(scales_at + scale_bytes)
            quantize(space.stream, x, quantized, quantized + scales_at)
            gemm(space, quantized, bias, out, *fused, quantized + scales_at)

    return launch


def splitting_launch(
    prepare: Callable[[KernelOperands], DeviceLaunch], plan: CudaPlan, operands: KernelOperands
) -> DeviceLaunch:
    """Splits float32 `x` into bfloat16 terms in scratch memory, for the launch `prepare` makes."""
    split_x = imported("tilequant_kernels.cuda.gemm.sm80.split_x")
    rows, k = operands.x_rows, plan.problem.k
    k_blocks, blocks = ceil_div(k, BLOCK_K), ceil_div(k, split_x.THREADS * split_x.VALUES)
    params = split_x.SplitParams(0, operands.x_pitch, k, 0, k_blocks, blocks)
    launcher = runtime.launcher(plan.device, split_x.split_rows)
    split = launcher.prepare(params, ("x", "terms"), LaunchShape(rows * blocks))
    pitch = k_blocks * FLOAT32_TERMS * BLOCK_K
    multiply = prepare(operands._replace(x_pitch=pitch))

    def launch(
        x: Address, bias: Address, out: Address, table: Any, space: Workspace, *fused: Address
    ) -> None:
        with Scratch(space) as scratch:
            terms = scratch.take(2 * rows * pitch)
            split(space.stream, x, terms)
            multiply(terms, bias, out, table, space, *fused)

    return launch
