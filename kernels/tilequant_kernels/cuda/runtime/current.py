"""The runtime in use: the driver, or the simulator if NUMBA_ENABLE_CUDASIM is set."""

from tilequant_kernels.cuda.intrinsics.isa import SIMULATED

from .kernel import Runtime


def _chosen() -> Runtime:
    if SIMULATED:
        from .simulator import Simulator

        return Simulator()
    from .gpu import Driver

    return Driver()


runtime = _chosen()
