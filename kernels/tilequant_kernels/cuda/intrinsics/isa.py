"""Facts about the target that need no GPU and no compiler."""

import os

# Numba reads the same variable. Its simulator runs kernels as Python, in host memory.
SIMULATED = os.environ.get("NUMBA_ENABLE_CUDASIM", "0") not in ("", "0")

# The TMA needs its 128-byte tensor map passed by value, which Numba cannot do. If a kernel's PTX
# has this name, `runtime/build.py` widens its first parameter to hold the map.
TENSOR_MAP = "TENSOR_MAP_ARGUMENT"


def pieces(words: int) -> list[tuple[int, int]]:
    """How a lane's words are cut for vector loads: the (first word, word count) of each piece.

    Pieces are 4, 2 or 1 words. Each is stored for all lanes in turn, so a warp's load is
    contiguous.
    """
    widths = [4] * (words // 4) + [width for width in (2, 1) if words & width]
    return [(sum(widths[:index]), width) for index, width in enumerate(widths)]
