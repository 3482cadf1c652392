"""Integer casts for kernel code. Numba widens integers to 64 bits, which is slow on a GPU."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np

i32 = cast(Callable[[Any], int], np.int32)
u32 = cast(Callable[[Any], int], np.uint32)
i64 = cast(Callable[[Any], int], np.int64)
