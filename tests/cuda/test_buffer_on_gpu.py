"""`Buffer` on a GPU, and rows that are picked by ids there."""

import pickle

import numpy as np
import pytest

import tilequant as tq
from gpu_support import BFLOAT16, TOLERANCES, gaussian, to_device
from support import (
    EVERY_FORMAT,
    assert_close,
    assert_same,
    columns_for,
    contents,
    quantized,
    weights,
)
from transformer_support import APPENDABLE

gpu, portable = pytest.mark.gpu, pytest.mark.portable
SIMULATED_FORMATS = "q8_0", "q5_1", "int8", "nf4", "u3-zero", "iq4_nl"


def filled(name, rows, spare=0):
    *outer, length, columns = rows.shape
    buffer = tq.Buffer(EVERY_FORMAT[name], (*outer, length + spare, columns), device="cuda")
    buffer.append(to_device(rows))
    return buffer


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=portable if name in SIMULATED_FORMATS else gpu)
        for name in APPENDABLE
    ],
)
def test_appends_give_the_bytes_of_quantize(name):
    format, x = EVERY_FORMAT[name], weights(2, 5, columns_for(name, 141)).astype(BFLOAT16)
    x[0, 1], x[1, 2, 5:], x[1, 3] = 0, 0, abs(x[1, 3]) + 1
    buffer = filled(name, -x[:, ::-1])
    buffer.truncate(0)  # the old bits must not show through
    for piece in np.split(x, [1, 4], axis=1):
        buffer.append(to_device(piece))
    expected = tq.quantize(x, format)
    assert (len(buffer), buffer.device, buffer.tensor.device) == (5, "cuda:0", "cuda:0")
    assert contents(buffer.tensor) == contents(expected)
    assert_same(buffer.tensor.dequantize().copy_to_host(), expected.dequantize())


@gpu
@pytest.mark.parametrize("columns", [80, 83, 128])
@pytest.mark.parametrize("name", ["u4-offset", "u3-zero", "u4-zero-row"])
def test_a_short_last_block_that_is_far_from_zero(name, columns):
    x = 5 + abs(weights(3, columns))
    expected = contents(tq.quantize(x, EVERY_FORMAT[name]))
    assert contents(filled(name, x).tensor) == expected
    assert contents(tq.quantize(to_device(x), EVERY_FORMAT[name])) == expected


@gpu
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_other_dtypes_many_rows_and_long_ones(dtype):
    for name, x in ("q8_1", weights(2, 3, 2, 70, 64)), ("int8", weights(2, 1 << 16)):
        given = x.astype(dtype)
        assert contents(filled(name, given).tensor) == contents(tq.quantize(given, name))


@gpu
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_strided_arrays_of_each_library(library):
    xp, x = pytest.importorskip(library), weights(2, 3, 5, 4, 128)
    on_gpu = xp.asarray(x).cuda() if library == "torch" else xp.asarray(x)
    for cut in lambda a: a.swapaxes(2, 3)[..., ::2], lambda a: a[1].swapaxes(0, 2)[..., 64:]:
        buffer = tq.Buffer("q8_0", cut(x).shape, device="cuda")
        buffer.append(cut(on_gpu))
        assert contents(buffer.tensor) == contents(tq.quantize(cut(x), "q8_0"))


@gpu
@pytest.mark.parametrize("name", ["q4_0", "int8"])
@pytest.mark.parametrize("m", [1, 40])
def test_a_view_multiplies_like_any_tensor(name, m, both_planners):
    buffer = filled(name, weights(3, 50, 64), spare=30)
    with pytest.raises(ValueError, match="finite"):
        buffer.append(np.full((3, 5, 64), np.inf))  # which leaves NaN just past the rows
    w, x, grad = buffer.tensor, gaussian(m, 64, dtype="f2"), gaussian(m, 50, dtype="f2")
    dense, tolerance = np.asarray(w, float), TOLERANCES["float16"]
    assert_close(x @ w.mT, x @ dense.mT, tolerance)
    assert_close(grad @ w, grad @ dense, tolerance)
    assert_close(tq.matmul(x, w.mT, gate=w.mT), (x @ dense.mT) ** 2, tolerance)
    assert_close(tq.routed_matmul(x, w.mT, np.full((m, 1), 2))[:, 0], x @ dense[2].T, tolerance)
    assert_close(
        x @ filled(name, weights(50, 64), spare=99).tensor.T,
        x @ np.asarray(tq.quantize(weights(50, 64), name), float).T,
        tolerance,
    )


