"""`Buffer`: its bytes are those of `quantize`, and its views are ordinary tensors."""

import copy
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest

import tilequant as tq
from support import (
    BF16,
    EVERY_FORMAT,
    INT8_TOLERANCE,
    STRIDES,
    assert_close,
    assert_same,
    columns_for,
    contents,
    gaussian,
    run_python,
    weights,
)
from tilequant_kernels.cpu.attention.append import Append
from transformer_support import APPENDABLE, filled_buffer


@pytest.mark.parametrize("name", APPENDABLE)
def test_appends_give_the_bytes_of_quantize(name):
    format, x = EVERY_FORMAT[name], weights(2, 70, columns_for(name, 83))
    buffer = tq.Buffer(format, (2, 8, x.shape[-1]))
    for piece in np.split(x, [1, 2, 31, 34], axis=1):  # across panels, and past the capacity
        buffer.append(piece)
    expected = tq.quantize(x, format)
    assert len(buffer) == 70
    assert contents(buffer.tensor) == contents(expected)
    assert_same(buffer.tensor.dequantize(), expected.dequantize())


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("name", ["q8_0", "q5_1"])
def test_the_bytes_are_those_of_gguf(name):
    x, kind = weights(3, 40, 64), gguf.GGMLQuantizationType[name.upper()]
    assert filled_buffer(name, x).tensor.tobytes() == gguf.quantize(x, kind).tobytes()


@pytest.mark.parametrize("name", sorted(EVERY_FORMAT.keys() - APPENDABLE))
def test_other_formats_are_refused(name):
    with pytest.raises(ValueError, match=r"span rows|no encoder"):
        tq.Buffer(EVERY_FORMAT[name], (8, 256))


@pytest.mark.parametrize("layout", STRIDES)
def test_awkward_layouts(layout):
    x = STRIDES[layout](weights(5, 64))
    assert contents(filled_buffer("q8_0", x).tensor) == contents(tq.quantize(x, "q8_0"))


@pytest.mark.parametrize("dtype", ["f2", "f8", BF16], ids=str)
def test_other_dtypes_and_stacks_of_any_strides(dtype):
    x = weights(2, 3, 5, 4, 64)
    for given in x.astype(dtype), x.swapaxes(2, 3), x[1].swapaxes(0, 2), x[:, :1, ::-1]:
        assert contents(filled_buffer("q8_1", given).tensor) == contents(tq.quantize(given, "q8_1"))


def test_the_longest_rows():
    x = weights(2, 1 << 16)
    for name in "q4_k", "int8":
        assert contents(filled_buffer(name, x).tensor) == contents(tq.quantize(x, name))


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("name", ["q4_0", "int8"])
@pytest.mark.parametrize("m", [1, 40])
def test_a_view_multiplies_like_any_tensor(name, m):
    buffer = filled_buffer(name, weights(3, 50, 64))
    with pytest.raises(ValueError, match="finite"):
        buffer.append(np.full((3, 5, 64), np.inf))  # which leaves NaN just past the rows
    w, x, grad = buffer.tensor, gaussian(m, 64), gaussian(m, 50)
    dense = w.dequantize().astype(float)
    assert_close(x @ w.mT, x @ dense.mT)
    assert_close(grad @ w, grad @ dense)
    assert_close(tq.matmul(x, w.mT, activations="int8"), x @ dense.mT, INT8_TOLERANCE)
    assert_close(tq.matmul(x, w.mT, gate=w[:].mT), (x @ dense.mT) ** 2)
    assert_close(tq.routed_matmul(x, w.mT, np.full((m, 1), 2))[:, 0], x @ dense[2].T)
    assert_same(w[1, 40:].dequantize(), dense[1, 40:])


@pytest.mark.parametrize("taps", [1, 3])
def test_a_view_convolves(taps):
    filters, x = weights(4, taps, 32), gaussian(1, 9, 32)
    buffer = filled_buffer("q4_0", filters)
    assert_same(tq.conv(x, buffer.tensor), tq.conv(x, tq.quantize(filters, "q4_0")))
    assert buffer.tensor.tobytes() == tq.quantize(filters, "q4_0").tobytes()


def test_views_share_memory_yet_never_change():
    x, other = weights(2, 40, 32), weights(2, 100, 32, seed=1)
    buffer = tq.Buffer("q8_0", (2, 64, 32))
    buffer.append(x[:, :30])
    first = buffer.tensor
    buffer.append(x[:, 30:])
    second = buffer.tensor
    assert first._storage.packed.codes == second._storage.packed.codes
    buffer.truncate(35)
    buffer.append(other[:, :5])  # in place, this would overwrite rows of the second
    third = buffer.tensor
    buffer.append(other)
    mixed = np.concatenate([x[:, :35], other[:, :5], other], 1)
    views = (first, x[:, :30]), (second, x), (third, mixed[:, :40]), (buffer.tensor, mixed)
    for view, values in views:
        assert view.tobytes() == tq.quantize(values, "q8_0").tobytes()


