"""ggml, through ctypes, from the native build that `pip install llama-cpp-python` makes."""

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
    "ggml_mxfp4": 39, "mxfp4": 39, "ggml_nvfp4": 40, "q1_0": 41, "q2_0": 42, "iq1_s": 19,
    "iq1_m": 29, "iq2_xxs": 16, "iq2_xs": 17, "iq2_s": 22, "iq3_xxs": 18, "iq3_s": 21,
}  # fmt: skip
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
    "quantize_requires_imatrix": (ct.c_bool, _INT),
    "cpu_has_avx2": (_INT,),
    "cpu_has_neon": (_INT,),
    "backend_cpu_init": (_POINTER,),
    "backend_free": (None, _POINTER),
    "backend_supports_op": (ct.c_bool, _POINTER, _POINTER),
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
        kind, (n, k) = TYPES[name], values.shape
        blocks = np.empty((n, self.row_size(kind, k)), np.uint8)
        importance = np.ones(k, "f").ctypes if self.quantize_requires_imatrix(kind) else None
        self.quantize_chunk(kind, values.ctypes, blocks.ctypes, 0, n, k, importance)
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

    @functools.cached_property
    def paths(self) -> dict[str, int]:
        """This build's buffer types by name, each with kernels of its own: CPU, CPU_REPACK, AMX."""
        wanted = b"ggml_backend_dev_get_extra_bufts"
        address = self.backend_reg_get_proc_address(self.backend_cpu_reg(), wanted)
        extras = ct.CFUNCTYPE(ct.POINTER(_POINTER), _POINTER)(address)(None)
        kinds = self.backend_cpu_buffer_type(), *itertools.takewhile(bool, extras)
        return {self.backend_buft_name(kind).decode(): kind for kind in kinds}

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
    if (spec := importlib.util.find_spec("llama_cpp")) is None:
        pytest.skip("needs llama-cpp-python, from the bench extra")
    return Ggml(Path(spec.origin).parent / "lib")


class GgmlWeights:
    """Copies of a matrix, or of a stack of experts, in one of ggml's buffer types."""

    def __init__(self, name, blocks, k, copies, threads, path):
        self._ggml = ggml = library()
        self._backend, self._context = ggml.backend_cpu_init(), ggml.context()
        ggml.backend_cpu_set_n_threads(self._backend, threads)
        self._n, experts = blocks.shape[-2], blocks.shape[:-2] or (1,)
        self._tensors = [
            ggml.new_tensor_3d(self._context, TYPES[name], k, self._n, *experts)
            for _ in range(copies)
        ]
        self._buffer = ggml.backend_alloc_ctx_tensors_from_buft(self._context, ggml.paths[path])
        source = ggml.new_tensor_3d(self._context, FLOAT32, k, 1, *experts)
        product = ggml.mul_mat(self._context, self._tensors[0], source)
        self.is_supported = experts != (1,) or ggml.backend_supports_op(self._backend, product)
        for tensor in self._tensors * self.is_supported:
            ggml.backend_tensor_set(tensor, blocks.ctypes, 0, blocks.nbytes)

    def products(self, x, routes=None):
        """A call of `x @ w.T` for each copy. `routes`, (M, S), picks each row's experts."""
        ggml, context, (m, k) = self._ggml, self._context, x.shape
        slots = () if routes is None else routes.shape[1:]
        arrays = [aligned(x), aligned(np.zeros((m, *slots, self._n), np.float32))]
        source = ggml.new_tensor_3d(context, FLOAT32, k, *((1, m) if slots else (m, 1)))
        ggml.place(source, arrays[0])
        if slots:
            arrays.append(aligned(routes.astype(np.int32)))
            chosen = ggml.new_tensor_2d(context, INT32, *routes.shape[::-1])
            ggml.place(chosen, arrays[2])

        def product_with(tensor):
            if slots:
                product = ggml.mul_mat_id(context, tensor, source, chosen)
            else:
                product = ggml.mul_mat(context, tensor, source)
            ggml.place(product, arrays[1])
            ggml.build_forward_expand(graph := ggml.new_graph_custom(context, 16, False), product)
            return functools.partial(self._compute, graph, arrays)

        return [product_with(tensor) for tensor in self._tensors]

    def _compute(self, graph, arrays) -> np.ndarray:
        self._ggml.backend_graph_compute(self._backend, graph)
        return arrays[1]

    def __del__(self):
        self._ggml.backend_buffer_free(self._buffer)
        self._ggml.backend_free(self._backend)
        self._ggml.free(self._context)
