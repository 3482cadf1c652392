"""Batches, routes, groups and windows on a GPU, against the CPU in float32.

The simulator runs the smallest cases, on the plain kernel.
"""

import numpy as np
import pytest

import tilequant as tq
from gpu_support import ALL_FORMATS, BFLOAT16, TOLERANCES, gaussian, ragged_columns, to_device
from support import quantized_like

pytestmark = [pytest.mark.portable, pytest.mark.usefixtures("both_planners")]
gpu = pytest.mark.gpu
HALF, SINGLE = np.dtype(np.float16), np.dtype(np.float32)
each_dtype = pytest.mark.parametrize("dtype", [SINGLE, pytest.param(HALF, marks=gpu)], ids=str)


def small_then(small, *large):
    return [small, *(pytest.param(case, marks=gpu) for case in large)]


def moved(operand):
    if isinstance(operand, tq.QuantizedTensor):
        return operand.to("cuda")
    return to_device(operand) if isinstance(operand, np.ndarray) else operand


def widened(operand):
    is_half = isinstance(operand, np.ndarray) and operand.dtype in (HALF, BFLOAT16)
    return operand.astype(SINGLE) if is_half else operand


def check(product, *operands, **options):
    expected = product(*map(widened, operands), **options)
    ours = product(*map(moved, operands), **{name: moved(value) for name, value in options.items()})
    ours = ours.copy_to_host()
    assert ours.shape == expected.shape
    np.testing.assert_array_equal(np.isnan(ours.astype(SINGLE)), np.isnan(expected))
    error = np.linalg.norm(np.nan_to_num(ours.astype(SINGLE) - expected))
    assert error <= TOLERANCES[ours.dtype.name] * np.linalg.norm(np.nan_to_num(expected))


def both_ways(shape, format="int4"):
    yield tq.quantize(gaussian(*shape, seed=3), format)
    yield tq.quantize(gaussian(*shape, seed=3).swapaxes(-1, -2), format).mT


@each_dtype
@pytest.mark.parametrize(
    "shapes",
    small_then(
        ((2, 3, 20), (2, 20, 5)),
        ((5, 300), (300, 70)),
        ((2, 1, 5, 33), (3, 33, 7)),
        ((150, 200), (3, 200, 333)),
        ((4, 70, 256), (4, 256, 128)),
        ((700, 2050), (2050, 520)),
        ((3, 2, 0), (3, 0, 4)),
    ),
    ids=str,
)
def test_batches_on_either_side_and_either_way(shapes, dtype):
    left, right = shapes
    for w in both_ways(right):
        check(tq.matmul, gaussian(*left, dtype=dtype), w, bias=gaussian(right[-1]))
    for w in both_ways(left):
        check(tq.matmul, w, gaussian(*right, dtype=dtype), bias=gaussian(right[-1]))


@each_dtype
def test_a_weight_that_is_not_finite_stays_in_its_matrix(dtype):
    scales = np.ones((2, 5, 1), np.float16)
    scales[1, 0] = np.nan
    w = tq.from_parts("int4", np.ones((2, 5, 20), int), scales)
    check(tq.matmul, gaussian(3, 5, dtype=dtype), w)
    assert tq.explain(gaussian(3, 5, dtype=HALF), w.to("cuda"), target="sm_90").kernel == "plain"


def test_two_quantized_operands():
    a, b = tq.quantize(gaussian(3, 32), "int8"), tq.quantize(gaussian(5, 32), "int4")
    check(tq.matmul, a, b.T)
    with pytest.raises(ValueError, match="cpu and cuda:0"):
        a @ b.to("cuda").T


@gpu
@pytest.mark.parametrize("name", ALL_FORMATS)
def test_across_the_blocks_in_every_format(name):
    format = ALL_FORMATS[name]
    w = quantized_like(gaussian(300, ragged_columns(format, 333)) * 0.05, format)
    dtype = (HALF, BFLOAT16)[len(name) % 2]
    assert tq.explain(gaussian(20, 300, dtype=dtype), w.to("cuda")).kernel != "plain" or (
        tq.devices()[1].isa != "sm_90"
    )
    check(tq.matmul, gaussian(20, 300, dtype=dtype), w)


@each_dtype
@pytest.mark.parametrize(
    "sizes",
    small_then(
        (3, 3, 5, 20),
        (1, 32, 96, 544),
        (16, 1, 37, 330),
        (13, 3, 64, 128),
        (16, 32, 37, 544),
        (600, 5, 200, 330),
        (35000, 1100, 3, 16),
    ),
    ids=str,
)
def test_routes(sizes, dtype):
    tokens, experts, n, k = sizes
    routes = np.random.default_rng(0).integers(-1, experts, (tokens, 2))
    across, along = both_ways((experts, k, n), "mxfp4")
    check(
        tq.routed_matmul, gaussian(tokens, k, dtype=dtype), along, routes, bias=gaussian(experts, n)
    )
    check(tq.routed_matmul, gaussian(tokens, 2, k, dtype=dtype), across, routes.astype(np.int16))


