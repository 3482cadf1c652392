"""Runs kernels with every array against a protected page, so that a stray access kills it.

Kernels check no bounds. Each array touches a page with its end, and then with its start.
"""

import ctypes
import mmap
import sys

import numpy as np

import tilequant as tq
from random_products import Case
from tilequant_kernels.cpu.storage import matrix

_protect = ctypes.CDLL(None).mprotect


class GuardedNumPy:
    """Stands in for the `np` of the packages' modules, so that their scratch is guarded too."""

    def __init__(self, at_end):
        self.at_end, self.count = at_end, 0

    def __getattr__(self, name):
        return getattr(np, name)

    def zeros(self, shape, dtype=float):
        count, dtype = int(np.prod(shape)), np.dtype(dtype)
        nbytes = count * dtype.itemsize
        room = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        pages = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
        for edge in 0, mmap.PAGESIZE + room:
            assert _protect(ctypes.c_void_p(pages.ctypes.data + edge), mmap.PAGESIZE, 0) == 0
        self.count += 1
        start = mmap.PAGESIZE + (room - nbytes) * self.at_end
        return pages[start : start + nbytes].view(dtype).reshape(shape)

    empty = zeros

    def ascontiguousarray(self, array, dtype=None):
        array = np.ascontiguousarray(array, dtype)
        copy = self.zeros(array.shape, array.dtype)
        copy[...] = array
        return copy


def run(cases, names, place):
    for seed in range(cases):
        Case(seed, names, place=place).check()
    for mode in "nearest", "linear":
        assert tq.resample(place(np.ones((2, 5, 3, 7), "f4")), (9, 2), mode=mode).all()
    tq.quantize(place(np.ones((3, 33), "f4")), "int4", method="search", importance=np.ones(33))


if __name__ == "__main__":
    cases, *names = sys.argv[1:]
    run(int(cases), names, np.array)  # compiles, with the true NumPy
    for guarded in map(GuardedNumPy, (True, False)):
        for name, module in list(sys.modules.items()):
            if name.startswith("tilequant") and hasattr(module, "np"):
                module.np = guarded
        # The true one would leave a line to spare.
        matrix._aligned = lambda shape, dtype, zeroed, make=guarded.zeros: make(shape, dtype)
        run(int(cases), names, guarded.ascontiguousarray)
        print(guarded.count)
