"""A file's bytes go straight into panels: every bit lands where the layout says, and no other."""

import ctypes
import mmap
import pickle
import re
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

import packed_files
import tilequant as tq
from decoder_cases import packed
from support import CUSTOM, INTERLEAVED, SEPARATE, assert_same, contents, quantized, threads
from tilequant.layout import BlockQuantFact
from tilequant.tensor import assemble
from tilequant_kernels.cpu.storage.layout import strand_of
from tilequant_kernels.layout.bit_maps import CODES, stream_map
from tilequant_kernels.storage.base import Band, padded
from tilequant_kernels.storage.repacking import RawArray

pytestmark = pytest.mark.cpu_kernels

GGUF_TYPES = {name: name.removeprefix("ggml_").upper() for name in INTERLEAVED}
KNOWN_TO_GGUF = [name for name, kind in GGUF_TYPES.items() if hasattr(gguf.quants, kind)]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's memory calls")


def random_blocks(name, rows, blocks):
    layout = tq.FORMATS[name].layout
    data = np.random.default_rng(blocks).integers(0, 256, (rows, blocks * layout.nbytes), np.uint8)
    return data, (rows, blocks * layout.values)


def assert_panels(w, codes, *scale_tensors):
    """Against the layout's own description, zeros in the padding included."""
    matrix, lanes = w._storage, w._storage.packed.lanes
    strands = padded(codes, lanes, 32).reshape(-1, lanes, matrix.packed.steps, 32)
    words = packed(strand_of(w.format.scheme.field.bits), strands).transpose(3, 0, 2, 1)
    expected = {name: np.zeros_like(buffer) for name, buffer in matrix.buffers.items()}
    expected["codes"][:, : words[0].size] = words.reshape(len(words), -1)
    for position, scales in enumerate(scale_tensors):
        lines = padded(scales, lanes, 1).reshape(-1, lanes, scales.shape[1]).swapaxes(1, 2)
        expected[f"scales {position}"][:, : scales.shape[1]] = lines
    for name in expected.keys() - {"channel scales"}:
        np.testing.assert_array_equal(matrix.buffers[name], expected[name], err_msg=name)


@pytest.mark.parametrize("name", INTERLEAVED)
@pytest.mark.parametrize(("rows", "blocks"), [(1, 1), (33, 2), (70, 7), (3, 67), (64, 61)])
def test_any_blocks_give_the_panels_that_numpy_does(name, rows, blocks):
    """Odd counts of blocks end in part of a period, and three long rows make narrow lines."""
    data, shape = random_blocks(name, rows, blocks)
    w = tq.frombuffer(data, name, shape)
    dtypes = [np.dtype(np.uint8), *(one.dtype for one in w.format.scheme.scale_tensors)]
    assert_panels(w, *w.format.layout.split(data, dtypes))


@pytest.mark.parametrize("name", KNOWN_TO_GGUF)
def test_any_blocks_hold_what_gguf_decodes(name):
    """Through `tobytes`, which compiles no kernel for each format."""
    data, shape = random_blocks(name, 35, 11)
    w = tq.frombuffer(data, name, shape)
    kind = gguf.GGMLQuantizationType[GGUF_TYPES[name]]
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(data, kind)
        assert_same(
            gguf.dequantize(np.frombuffer(w.tobytes(), np.uint8).reshape(data.shape), kind),
            expected,
        )


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("is_scattered", [False, True])
@pytest.mark.parametrize("is_symmetric", [False, True])
def test_gptq_layers(tmp_path, bits, is_symmetric, is_scattered):
    path, weights = packed_files.gptq(tmp_path, (288, 1184), bits, 32, is_symmetric, is_scattered)
    assert_same(tq.load(path)["layer.weight"].dequantize(), weights())


@pytest.mark.parametrize("shape", [(8, 32), (72, 1184), (1064, 96), (8, 2080)])
@pytest.mark.parametrize("is_symmetric", [False, True])
def test_awq_layers(tmp_path, shape, is_symmetric):
    path, weights = packed_files.awq(tmp_path, shape, 32, is_symmetric)
    assert_same(tq.load(path)["layer.weight"].dequantize(), weights())


@pytest.mark.parametrize(
    ("shape", "bits", "is_scattered"),
    [((37, 1107), 4, False), ((37, 1107), 3, False), ((37, 1120), 4, True), ((2, 16416), 8, True)],
)
def test_compressed_tensors_layers(tmp_path, shape, bits, is_scattered):
    """The last has rows too long for a kernel to reorder."""
    path, weights = packed_files.compressed_tensors(tmp_path, shape, bits, 32, is_scattered)
    w = tq.load(path)["layer.weight"]
    assert_same(w.dequantize(), weights())
    codes, scale_tensors = w._read(slice(0, shape[0]))
    assert_panels(w, codes, *scale_tensors)


@pytest.mark.parametrize("name", [*SEPARATE, *CUSTOM])
def test_our_own_files_give_the_same_panels(tmp_path, name):
    format, random = {**tq.FORMATS, **CUSTOM}[name], np.random.default_rng(0)
    fact = BlockQuantFact(format, (2, 21, 1107))
    codes = random.integers(0, 1 << format.scheme.field.bits, fact.shape, np.uint8)
    grids = [
        random.integers(
            0, 1 << min(one.field.bits, 30), format._scales_shape(fact.shape, at), one.dtype
        )
        for at, one in enumerate(format.scheme.scale_tensors)
    ]
    cells = format._scale_rows(fact.shape, np.arange(fact.m))
    by_row = [grid.reshape(-1, grid.shape[-1])[cells] for grid in grids]
    flat = codes.reshape(fact.m, fact.k)
    w = assemble(fact, "cpu", lambda rows: Band(flat[rows], tuple(one[rows] for one in by_row)))
    assert_panels(w, flat, *by_row)
    tq.save(tmp_path / "w.safetensors", {"w": w})
    assert_panels(tq.load(tmp_path / "w.safetensors")["w"], flat, *by_row)


