"""`tilequant.jit` in a user's `@cuda.jit` kernel: run, simulated, and compiled with no GPU."""

import re
from pathlib import Path
from types import SimpleNamespace

import numba
import numpy as np
import pytest

import tilequant as tq
from gpu_support import ALL_FORMATS, gaussian, ragged_columns
from support import CHECKPOINTS, assert_same, quantized_like, run_python
from tilequant import jit, layout
from tilequant_kernels.cuda.intrinsics.isa import SIMULATED
from tilequant_kernels.extension.tensor_type import Description, tensor_type

pytest.importorskip("numba_cuda")

if not SIMULATED:
    from tilequant_kernels.cuda.runtime import build, numba_cuda_compat
from numba import cuda

pytestmark = pytest.mark.filterwarnings("ignore:Grid size")
compiles = pytest.mark.skipif(SIMULATED, reason="the simulator compiles nothing")
THREADS = 2 if SIMULATED else 32
E4M3 = jit.decoder(layout.Quant(layout.E4M3))


def copy_values(w, out):
    for i in range(cuda.grid(1), out.shape[0], cuda.gridsize(1)):
        for j in range(out.shape[1]):
            out[i, j] = jit.value(w, i, j)


def decode_words(decode, words, out):
    for at in range(cuda.grid(1), len(words), cuda.gridsize(1)):
        out[0, at], out[1, at] = decode(words[at], 1), E4M3(words[at], 1)


copy_kernel = cuda.jit(copy_values)


def values_of(w, shape=None):
    out = cuda.device_array(shape or w.shape, np.float32)
    copy_kernel[1, THREADS](w, out)
    return out.copy_to_host()


@pytest.mark.portable
@pytest.mark.parametrize(
    "name",
    [
        "q3_k",
        "nvfp4",
        *(
            pytest.param(name, marks=pytest.mark.gpu)
            for name in ["q4_0", "q5_1", "q4_k", "int8", "nf4", "fp8_e4m3", "u7 book", "u1 zero"]
        ),
    ],
)
def test_a_kernel_reads_each_value(name):
    format = ALL_FORMATS[name]
    w = quantized_like(gaussian(19, ragged_columns(format, 141)), format)
    assert values_of(w.to("cuda")).tobytes() == w.dequantize().tobytes()


@pytest.mark.portable
def test_a_view_of_reordered_columns():
    w = tq.load(CHECKPOINTS / "vectors" / "gptq-v1-4bit")["layer.weight"][:3]
    moved = w.to("cuda")
    assert_same(values_of(moved.T), w.dequantize().T)
    assert jit.value(moved, -1, 77) == w.dequantize()[-1, 77]


@pytest.mark.portable
def test_decoders_as_arguments_and_as_globals():
    field, words = layout.Quant(layout.E2M1), np.arange(1 << 8, dtype=np.uint32) * 0x110
    out = cuda.device_array((2, len(words)), np.float32)
    cuda.jit(decode_words)[1, THREADS](jit.decoder(field), cuda.to_device(words), out)
    codes = np.uint8([words >> 4 & 15, words >> 8 & 255])
    expected = codes[0].view(layout.E2M1.dtype), codes[1].view(layout.E4M3.dtype)
    assert_same(out.copy_to_host(), [one.astype(np.float32) for one in expected])


@pytest.mark.gpu
def test_a_buffers_rows_and_nan_beyond_them():
    index = tq.Buffer("q4_0", (64, 96), device="cuda")
    index.append(x := gaussian(21, 96))
    found = values_of(index.tensor, (22, 97))
    assert_same(found[:21, :96], tq.quantize(x, "q4_0").dequantize())
    assert np.isnan(found[21]).all() and np.isnan(found[:, 96]).all()


@pytest.mark.gpu
def test_the_example_runs_on_both_devices():
    printed = run_python(Path(__file__).parents[2] / "examples" / "numba_distances.py")
    errors = re.findall(r"row 1234 is nearest, relative error (\S+)", printed)
    assert [float(error) < 1e-5 for error in errors] == [True, True]


def type_on_gpu(name, axes=(0, 1)):
    return tensor_type(name, Description(ALL_FORMATS[name].scheme, 0, True, ""), axes)


def ptx_of(kernel, *types):
    return cuda.compile_ptx(kernel, types, cc=(9, 0))[0]


@compiles
@pytest.mark.parametrize("name", ["q4_k", "nf4"])
def test_values_compile_with_no_gpu(name):
    text = ptx_of(copy_values, type_on_gpu(name), numba.float32[:, ::1])
    assert build.assemble(text, 90)[0].startswith(b"\x7fELF")
    assert "mul.rn.f32" in text and "fma" not in text and ".local" not in text


@compiles
def test_a_launch_gives_each_parameter_that_the_kernel_has(monkeypatch):
    """A tensor on the host stands in for one on a GPU, whose storage differs only in `packed`."""
    from tilequant_kernels.cuda.storage.layout import PackedWeights

    w, decode = tq.quantize(gaussian(4, 64), "q4_0"), jit.decoder(layout.Index(4))
    w._storage.device, w._storage.packed = "cuda:0", PackedWeights(*range(1, 9))
    monkeypatch.setattr(numba_cuda_compat, "launching_device", lambda: "cuda:0")
    kinds, kernel, given = (
        (numba.typeof(w), numba.typeof(decode)),
        SimpleNamespace(extensions=[]),
        [],
    )

    def function(w, decode):
        cuda.local.array(1, np.float32)[0] = decode(len(w.T) * w.ndim, 0)

    for kind, argument in zip(kinds, (w, decode), strict=True):
        cuda.dispatcher._Kernel._prepare_args(kernel, kind, argument, 0, [], given)
    assert [one.value for one in given] == [*range(1, 9), 4, 64, 0, 0, 0]
    assert ptx_of(function, *kinds).count(".param .u64") == len(given)
    monkeypatch.setattr(numba_cuda_compat, "launching_device", lambda: "cuda:1")
    with pytest.raises(ValueError, match="would run on cuda:1, but its tensor is on cuda:0"):
        cuda.dispatcher._Kernel._prepare_args(kernel, kinds[0], w, 0, [], [])


@compiles
def test_a_tensor_on_the_wrong_device_is_refused():
    on_cpu = numba.typeof(tq.quantize(gaussian(4, 64), "q4_0"))
    with pytest.raises(numba.TypingError, match=r"w\.to\('cuda'\)"):
        ptx_of(copy_values, on_cpu, numba.float32[:, ::1])
    with pytest.raises(numba.TypingError, match=r"w\.to\('cpu'\)"):
        numba.njit((type_on_gpu("q4_k"),))(lambda w: w.shape)
