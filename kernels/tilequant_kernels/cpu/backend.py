"""The back end's entry point for products."""

from tilequant_kernels.planning.plan import Plan

from .gemm.launch import HostConvolution, HostProduct
from .storage.matrix import HostMatrix


def bind(matrix: HostMatrix, plan: Plan) -> HostProduct | HostConvolution:
    product = (HostConvolution if plan.problem.convolution else HostProduct)(matrix.packed, plan)
    product.memory = matrix.buffers
    return product