@pytest.mark.parametrize("write", [packed_files.gptq, packed_files.awq])
def test_a_column_major_layer_in_several_pieces(tmp_path, write):
    path, weights = write(tmp_path, (1032, 9344))
    assert_same(tq.load(path)["layer.weight"].dequantize(), weights())


def test_many_bands_on_any_number_of_threads():
    data, shape = random_blocks("q5_k", 2500, 21)
    for count in 1, 3:
        with threads(count):
            assert tq.frombuffer(data, "q5_k", shape).tobytes() == data.tobytes()


@pytest.mark.parametrize("place", [(0, 0), (40, 69), (17, 33)])
@pytest.mark.parametrize("code", [0x7F, 0xFF])
def test_one_nan_code_is_noticed(tmp_path, place, code):
    codes, scales = np.full((41, 70), 0xFE, np.uint8), np.full(41, 0x7F7F7F7F, np.uint32).view("f4")
    assert not tq.from_parts("fp8_e4m3", codes, scales)._storage.range_flags.nan_codes
    codes[place] = code
    tq.save(tmp_path / "w.safetensors", {"w": tq.from_parts("fp8_e4m3", codes, scales)})
    assert tq.load(tmp_path / "w.safetensors")["w"]._storage.range_flags.nan_codes


@pytest.mark.parametrize("others", [[1.0, -2.0], [np.nan, 3.0], [-np.nan, np.nan]])
@pytest.mark.parametrize("largest", [1e30, -1e30, -np.inf])
def test_the_largest_scale_is_found_among_nans_of_either_sign(largest, others):
    scales = np.resize(np.float32(others), (40, 2))
    scales[37, 1] = largest
    w = tq.from_parts("nf4", np.zeros((40, 128), np.uint8), scales)
    assert w._storage.range_flags.largest_scale == abs(np.float32(largest))


def at_end_of_memory(array):
    """A copy, in the same order, that ends where a protected page begins."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    guard = ctypes.c_void_p(memory.ctypes.data + size)
    assert not ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0)
    copy = np.ndarray(array.shape, array.dtype, memory, size - array.nbytes, array.strides)
    copy[...] = array
    return copy


@on_linux
@pytest.mark.parametrize("name", ["q4_0", "ggml_mxfp4", "q6_k", "iq2_s", "tq1_0"])
@pytest.mark.parametrize("rows", [1, 32, 35])
def test_no_byte_past_the_blocks_is_read(name, rows):
    data, shape = random_blocks(name, rows, 5)
    assert contents(tq.frombuffer(at_end_of_memory(data), name, shape)) == contents(
        tq.frombuffer(data, name, shape)
    )


@on_linux
@pytest.mark.parametrize("rows", [2, 32, 35])
def test_no_byte_past_a_column_is_read(rows):
    w = quantized("u8-zero", rows, 300)
    codes, scales, zeros, _ = w.parts()
    codes, scales, zeros = (at_end_of_memory(np.asfortranarray(a)) for a in (codes, scales, zeros))
    assert contents(tq.from_parts(w.format, codes, scales, zeros=zeros)) == contents(w)


def test_a_matrix_refuses_raw_rows_that_would_overrun_anything():
    matrix = quantized("int4", 40, 256)._storage
    codes = RawArray(np.zeros((32, 128), np.uint8), stream_map(4, CODES))
    scales = RawArray.of(1, np.zeros((32, 2), np.uint16))
    for first_row, arrays in [
        (32, [codes, scales]),
        (8, [codes, scales]),
        (0, [codes]),
        (0, [codes, scales, scales]),
        (0, [codes._replace(words=codes.words[:, :127]), scales]),
        (0, [codes, scales._replace(words=scales.words[:31])]),
    ]:
        with pytest.raises(ValueError, match="cannot take a band"):
            matrix.repack(first_row, arrays, 1)


@on_linux
def test_a_files_pages_leave_the_process_but_a_buffers_stay(tmp_path):
    data, shape = random_blocks("q4_k", 2048, 16)
    buffer = mmap.mmap(-1, data.size, mmap.MAP_PRIVATE)
    buffer[:] = data.tobytes()
    w = tq.frombuffer(buffer, "q4_k", shape)
    assert buffer[:] == data.tobytes()

    tq.save(path := tmp_path / "w.gguf", {"before": np.arange(9), "w": w})
    model = tq.load(path)
    before = model["before"]
    assert model["w"].tobytes() == data.tobytes()
    regions = Path("/proc/self/smaps").read_text().partition(str(path))[2]
    assert int(re.search(r"Rss:\s*(\d+) kB", regions)[1]) << 10 < data.size / 2
    assert_same(before, np.arange(9))


def test_load_checks_its_device_first_and_a_pickle_falls_back_to_the_cpu(tmp_path):
    with pytest.raises(ValueError, match="load: no device is called 'gpu'"):
        tq.load(tmp_path / "absent.gguf", device="gpu")
    tq.save(tmp_path / "w.gguf", {"w": quantized("q4_0", 4, 32)})
    model = tq.load(tmp_path / "w.gguf", device=tq.devices()[0])
    assert model["w"].device == "cpu"
    model._device = "cuda:99"
    assert pickle.loads(pickle.dumps(model))["w"].device == "cpu"
