"""ggml, through ctypes, from the native build that `pip install ggml-python` makes."""

import ctypes as ct
import functools
import importlib.util
import itertools
import os
from pathlib import Path

import numpy as np
import pytest

TYPES = {
    "q4_0": 2, "q4_1": 3, "q5_0": 6, "q5_1": 7, "q8_0": 8, "q2_k": 10, "q3_k": 11, "q4_k": 12,
    "q5_k": 13, "q6_k": 14, "iq4_nl": 20, "iq4_xs": 23, "tq1_0": 34, "tq2_0": 35,
    "ggml_mxfp4": 39, "mxfp4": 39, "ggml_nvfp4": 40,
}  # fmt: skip
REPACKED = ("q4_0", "q4_k", "iq4_nl", "mxfp4", "ggml_mxfp4")  # on AVX2 and AVX-512
FLOAT32, INT32 = 0, 26


class _Options(ct.Structure):
    _fields_ = (("size", ct.c_size_t), ("buffer", ct.c_void_p), ("no_alloc", ct.c_bool))


_POINTER, _INT, _LONG = ct.c_void_p, ct.c_int, ct.c_int64
_SIGNATURES = {  # the result, then the arguments
    "init": (_POINTER, _Options),
    "free": (None, _POINTER),
    "new_tensor_2d": (_POINTER, _POINTER, _INT, _LONG, _LONG),
    "new_tensor_3d": (_POINTER, _POINTER, _INT, _LONG, _LONG, _LONG),
    "mul_mat_id": (_POINTER, _POINTER, _POINTER, _POINTER, _POINTER),
    "mul_mat": (_POINTER, _POINTER, _POINTER, _POINTER),
    "new_graph_custom": (_POINTER, _POINTER, _LONG, ct.c_bool),
    "build_forward_expand": (None, _POINTER, _POINTER),
    "log_set": (None, _POINTER, _POINTER),
    "row_size": (_LONG, _INT, _LONG),
    "quantize_chunk": (_LONG, _INT, _POINTER, _POINTER, _LONG, _LONG, _LONG, _POINTER),
    "cpu_has_avx2": (_INT,),
    "cpu_has_neon": (_INT,),
    "backend_cpu_init": (_POINTER,),
    "backend_cpu_reg": (_POINTER,),
    "backend_cpu_set_n_threads": (None, _POINTER, _INT),
    "backend_cpu_buffer_type": (_POINTER,),
    "backend_cpu_buffer_from_ptr": (_POINTER, _POINTER, _LONG),
    "backend_reg_get_proc_address": (_POINTER, _POINTER, ct.c_char_p),
    "backend_buft_name": (ct.c_char_p, _POINTER),
    "backend_alloc_ctx_tensors_from_buft": (_POINTER, _POINTER, _POINTER),
    "backend_buffer_free": (None, _POINTER),
    "backend_tensor_alloc": (_INT, _POINTER, _POINTER, _POINTER),
    "backend_tensor_set": (None, _POINTER, _POINTER, _LONG, _LONG),
    "backend_graph_compute": (_INT, _POINTER, _POINTER),
}
_QUIET = ct.CFUNCTYPE(None)(lambda: None)