@gpu
@pytest.mark.parametrize("taps", [1, 3])
def test_a_view_convolves(taps):
    filters, x = weights(4, taps, 32), gaussian(1, 9, 32)
    expected = tq.conv(x, tq.quantize(filters, "q4_0").to("cuda"))
    assert_same(tq.conv(x, filled("q4_0", filters).tensor), expected)


@portable
def test_views_share_memory_yet_never_change():
    x, other = weights(2, 4, 32), weights(2, 2, 32, seed=1)
    buffer = filled("q8_0", x[:, :2], spare=3)
    first = buffer.tensor
    buffer.append(x[:, 2:])
    second, memory = buffer.tensor, first._storage.packed.codes
    assert second._storage.packed.codes == memory
    buffer.truncate(3)
    buffer.append(other)
    assert buffer.tensor._storage.packed.codes == memory  # as a graph needs
    mixed = np.concatenate([x[:, :3], other], 1)
    for view, values in (first, x[:, :2]), (second, x), (buffer.tensor, mixed):
        assert view.tobytes() == tq.quantize(values, "q8_0").tobytes()


@portable
def test_a_copy_grows_apart():
    x = weights(2, 4, 40)
    buffer = filled("int8", x[:, :3], spare=1)
    twin = pickle.loads(pickle.dumps(buffer))
    twin.append(x[:, 3:])
    assert (len(buffer), twin.device) == (3, "cuda:0")
    assert_same(twin.tensor.dequantize().copy_to_host(), tq.quantize(x, "int8").dequantize())


@portable
@pytest.mark.parametrize("name", ["q8_0", "iq4_nl"])
@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.ones((2, 32)), r"takes \(2, rows, 32\)"),
        (np.ones((2, 3, 32)), "full: it has 1 rows and a capacity of 3"),
        (np.pad([[[np.nan]]], [(1, 0), (1, 0), (0, 31)]), r"x\[1, 1, 0\] is nan"),
        (np.full((2, 1, 32), 1e300), "finite in float32"),
        (np.full((2, 1, 32), 1e9), "cannot hold x, which reaches 1e"),
    ],
)
def test_a_refused_append_leaves_the_buffer_as_it_was(name, x, message):
    rows = weights(2, 2, 32)
    buffer = filled(name, rows[:, :1], spare=2)
    with pytest.raises(ValueError, match=message):
        buffer.append(to_device(x))
    buffer.append(rows[:, 1:])
    assert buffer.tensor.tobytes() == tq.quantize(rows, name).tobytes()


@portable
def test_a_refusal_leaves_no_trace_in_the_range_of_the_rows():
    buffer, huge = filled("mxfp4", weights(1, 32), spare=2), np.float32(1e25) * weights(2, 32)
    huge[1, 0] = np.nan
    with pytest.raises(ValueError, match="is nan"):
        buffer.append(huge)
    assert not buffer.tensor._storage.range_flags.extreme


@gpu
def test_an_append_follows_those_on_other_streams():
    torch = pytest.importorskip("torch")
    k, v = (tq.Buffer("int8", (1, 4, 32), device="cuda") for _ in range(2))
    ones = torch.ones(1, 1, 32, device="cuda")
    for buffer in k, v:
        buffer.append(np.ones((1, 1, 32)))
    tq.attention(ones, k, v, append=(ones, ones))  # which compiles
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        tq.attention(ones, k, v, append=(ones, ones))
    k.append(np.full((1, 1, 32), 2.0))
    assert np.asarray(k.tensor)[0, :, 0].round().tolist() == [1, 1, 1, 2]


@portable
def test_empty_buffers_and_appends():
    for shape in (0, 32), (0, 4, 32), (2, 0, 32):
        buffer = tq.Buffer("q8_0", shape, device="cuda")
        assert buffer.tensor.dequantize().shape == (*shape[:-2], 0, 32)
        buffer.append(np.ones(shape))
        assert buffer.tensor.shape == shape
    with pytest.raises(ValueError, match="device='cuda'"):
        tq.Buffer("q8_0", (1, 32)).append(to_device(np.ones((1, 32))))


