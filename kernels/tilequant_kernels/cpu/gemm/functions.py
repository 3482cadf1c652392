"""The epilogue's nonlinearities.

Each is compiled once, apart from the loop nests, which call it through its entry point. So a new
function never compiles a format's kernels again.
"""

from numba.types import float32

from tilequant_kernels.cpu.intrinsics.elementary import exp2, normal_cdf
from tilequant_kernels.cpu.intrinsics.njit import Task, inline
from tilequant_kernels.cpu.intrinsics.primitives import Tile, Vec
from tilequant_kernels.cpu.intrinsics.vec import above, fma, load, store
from tilequant_kernels.jit.params import Address
from tilequant_kernels.planning.functions import GELU_CUBIC, GELU_LINEAR, LOG2_E


@inline
def _times_sigmoid(x: Tile, of: Tile) -> Tile:
    return x / (1.0 + exp2(of * -LOG2_E))


_FUNCTIONS = {
    "relu": inline(lambda x: above(0.0, x, 0.0, x)),
    "gelu": inline(lambda x: x * normal_cdf(x)),
    "gelu_tanh": inline(lambda x: _times_sigmoid(x, x * fma(x * x, GELU_CUBIC, GELU_LINEAR))),
    "silu": inline(lambda x: _times_sigmoid(x, x)),
}


def apply_function(name: str, nr: int) -> Task:
    """It has no params. In place of a task's index, it takes the address of a line of sums."""
    function, Line = _FUNCTIONS[name], Vec(float32, nr)

    @inline
    def apply(_: tuple, line: Address) -> None:
        store(function(load(Line, line)), line)

    return apply
