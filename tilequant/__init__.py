"""Block-quantized tensors that multiply while still packed, on CPU and CUDA.

>>> import tilequant as tq
>>> w = tq.quantize(np.ones((8, 64)), "q4_0")
>>> np.ones(64) @ w.T
array([64., 64., 64., 64., 64., 64., 64., 64.], dtype=float32)
"""

from tilequant_kernels.plan import Plan

from . import layout
from .convolution import conv
from .encoding import quantize
from .files import Checkpoint, load, save
from .format import Format
from .grouping import grouped_matmul, routed_matmul
from .hardware import devices, get_num_threads, set_num_threads
from .indexing import concatenate
from .interleaved import frombuffer
from .parts import Parts, from_parts
from .presets import FORMATS
from .product import explain, matmul
from .resampling import resample
from .tensor import QuantizedTensor

__version__ = "0.1.0"

__all__ = [
    "FORMATS",
    "Checkpoint",
    "Format",
    "Parts",
    "Plan",
    "QuantizedTensor",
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
]
