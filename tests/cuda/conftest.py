import pytest

import tilequant as tq
from tilequant_kernels.cuda.discovery import SIMULATED


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (SIMULATED or len(tq.devices()) < 2):
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("portable") and len(tq.devices()) < 2:
        pytest.skip("needs an NVIDIA GPU, or NUMBA_ENABLE_CUDASIM=1")
