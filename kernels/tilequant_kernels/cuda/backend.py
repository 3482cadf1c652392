"""The back end's entry point for products."""

from tilequant_kernels.planning.plan import Plan

from .gemm.grouped.launch import FewRoutesProduct, ListedProduct
from .gemm.launch import DeviceConvolution, DeviceProduct, RoundedProduct, mode_of
from .storage.matrix import DeviceMatrix


def bind(matrix: DeviceMatrix, plan: Plan) -> DeviceProduct:
    if conv := plan.problem.convolution:
        window = matrix.window(conv, plan.tuning.patch)
        return DeviceConvolution(matrix.slabs, matrix.normaliser, plan, window)
    if plan.activations != plan.problem.dtype:
        return RoundedProduct(matrix.slabs, matrix.normaliser, plan)
    kinds = {"dense": DeviceProduct, "listed": ListedProduct, "few routes": FewRoutesProduct}
    return kinds[mode_of(plan)](matrix.slabs, matrix.normaliser, plan)
