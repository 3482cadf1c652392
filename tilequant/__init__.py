"""Block-quantized tensors that multiply while still packed, on CPU and CUDA.

>>> import tilequant as tq
>>> w = tq.quantize(np.ones((8, 64)), "q4_0")
>>> np.ones(64) @ w.T
array([64., 64., 64., 64., 64., 64., 64., 64.], dtype=float32)
"""

from tilequant_kernels.planning.plan import Plan

from . import layout, pickling  # noqa: F401
from .buffer import Buffer
from .convert.parts import Parts
from .core.format import Format
from .core.hardware import devices, get_num_threads, set_num_threads
from .core.presets import FORMATS
from .create.concatenate import concatenate
from .create.from_arrays import from_parts, frombuffer
from .create.quantize import quantize
from .files import Checkpoint, load, save
from .interop import threadpools as _threadpools
from .ops.attention import attention
from .ops.conv import conv
from .ops.grouped import grouped_matmul, routed_matmul
from .ops.matmul import explain, matmul
from .ops.resample import resample
from .ops.topk import topk
from .tensor import QuantizedTensor

__version__ = "0.1.0"

_threadpools.register(__version__)

__all__ = [
    "FORMATS",
    "Buffer",
    "Checkpoint",
    "Format",
    "Parts",
    "Plan",
    "QuantizedTensor",
    "attention",
    "concatenate",
    "conv",
    "devices",
    "explain",
    "from_parts",
    "frombuffer",
    "get_num_threads",
    "grouped_matmul",
    "layout",
    "load",
    "matmul",
    "quantize",
    "resample",
    "routed_matmul",
    "save",
    "set_num_threads",
    "topk",
]
