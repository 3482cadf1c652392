"""The descriptors describe the real buffers: `Packing` their words, and a fact their sizes."""

import numpy as np
import pytest

import tilequant as tq
from decoder_cases import packed
from support import assert_close, assert_same, gaussian, quantized, reference_product
from tilequant.layout import NVIDIA, RDNA4, Device, K, Matrix, N, TargetProperties
from tilequant_kernels.cpu.storage.layout import strand_of
from tilequant_kernels.cuda.storage.layout import TileLayout, fragment_order
from tilequant_kernels.planning.problem import Problem
from tilequant_kernels.storage.base import Band


def with_codes(name, rows, columns):
    w = quantized(name, rows, columns)
    return w, w._read(slice(0, rows)).codes


@pytest.mark.parametrize("name", ["q4_0", "q5_0", "q8_0", "u7-zero"])
def test_packing_gives_the_words_of_a_panel(name):
    w, codes = with_codes(name, 64, 96)
    matrix = w._storage
    words = packed(strand_of(w.format.scheme.field.bits), codes.reshape(-1, matrix.isa.nr, 3, 32))
    streams = words.transpose(3, 0, 2, 1).reshape(words.shape[-1], -1)
    assert_same(matrix.buffers["codes"][:, : streams.shape[1]], streams)
    assert {name: one.nbytes for name, one in matrix.buffers.items()} == {
        name: one.nbytes for name, one in matrix.fact.buffers.items()
    }


@pytest.mark.parametrize("name", ["q4_0", "nvfp4", "u4-offset"])
@pytest.mark.parametrize("rows", [1, 3, 15])
def test_a_few_rows_are_not_padded_to_a_panel(name, rows):
    w = quantized(name, rows, 1 << 16)
    assert sum(one.nbytes for one in w._storage.buffers.values()) < 1.05 * w.nbytes
    x = gaussian(30, 1 << 16)
    for got in (x @ w.T, np.stack([row @ w.T for row in x])):  # staged, then fused
        assert_close(got, reference_product(x, w))


@pytest.mark.portable
@pytest.mark.parametrize("name", ["q4_0", "nf4", "tq2_0"])
def test_the_mma_properties_and_packing_give_the_words_of_a_tile(name):
    if len(tq.devices()) < 2:
        pytest.skip("needs an NVIDIA GPU, or NUMBA_ENABLE_CUDASIM=1")
    from tilequant_kernels.cuda.runtime.current import runtime

    (w, codes), gpu = with_codes(name, 16, 256), tq.devices()[1]
    row, column = np.moveaxis(gpu.properties.mma.positions("a", Matrix((16, 16), "f2")), -1, 0)
    strands = np.hstack([codes[row % 8 * 2 + row // 8, column + at] for at in range(0, 64, 16)])
    expected = packed(TileLayout.of(w.format.scheme).strand, strands)
    first_tile, on_gpu = np.empty_like(expected), w.to("cuda")
    with runtime.using(gpu.name):
        runtime.download(on_gpu._storage.packed.codes, first_tile)
    assert_same(first_tile, expected)


def test_the_fragment_order_is_the_devices():
    assert fragment_order(Device(properties=TargetProperties(NVIDIA))).slots[:5] == (
        (0, 0), (0, 1), (1, 0), (1, 1), (0, 8),
    )  # fmt: skip
    with pytest.raises(ValueError, match="four lanes to share two rows"):
        fragment_order(Device(properties=TargetProperties(RDNA4)))


@pytest.mark.parametrize(
    ("format", "along_k"),
    [
        (tq.FORMATS["int4"], ((0,), ())),
        (tq.FORMATS["int8"], ((), (0,))),
        (tq.FORMATS["nvfp4"], ((0,), (1,))),
        (tq.FORMATS["q8_1"], ((0,), ())),  # its sums are never loaded
        (tq.Format("u4", "row", "f16", offset=True), ((0, 1), ())),
    ],
    ids=str,
)
def test_the_axes_say_which_loop_loads_each_scale(format, along_k):
    assert format.scheme.scale_loads(K) == along_k
    assert format.scheme.scale_loads(N) == (along_k[0] + along_k[1], ())


def test_a_packed_fact_refuses_what_would_overrun_its_buffers():
    w = quantized("q4_0", 40, 64)
    matrix, band = w._storage, w._read(slice(0, 32))
    wrong_bands = [
        (32, band),
        (8, Band(band.codes[:8], (band.scale_tensors[0][:8],))),
        (0, Band(band.codes[:, :32], band.scale_tensors)),
        (0, Band(band.codes, (band.scale_tensors[0].astype(np.uint32),))),
    ]
    for first_row, wrong in wrong_bands:
        with pytest.raises(ValueError, match="cannot take a band"):
            matrix.write(first_row, wrong)
    with pytest.raises(ValueError, match="rows 0 to 40"):
        matrix.read(np.arange(41))
    with pytest.raises(ValueError, match=r"a plan for \(40, 96\)"):
        matrix.fact.require_problem(matrix.scheme, Problem(1, 40, 96))
    assert (gaussian(64) @ w.T).shape == (40,)
