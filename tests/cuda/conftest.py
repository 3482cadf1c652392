import pytest

import tilequant as tq
from tilequant_kernels.cuda.gemm import planning
from tilequant_kernels.cuda.gemm.configs import SmallMConfig
from tilequant_kernels.cuda.gemm.planning import SMALL_M
from tilequant_kernels.cuda.intrinsics.isa import SIMULATED


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (SIMULATED or len(tq.devices()) < 2):
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("portable") and len(tq.devices()) < 2:
        pytest.skip("needs an NVIDIA GPU, or NUMBA_ENABLE_CUDASIM=1")


@pytest.fixture(autouse=True)
def fresh_plans():
    """Tests bias the planner, which remembers its choices."""
    planning.plan_product.cache_clear()
    yield
    planning.plan_product.cache_clear()


@pytest.fixture(params=["as planned", "large tiles"])
def both_planners(request, monkeypatch):
    """Runs a test with the planner's own choices, and again without the small-M kernel.

    Test matrices are so small that this kernel often wins at any M, and would hide the others.
    """
    if request.param == "large tiles":
        modelled = planning.microseconds

        def biased(device, scheme, problem, tiling):
            penalty = 1e9 * isinstance(tiling.config, SmallMConfig)
            return modelled(device, scheme, problem, tiling) + penalty

        monkeypatch.setattr(planning, "microseconds", biased)


@pytest.fixture
def plain_kernel(monkeypatch):
    """As on a card with no tensor cores."""
    monkeypatch.setattr(planning, "tensor_core_tilings", lambda *problem: ())


def pytest_collection_modifyitems(items):
    """Drops the second run where no other kernel could be chosen."""

    def repeats(item):
        given = item.callspec.params if hasattr(item, "callspec") else {}
        has_choice = item.get_closest_marker("gpu") and given.get("m", SMALL_M + 1) > SMALL_M
        return given.get("both_planners") == "large tiles" and not has_choice

    items[:] = [item for item in items if not repeats(item)]
