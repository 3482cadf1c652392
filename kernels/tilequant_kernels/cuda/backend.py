"""The back end's entry point for products."""

from tilequant_kernels.planning.plan import Plan

from .gemm.grouped.launch import FewRoutesProduct, ListedProduct
from .gemm.launch import DeviceConvolution, DeviceProduct, RoundedProduct, mode_of
from .storage.matrix import DeviceMatrix


def bind(matrix: DeviceMatrix, plan: Plan) -> DeviceProduct:
    if conv := plan.problem.convolution:
        im2col = matrix.im2col(conv, plan.tuning.out_tile)
        return DeviceConvolution(matrix.packed, matrix.prescale, plan, im2col)
    if plan.activations != plan.problem.dtype:
        return RoundedProduct(matrix.packed, matrix.prescale, plan)
    kinds = {"dense": DeviceProduct, "grouped": ListedProduct, "warp sorted": FewRoutesProduct}
    return kinds[mode_of(plan)](matrix.packed, matrix.prescale, plan)
