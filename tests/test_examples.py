"""The examples that need no download."""

import re
from pathlib import Path

import pytest

from support import TOLERANCES, run_python

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(
    ("script", "library"), [("sharded_torch.py", "torch"), ("dask_row_blocks.py", "distributed")]
)
def test_weights_spread_over_processes(script, library):
    pytest.importorskip(library)
    printed = run_python(EXAMPLES / script)
    errors = list(map(float, re.findall(r"relative error (\S+)", printed)))
    assert len(errors) == 2
    assert max(errors) < TOLERANCES["float32"]
    assert "travel at 4.50 bits" in printed


def test_a_kernel_of_ones_own():
    """On the GPU too, if there is one."""
    printed = run_python(EXAMPLES / "numba_distances.py")
    errors = list(map(float, re.findall(r"row 1234 is nearest, relative error (\S+)", printed)))
    assert len(errors) == len(printed.splitlines()) > 0
    assert max(errors) < TOLERANCES["float32"]
