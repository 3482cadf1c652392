import pytest

import tilequant as tq
from tilequant_kernels.cuda.gemm import planning
from tilequant_kernels.cuda.gemm.configs import SmallMConfig
from tilequant_kernels.cuda.intrinsics.isa import SIMULATED


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (SIMULATED or len(tq.devices()) < 2):
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("portable") and len(tq.devices()) < 2:
        pytest.skip("needs an NVIDIA GPU, or NUMBA_ENABLE_CUDASIM=1")


@pytest.fixture(autouse=True)
def large_kernels_for_small_tests(request, monkeypatch):
    """Test matrices are so small that the few-rows kernel would win at any M, and hide the rest."""
    if request.node.get_closest_marker("gpu") and "as_planned" not in request.node.name:
        modelled = planning.microseconds

        def biased(device, scheme, problem, tiling):
            return modelled(device, scheme, problem, tiling) + 1e9 * (
                type(tiling.config) is SmallMConfig
            )

        monkeypatch.setattr(planning, "microseconds", biased)