@gpu
def test_a_graph_appends_until_the_buffer_is_full():
    torch = pytest.importorskip("torch")
    x, graph = weights(2, 9, 64), torch.cuda.CUDAGraph()
    buffer, rows = filled("q8_0", x[:, :1], spare=7), torch.zeros(2, 2, 64, device="cuda")
    with torch.cuda.graph(graph):
        buffer.append(rows)
    assert len(buffer) == 1
    for at in 1, 3, 5, 7:
        rows.copy_(torch.tensor(x[:, at : at + 2]))
        graph.replay()
    with pytest.warns(UserWarning, match="rows were dropped"):
        assert len(buffer) == 7
    with pytest.raises(ValueError, match="full"):
        buffer.append(rows)
    buffer.append(rows[:, :1])
    assert buffer.tensor.tobytes() == tq.quantize(x[:, :8], "q8_0").tobytes()
    buffer.truncate(2)
    rows[1, 1, 5] = torch.inf
    graph.replay()
    with pytest.raises(ValueError, match=r"row 3 .* truncate\(3\)"):
        _ = buffer.tensor
    buffer.truncate(3)
    assert buffer.tensor.shape == (2, 3, 64)


@gpu
def test_a_format_that_searches_is_refused_in_a_graph():
    torch = pytest.importorskip("torch")
    buffer, rows = tq.Buffer("iq4_nl", (8, 32), device="cuda"), torch.ones(1, 32, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(ValueError, match="on the CPU"):
        buffer.append(rows + 1)
    assert len(buffer) == 0


@portable
@pytest.mark.parametrize("name", ["q8_0", "nf4", "nvfp4", "e4m3-tensor", "u2-zero-tile"])
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_ids_on_the_gpu_pick_rows(name, dtype):
    host, ids = quantized(name, 20, columns_for(name, 150)), np.array([[19], [-2], [3]], dtype)
    picked, expected = host.to("cuda")[to_device(ids)], host.dequantize()[ids]
    assert (picked.shape, picked.device) == (expected.shape, "cuda:0")
    assert_same(picked.dequantize().copy_to_host(), expected)
    assert_same(picked.T.dequantize(np.float16).copy_to_host(), expected.T.astype(np.float16))
    assert_same(picked.to("cpu").dequantize(), expected)


@portable
def test_picked_rows_multiply_and_refuse_what_the_table_lacks():
    host, x = quantized("q8_0", 20, 32), gaussian(2, 32)
    assert_close(x @ host.to("cuda")[to_device(np.array([7, 1]))].T, x @ host[[7, 1]].T)
    stray = host.to("cuda")[to_device(np.array([1, 20, -21]))]
    assert np.isnan(stray.dequantize().copy_to_host()).all(1).tolist() == [False, True, True]
    with pytest.raises(IndexError, match="index 20 is out of bounds"):
        stray.tobytes()


@gpu
def test_picking_rows_is_captured_and_keeps_its_own_ids():
    torch = pytest.importorskip("torch")
    host, graph = quantized("q4_0", 50, 64), torch.cuda.CUDAGraph()
    table, ids = host.to("cuda"), torch.zeros(2, 6, dtype=torch.long, device="cuda")
    with torch.cuda.graph(graph):
        rows = torch.as_tensor(table[ids[:, ::2]].dequantize(), device="cuda")
    ids.random_(50)
    graph.replay()
    expected, picked = host.dequantize()[ids[:, ::2].cpu().numpy()], table[ids[:, ::2]]
    assert_same(rows.cpu().numpy(), expected)
    ids.zero_()
    assert_same(picked.dequantize().copy_to_host(), expected)


@gpu
def test_cupy_captures_picked_rows():
    cupy = pytest.importorskip("cupy")
    host, stream = quantized("q4_0", 50, 64), cupy.cuda.Stream(non_blocking=True)
    table = host.to("cuda")
    with stream:
        ids = cupy.zeros(3, np.int32)
        cupy.asarray(table[ids].dequantize())  # so that CuPy's pool has the memory
        stream.begin_capture()
        try:
            rows = cupy.asarray(picked := table[ids].dequantize())
        finally:
            graph = stream.end_capture()
        ids[:] = cupy.asarray([49, 0, 7])
        graph.launch(stream)
        assert_same(rows.get(), host.dequantize()[[49, 0, 7]])
    assert picked.shape == (3, 64)
