"""Uploads through pinned memory, with host memory standing in for the driver's and the GPU's."""

import importlib.util

import pytest

from support import run_python

UPLOADS = """
import gevent.monkey; gevent.monkey.patch_all()
import ctypes, faulthandler, types, gevent, numpy as np
from tilequant_kernels.cuda.runtime import pinned

faulthandler.dump_traceback_later(120, exit=True)
staging = np.empty(32 << 20, np.uint8)
pinned._pinned, pinned.checked = lambda: staging, lambda result: result
pinned.cu = types.SimpleNamespace(cuMemcpyHtoD=ctypes.memmove)

def upload(seed):
    source = np.random.default_rng(seed).integers(256, size=(61, 70000), dtype=np.uint8)[:, 5:]
    target = np.zeros(source.shape, np.uint8)
    pinned.upload_rows(source, target.ctypes.data, 4)
    return (target == source).all()

print(all(one.get() for one in [gevent.spawn(upload, seed) for seed in range(3)]))
"""


def test_greenlets_take_turns():
    if not all(map(importlib.util.find_spec, ["gevent", "numba_cuda"])):
        pytest.skip("needs gevent and the CUDA extra")
    assert run_python(UPLOADS) == "True"