def test_rows_that_no_view_has_are_overwritten_in_place():
    buffer = filled_buffer("q8_0", weights(20, 32))
    memory = buffer.tensor._storage.packed.codes
    buffer.truncate(3)
    buffer.append(weights(17, 32, seed=1))
    assert buffer.tensor._storage.packed.codes == memory


def test_huge_scales_turn_off_the_paths_that_they_would_overflow():
    x = np.concatenate([weights(4, 32), weights(4, 32) * np.float32(1e36)])
    buffer, small = filled_buffer("mxfp8", x[:4]), gaussian(2, 32) / 1000
    assert np.isfinite(small @ buffer.tensor.T).all()
    buffer.append(x[4:])
    assert_close(small @ buffer.tensor.T, small @ buffer.tensor.dequantize().astype(float).T)


@pytest.mark.parametrize("duplicate", [copy.copy, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_copy_grows_apart(duplicate):
    x = weights(2, 50, 40)
    buffer = filled_buffer("int8", x[:, :45])
    twin = duplicate(buffer)
    twin.append(x[:, 45:])
    assert len(buffer) == 45
    assert_same(twin.tensor, tq.quantize(x, "int8"))


def test_threads_lose_no_rows():
    buffer, rows = tq.Buffer("int8", (0, 16)), np.arange(400.0)[:, None, None] * np.ones((3, 16))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(buffer.append, rows))
    assert_same(np.sort(buffer.tensor.dequantize()[:, 0]).round(), np.arange(400).repeat(3))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_can_use_a_buffer_that_another_thread_held():
    code = """if True:
        import os, signal, threading, numpy as np, tilequant as tq
        buffer = tq.Buffer("q8_0", (4, 32))
        holder = threading.Thread(target=buffer._lock.acquire)
        holder.start(), holder.join()
        if not os.fork():
            signal.alarm(200)
            buffer.append(np.ones((2, 32)))
            os._exit(len(buffer.tensor))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_python(code) == "2"


def test_an_interrupted_refusal_is_forgotten(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    buffer, rows = tq.Buffer("q8_0", (4, 32)), weights(2, 32)
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(Append, "settle", interrupt)
        buffer.append(rows * np.nan)
    buffer.append(rows)
    assert len(buffer) == 2


def test_a_buffer_in_place_of_its_tensor(tmp_path):
    buffer, x = filled_buffer("q8_0", weights(32, 32)), gaussian(32)
    calls = (
        lambda: x @ buffer,
        lambda: tq.matmul(x, buffer),
        lambda: tq.matmul(x, buffer.tensor, gate=buffer),
        lambda: tq.concatenate([buffer]),
        lambda: tq.save(tmp_path / "a.safetensors", {"a": buffer}),
    )
    for call in calls:
        with pytest.raises(TypeError, match=r"its \.tensor"):
            call()


def test_empty_buffers_and_appends():
    for shape in (0, 32), (0, 4, 32):
        buffer = tq.Buffer("q8_0", shape)
        assert buffer.tensor.dequantize().shape == (*shape[:-2], 0, 32)
        buffer.append(np.ones(shape))
        assert buffer.tensor.shape == shape


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (np.ones((2, 32)), ValueError, r"takes \(2, rows, 32\), but x has shape \(2, 32\)"),
        (np.ones((3, 1, 32)), ValueError, "takes"),
        (np.ones((2, 1, 64)), ValueError, "takes"),
        (np.ones((2, 1, 32), int), TypeError, "holds int64"),
        (tq.quantize(np.ones((2, 1, 32)), "q8_0"), TypeError, "already quantized"),
        (np.pad([[[np.nan]]], [(1, 0), (70, 0), (0, 31)]), ValueError, r"x\[1, 70, 0\] is nan"),
        (np.full((2, 1, 32), 1e300), ValueError, "finite in float32"),
        (np.full((2, 1, 32), 1e9), ValueError, "q8_0 cannot hold x, which reaches 1e"),
    ],
)
def test_a_refused_append_leaves_the_buffer_as_it_was(x, error, message):
    rows = weights(2, 6, 32)
    buffer = filled_buffer("q8_0", rows[:, :5])
    with pytest.raises(error, match=message):
        buffer.append(x)
    buffer.append(rows[:, 5:])
    assert buffer.tensor.tobytes() == tq.quantize(rows, "q8_0").tobytes()


def test_other_refusals():
    for shape in (32,), (4, 0), (4, 1 << 17), (4, 33), (-1, 32):
        with pytest.raises(ValueError, match="Buffer: "):
            tq.Buffer("q8_0", shape)
    buffer = filled_buffer("q8_0", weights(3, 32))
    for n, error in (4, ValueError), (-1, ValueError), (1.0, TypeError):
        with pytest.raises(error, match="truncate: "):
            buffer.truncate(n)
    assert len(buffer) == 3
