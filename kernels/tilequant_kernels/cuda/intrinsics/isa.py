"""Facts about the target that need no GPU and no compiler."""

import os

# Numba reads the same variable. Its simulator runs kernels as Python, in host memory.
SIMULATED = os.environ.get("NUMBA_ENABLE_CUDASIM", "0") not in ("", "0")

# Numba has no by-value struct argument, so PTX that names this gets its first one widened.
TENSOR_MAP = "TENSOR_MAP_ARGUMENT"


def pieces(words: int) -> list[tuple[int, int]]:
    """The (first word, word count) of each piece."""
    widths = [4] * (words // 4) + [width for width in (2, 1) if words & width]
    return [(sum(widths[:index]), width) for index, width in enumerate(widths)]
