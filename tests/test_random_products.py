"""Quick samples of the checks that are worth running at length: see each script."""

import sys
from pathlib import Path

import pytest

from random_products import Case
from support import output_of, run_python, start_python

HERE = Path(__file__).parent


@pytest.mark.parametrize(
    "name", [pytest.param("q4_0", marks=pytest.mark.cpu_kernels), "mxfp4", "u3-zero"]
)
def test_against_float64(name):
    for seed in range(300):
        Case(seed, [name]).check()


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
def test_no_kernel_strays_from_its_arrays():
    counts = output_of(start_python(HERE / "guard_pages.py", "200", "mxfp4", "q4_0")).split()
    assert [int(count) > 2000 for count in counts] == [True, True]


def test_no_call_however_wrong_crashes():
    assert run_python(HERE / "wrong_calls.py") == "alive"