class Ggml:
    """`ggml_x` is the attribute `x`. `$GGML_LIB_DIR` names another build's folder."""

    def __init__(self, folder: Path):
        self._base = ct.CDLL(str(folder / "libggml-base.so"), ct.RTLD_GLOBAL)
        self._cpu = ct.CDLL(str(folder / "libggml-cpu.so"))
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(self._cpu, f"ggml_{name}")
            function.restype, function.argtypes = result, arguments
            setattr(self, name, function)
        self.log_set(_QUIET, None)
        if not (self.cpu_has_avx2() or self.cpu_has_neon()):
            pytest.skip("this build of ggml has neither AVX2 nor NEON, so it is no fair peer")

    def encode(self, name: str, values: np.ndarray) -> np.ndarray:
        blocks = np.empty((len(values), self.row_size(TYPES[name], values.shape[1])), np.uint8)
        self.quantize_chunk(TYPES[name], values.ctypes, blocks.ctypes, 0, *values.shape, None)
        return blocks

    def decode(self, name: str, blocks: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
        values = np.empty(shape, np.float32)
        spelt = name.removeprefix("ggml_").replace("_k", "_K")
        getattr(self._base, f"dequantize_row_{spelt}")(
            blocks.ctypes, values.ctypes, _LONG(values.size)
        )
        return values

    def context(self) -> int:
        return self.init(_Options(1 << 22, None, True))

    def buffer_type(self, name: str) -> int:
        """Where the weights get ggml's fastest path: repacked, if the type has one."""
        if name not in REPACKED:
            return self.backend_cpu_buffer_type()
        wanted = b"ggml_backend_dev_get_extra_bufts"
        address = self.backend_reg_get_proc_address(self.backend_cpu_reg(), wanted)
        extras = itertools.takewhile(
            bool, ct.CFUNCTYPE(ct.POINTER(_POINTER), _POINTER)(address)(None)
        )
        return next(kind for kind in extras if self.backend_buft_name(kind) == b"CPU_REPACK")

    def place(self, tensor: int, array: np.ndarray) -> None:
        buffer = self.backend_cpu_buffer_from_ptr(array.ctypes, array.nbytes)
        self.backend_tensor_alloc(buffer, tensor, array.ctypes)


def aligned(array: np.ndarray) -> np.ndarray:
    """A copy that begins on a cache line, as ggml needs."""
    raw = np.empty(array.nbytes + 64, np.uint8)
    copy = raw[-raw.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[:] = array
    return copy


@functools.cache
def library() -> Ggml:
    if folder := os.environ.get("GGML_LIB_DIR"):
        return Ggml(Path(folder))
    if (spec := importlib.util.find_spec("ggml")) is None:
        pytest.skip("needs ggml-python, from the bench extra")
    return Ggml(Path(spec.origin).parent / "lib")


class GgmlProduct:
    """`x @ w.T` on each of several copies of the weights in turn.

    With `routes`, a list of (M, S) arrays that are used in turn, `blocks` is a stack of experts.
    """

    def __init__(self, name, blocks, x, copies, threads, routes=()):
        self._ggml = ggml = library()
        self._backend, self._contexts = ggml.backend_cpu_init(), (ggml.context(), ggml.context())
        ggml.backend_cpu_set_n_threads(self._backend, threads)
        (m, k), n, (stored, working) = x.shape, blocks.shape[-2], self._contexts
        experts, slots = (len(blocks), routes[0].shape[1:]) if routes else (1, ())
        weights = [ggml.new_tensor_3d(stored, TYPES[name], k, n, experts) for _ in range(copies)]
        self._buffer = ggml.backend_alloc_ctx_tensors_from_buft(stored, ggml.buffer_type(name))
        for tensor in weights:
            ggml.backend_tensor_set(tensor, blocks.ctypes, 0, blocks.nbytes)

        self._x, self._out = aligned(x), aligned(np.zeros((m, *slots, n), np.float32))
        self._routes, graphs = [aligned(table.astype(np.int32)) for table in routes], []
        source = ggml.new_tensor_3d(working, FLOAT32, k, *((1, m) if routes else (m, 1)))
        ggml.place(source, self._x)
        for table, tensor in itertools.product(self._routes or [None], weights):
            if table is None:
                product = ggml.mul_mat(working, tensor, source)
            else:
                chosen = ggml.new_tensor_2d(working, INT32, *table.shape[::-1])
                ggml.place(chosen, table)
                product = ggml.mul_mat_id(working, tensor, source, chosen)
            ggml.place(product, self._out)
            graphs.append(ggml.new_graph_custom(working, 16, False))
            ggml.build_forward_expand(graphs[-1], product)
        self._graphs = itertools.cycle(graphs)

    def __call__(self) -> np.ndarray:
        self._ggml.backend_graph_compute(self._backend, next(self._graphs))
        return self._out

    def __del__(self):
        self._ggml.backend_buffer_free(self._buffer)
        for context in self._contexts:
            self._ggml.free(context)