@each_dtype
@pytest.mark.parametrize("repeats", small_then(1, 100))
def test_a_route_out_of_range_gives_nan_and_padding_zeros(repeats, dtype):
    experts = tq.quantize(gaussian(4, 5, 32), "mxfp4").to("cuda")
    x = gaussian(3 * repeats, 32, dtype=dtype)
    routes = np.tile([[0, -1], [4, 2], [-2, 2**40]], (repeats, 1))
    y = tq.routed_matmul(to_device(x), experts.mT, to_device(routes)).copy_to_host()
    np.testing.assert_array_equal(np.isnan(y).all(axis=-1), (routes < -1) | (routes > 3))
    assert not y[0, 1].any()
    assert y[1, 1].all()
    with pytest.raises(ValueError, match="4 experts"):  # routes on the host can be checked
        tq.routed_matmul(to_device(x), experts.mT, routes)
    assert tq.routed_matmul(to_device(x[:0]), experts.mT, routes[:0]).shape == (0, 2, 5)


@each_dtype
@pytest.mark.parametrize("scale", small_then(1, 61))
def test_groups(scale, dtype):
    ends, size = np.array([2, 2, 5]) * scale, 6 * scale
    for w in both_ways((3, 20, 7)):
        check(tq.grouped_matmul, gaussian(size, 20, dtype=dtype), w, ends, bias=gaussian(3, 7))
    x = gaussian(scale, size, dtype=dtype)
    x[0, 2 * scale] = np.nan
    for w in both_ways((size, 7)):
        check(tq.grouped_matmul, x, w, ends.astype(np.uint16))
    check(tq.grouped_matmul, w.T, np.nan_to_num(x.T), ends, bias=gaussian(3, scale))
    decreasing = tq.grouped_matmul(to_device(x), w.to("cuda"), to_device(ends[::-1]))
    assert np.isnan(decreasing.copy_to_host()).all()


@each_dtype
@pytest.mark.parametrize(
    "case",
    small_then(
        ((1, 5, 4, 3), (5, 2, 1, 3), {"stride": 2, "padding": 1}),
        ((2, 700, 33), (40, 11, 33), {"stride": 3, "padding": 20, "dilation": 2}),
        ((2, 61, 47, 3), (70, 7, 7, 3), {"stride": 2, "padding": 3}),
        ((8, 7, 7, 512), (512, 3, 3, 512), {"padding": 1}),
        ((8, 56, 56, 64), (64, 3, 3, 64), {"padding": 1}),
        ((3, 14, 14, 512), (33, 3, 3, 512), {"padding": 1, "stride": 2}),
        ((2, 9, 9, 40), (5, 1, 1, 40), {}),
        ((2, 9, 9, 40), (5, 1, 1, 40), {"stride": 2}),
        ((2, 5, 8, 6, 10), (4, 2, 3, 3, 10), {"stride": (1, 2, 1), "padding": 1}),
        ((1, 12, 12, 1024), (3, 11, 11, 1024), {}),
    ),
    ids=str,
)
def test_conv(case, dtype):
    x_shape, w_shape, options = case
    w = tq.quantize(gaussian(*w_shape, seed=1) / 16, "int8")
    check(tq.conv, gaussian(*x_shape, dtype=dtype), w, bias=gaussian(len(w)), **options)


@gpu
@pytest.mark.parametrize("name", ["q4_k", "nvfp4", "mxfp4", "u4 zero"])
def test_conv_in_other_formats_leaves_the_weights_whole(name):
    host = tq.quantize(gaussian(20, 3, 3, ragged_columns(ALL_FORMATS[name], 72)), ALL_FORMATS[name])
    x, w = gaussian(2, 9, 9, host.shape[-1], dtype=BFLOAT16), host.to("cuda")
    x[0, 4, 4, 1] = np.nan
    check(tq.conv, x, host)
    tq.conv(x, w)
    np.testing.assert_array_equal(w.dequantize().copy_to_host(), host.dequantize())


@each_dtype
@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(
    "case", small_then(((1, 3, 4, 2), (5, 3)), ((2, 9, 30, 41, 7), (20, 11, 64))), ids=str
)
def test_resample(case, mode, dtype):
    x, size = gaussian(*case[0], dtype=dtype), case[1]
    check(tq.resample, x, size, mode=mode)
    check(tq.resample, tq.quantize(x, "int8"), size, mode=mode)


@gpu
@pytest.mark.parametrize("tokens", [3, 300])
def test_a_graph_holds_routed_and_grouped_products(tokens):
    torch = pytest.importorskip("torch")
    host = tq.quantize(gaussian(8, 72, 256), "mxfp4")
    experts, x = host.to("cuda"), torch.zeros(tokens, 256, device="cuda", dtype=torch.half)
    routes = torch.zeros(2, tokens, dtype=torch.int64, device="cuda").T
    ends, graph = torch.zeros(8, dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = tq.routed_matmul(x, experts.mT, routes), tq.grouped_matmul(x, experts.mT, ends)
    for _ in range(3):
        x.normal_(), routes.random_(-1, 8), ends.copy_(ends.random_(tokens + 1).sort().values)
        graph.replay()
        calls = (tq.routed_matmul, routes), (tq.grouped_matmul, ends)
        for ours, (product, table) in zip(results, calls, strict=True):
            expected = product(x.cpu().float(), host.mT, table.cpu())
            assert (ours.cpu() - expected).norm() <= 1e-3 * expected.norm()
