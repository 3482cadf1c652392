"""`conv` and `resample`, against PyTorch in float64."""

import pickle
import tracemalloc

import numpy as np
import pytest

import tilequant as tq
from test_batches import assert_close, normal

torch = pytest.importorskip("torch")


def channels_first(array):
    return torch.from_numpy(np.asarray(array).astype(np.float64)).movedim(-1, 1)


def torch_conv(x, w, bias=None, **options):
    convolve = getattr(torch.nn.functional, f"conv{x.ndim - 2}d")
    y = convolve(channels_first(x), channels_first(w), **options).movedim(1, -1).numpy()
    return y if bias is None else y + bias


def torch_resample(x, size, mode):
    name = ["linear", "bilinear", "trilinear"][x.ndim - 3] if mode == "linear" else mode
    return (
        torch.nn.functional.interpolate(channels_first(x), size, mode=name).movedim(1, -1).numpy()
    )


CONVOLUTIONS = [
    ((2, 19, 5), (7, 3, 5), {}),
    ((1, 700, 33), (40, 11, 33), {"stride": 3, "padding": 20, "dilation": 2}),
    ((2, 23, 17, 3), (70, 7, 7, 3), {"stride": 2, "padding": 3}),
    ((9, 7, 7, 64), (33, 3, 3, 64), {"padding": 1}),
    ((1, 40, 40, 96), (8, 3, 2, 96), {"stride": (1, 2), "padding": (2, 0), "dilation": (2, 4)}),
    ((2, 9, 9, 40), (5, 1, 1, 40), {}),
    ((2, 9, 9, 40), (5, 1, 1, 40), {"stride": 2}),
    ((1, 3, 3, 1), (1, 1, 1, 1), {"stride": 2, "padding": 1}),
    ((2, 5, 8, 6, 10), (4, 2, 3, 3, 10), {"stride": (1, 2, 1), "padding": 1}),
    ((1, 40, 40, 2), (3, 35, 35, 2), {}),
    ((0, 5, 5, 3), (2, 3, 3, 3), {}),
]


@pytest.mark.cpu_kernels
@pytest.mark.parametrize(("x_shape", "w_shape", "options"), CONVOLUTIONS)
def test_conv(x_shape, w_shape, options):
    x, w, bias = normal(*x_shape), tq.quantize(normal(*w_shape), "int8"), normal(w_shape[0])
    expected = torch_conv(x, w, bias, **options)
    assert_close(tq.conv(x, w, bias=bias, **options), expected)


@pytest.mark.parametrize(("format", "channels"), [("q4_k", 256), ("nvfp4", 40), ("fp8_block", 130)])
def test_weights_are_unchanged_by_the_layout_that_conv_gives_them(format, channels):
    x, w = normal(2, 6, 6, channels), tq.quantize(normal(5, 3, 3, channels), format)
    before, values, product = pickle.dumps(w), w.dequantize(), x[0, 0] @ w.mT
    for _ in range(2):
        assert_close(tq.conv(x, w, padding=1), torch_conv(x, values, padding=1))
        assert pickle.dumps(w) == before
        np.testing.assert_array_equal(w.dequantize(), values)
        np.testing.assert_array_equal(w[[4, 0], 1].dequantize(), values[[4, 0], 1])
        np.testing.assert_array_equal(x[0, 0] @ w.mT, product)


def test_conv_takes_halves_strides_and_torch():
    x, w = normal(2, 8, 9, 9), tq.quantize(normal(4, 3, 3, 8), "int8")
    y = tq.conv(torch.from_numpy(x).half().movedim(1, -1), w)
    assert y.dtype == torch.half
    assert_close(y.numpy(), torch_conv(np.moveaxis(x.astype(np.float16), 1, -1), w), 1e-3)


def test_nan_reaches_only_the_windows_that_hold_it():
    x, w = normal(1, 9, 9, 3), tq.quantize(normal(4, 2, 2, 3), "int8")
    x[0, 4, 4, 2] = np.nan
    np.testing.assert_array_equal(np.isnan(tq.conv(x, w)), np.isnan(torch_conv(x, w)))


def test_conv_makes_no_copy_of_its_input():
    x, w = normal(4, 96, 96, 64), tq.quantize(normal(2, 3, 3, 64), "int8")
    threads = tq.get_num_threads()
    tq.set_num_threads(2)
    tq.conv(x, w)
    tracemalloc.start()
    tq.conv(x, w)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    tq.set_num_threads(threads)
    assert peak < x.nbytes / 4


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((2, 7, 3), 19),
        ((2, 19, 40), (7,)),
        ((1, 1, 1, 2), (3, 4)),
        ((2, 9, 14, 17), (20, 5)),
        ((1, 4, 5, 6, 3), (7, 5, 2)),
        ((2, 90, 80, 64), (133, 50)),
        ((2, 200, 80, 32), (37, 80)),
        ((0, 4, 3), 2),
    ],
)
def test_resample(shape, size, mode):
    x = normal(*shape)
    for given, tolerance in [
        (x, 1e-6),
        (x.astype(np.float16), 1e-3),
        (tq.quantize(x, "int4"), 1e-6),
    ]:
        assert_close(
            tq.resample(given, size, mode=mode), torch_resample(given, size, mode), tolerance
        )


def test_a_new_size_compiles_nothing():
    from tilequant_kernels.cpu.runtime import loader

    tq.resample(normal(1, 300, 4), 999)
    compiled = len(loader._loaded)
    tq.resample(normal(2, 5, 6, 7), (11, 3), mode="linear")
    assert len(loader._loaded) == compiled


W, X = tq.quantize(np.ones((2, 3, 3, 4)), "int8"), np.ones((1, 5, 5, 4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tq.conv(X[0, 0], W), "1 to 3 spatial axes"),
        (lambda: tq.conv(X[0], W), r"x \(5, 5, 4\) and w \(2, 3, 3, 4\)"),
        (lambda: tq.conv(X[..., :3], W), "Channels come last"),
        (lambda: tq.conv(X, W, dilation=3), r"reaches over \(7, 7\)"),
        (lambda: tq.conv(X, W, stride=0), "stride must be an integer from 1"),
        (lambda: tq.conv(X, W, padding=(1, 1, 1)), "or 2 of them"),
        (lambda: tq.conv(X, W, padding="same"), "'same'"),
        (lambda: tq.conv(X, W, padding=2**29), r"2\*\*29"),
        (lambda: tq.conv(X, W, bias=[1.0]), r"shape \(2,\)"),
        (lambda: tq.conv(X, W.mT), "transposed view"),
        (lambda: tq.resample(X, 0), "size must be an integer from 1"),
        (lambda: tq.resample(X, 2.5), "2.5"),
        (lambda: tq.resample(X, 3, mode="cubic"), "'nearest' or 'linear'"),
        (lambda: tq.resample(X[:, :0], 3), "no pixels"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_sizes_and_strides_may_be_numpy_arrays():
    assert tq.resample(X, np.array(X.shape[1:3]) * 2).shape == (1, 10, 10, 4)
    assert tq.conv(X, W, stride=np.array([1, 2]), padding=np.array(1)).shape == (1, 5, 3, 2)
