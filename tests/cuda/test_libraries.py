"""torch, CuPy and Numba arrays on a GPU: strides, streams, graphs and threads."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilequant as tq
from gpu_support import assert_product, gaussian, same_parts

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("both_planners")]
each_kernel = pytest.mark.parametrize("m", [5, 40])
N, K = 200, 544


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def w():
    """A new one for each test, since a tensor keeps the plans that it has run."""
    return tq.quantize(gaussian(N, K), "int4").to("cuda")


def check(y, x, w, bias=0):
    assert y.is_cuda
    assert_product(y.cpu().numpy(), x.cpu().numpy(), w, bias)


@each_kernel
def test_strides_and_buffers_full_of_nan(torch, w, m):
    def cut(rows, columns):
        return torch.full((rows, columns), torch.nan, device="cuda", dtype=torch.half)

    views = [
        cut(m + 9, K + 64)[:m, :K],
        cut(m + 9, K + 64)[1 : m + 1, 3 : K + 3],
        cut(2 * m, K)[::2],
        cut(K, m).T,
        cut(m, 2 * K)[:, ::2],
    ]
    for x in views:
        x.normal_()
        check(x @ w.T, x, w)
    repeated = views[0][:1].expand(m, K)
    check(repeated @ w.T, repeated, w)


@each_kernel
def test_out_is_written_and_nothing_beside_it(torch, w, m):
    x, bias = torch.randn(m, K, device="cuda").half(), torch.randn(2 * N, device="cuda").half()[::2]
    for left in (0, 1, 2):
        buffer = torch.zeros(m + 2, N + 4, device="cuda", dtype=torch.half)
        out = buffer[1:-1, left : left + N]
        assert tq.matmul(x, w.T, bias=bias, out=out) is out
        check(out, x, w, bias.cpu().numpy())
        out.zero_()
        assert not buffer.any()


def test_batches_and_bfloat16(torch, w):
    x = torch.randn(2, 3, 2, 2, 2, K, device="cuda").transpose(0, 3)
    check(x @ w.T, x, w)
    y = x.bfloat16() @ w.T
    assert y.dtype == torch.bfloat16
    expected = x.bfloat16().float() @ torch.as_tensor(w.dequantize(), device="cuda").T
    assert (y - expected).norm() < 8e-3 * expected.norm()


def test_cupy_and_numba_get_their_own_kind(w):
    cupy, x = pytest.importorskip("cupy"), gaussian(5, K, dtype=np.float16)
    from numba import cuda

    with cupy.cuda.Stream(non_blocking=True):
        y = cupy.asarray(x[:, ::-1].copy())[:, ::-1] @ w.T
        assert isinstance(y, cupy.ndarray)
        assert_product(y.get(), x, w)
    stream = cuda.stream()
    y = cuda.to_device(x, stream) @ w.T
    stream.synchronize()
    assert cuda.devicearray.is_cuda_ndarray(y)
    assert_product(y.copy_to_host(), x, w)


@each_kernel
def test_the_product_runs_on_the_callers_stream(torch, w, m):
    x, fresh = torch.zeros(m, K, device="cuda").half(), torch.randn(m, K, device="cuda").half()
    x @ w.T  # compiles, which would otherwise outlast the sleep
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        x.copy_(fresh)
        y = x @ w.T
    torch.cuda.synchronize()
    check(y, fresh, w)


class OnAStream:
    """An array that names its stream only through the CUDA array interface."""

    def __init__(self, tensor, stream):
        self.tensor = tensor
        self.__cuda_array_interface__ = {
            **tensor.__cuda_array_interface__,
            "version": 3,
            "stream": stream.cuda_stream,
        }


@pytest.mark.parametrize("late", ["bias", "out", "x"])
def test_the_streams_of_bias_and_out_are_honoured(torch, w, late):
    """One array's stream is held up, before the product's inputs are written or its output read."""
    streams = {name: torch.cuda.Stream() for name in ("x", "bias", "out")}
    x, bias = torch.randn(5, K, device="cuda").half(), torch.zeros(N, device="cuda")
    out = torch.zeros(5, N, device="cuda").half()
    given = [OnAStream(*pair) for pair in zip((x, bias, out), streams.values(), strict=True)]
    tq.matmul(given[0], w.T, bias=given[1], out=given[2])  # which compiles
    torch.cuda.synchronize()
    with torch.cuda.stream(streams[late]):
        torch.cuda._sleep(100_000_000)
    with torch.cuda.stream(streams["bias"]):
        bias.fill_(50)
    with torch.cuda.stream(streams["out"]):
        out.fill_(torch.nan)
    tq.matmul(given[0], w.T, bias=given[1], out=given[2])
    with torch.cuda.stream(streams["out"]):
        result = out.clone()
    torch.cuda.synchronize()
    check(result, x, w, 50)


@each_kernel
@pytest.mark.parametrize("step", [1, 2], ids=["in place", "staged"])
def test_a_graph_sees_new_input(torch, m, step):
    w = tq.quantize(gaussian(N, K), "int4").to("cuda")  # its first product is the captured one
    x, graph = torch.zeros(m, step * K, device="cuda").half()[:, ::step], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x @ w.T
    for _ in range(2):
        x.normal_()
        graph.replay()
        check(y, x, w)


@each_kernel
def test_each_product_of_a_chain_waits_for_the_last(torch, m):
    order = np.random.default_rng(0).permutation(2048)
    shuffle = tq.from_parts("int4", np.eye(2048, dtype=int)[order], np.ones((2048, 16))).to("cuda")
    x = torch.randn(m, 2048, device="cuda").half()
    expected, graph = x.cpu().numpy(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x
        for _ in range(50):
            y, expected = y @ shuffle.T, expected[:, order]
    graph.replay()
    np.testing.assert_array_equal(y.cpu().numpy(), expected)


def test_fresh_weights_are_finished_before_the_product(torch):
    x = torch.randn(4, 4096, device="cuda").half()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            values = torch.randn(4096, 2048, device="cuda").bfloat16().T
            w = tq.quantize(values, "int4")
            check(x @ w.T, x, w)
        assert same_parts(w, tq.quantize(values.cpu(), "int4"))


def test_threads_share_no_launch_state(torch, w):
    def work(m):
        with torch.cuda.stream(torch.cuda.Stream()):
            inputs = [torch.randn(m, K, device="cuda").half() for _ in range(50)]
            for x, y in [(x, x @ w.T) for x in inputs]:
                check(y, x, w)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [5, 5, 40, 40]))


def test_indices_past_two_to_the_31(torch):
    w = tq.quantize(gaussian(32770, 64), "int4").to("cuda")
    x = torch.randn(70000, 64, device="cuda").half()
    check((x @ w.T)[-3:], x[-3:], w)


def test_weights_past_two_to_the_31(torch):
    rows = torch.randn(80, 1 << 15, device="cuda").half()
    w, few = tq.quantize(rows.repeat(820, 1), "int4"), tq.quantize(rows, "int4")
    assert same_parts(w[-80:], few)
    for x in rows[:1] / 16, rows / 16:
        check((x @ w.T)[:, -80:], x, few)


def test_more_than_65535_batches_and_routes(torch):
    stack = tq.quantize(gaussian(3, 16, 64), "int4").to("cuda")
    x, turns = torch.randn(70000, 64, device="cuda").half(), np.arange(70000) % 3
    routes = torch.as_tensor(turns[:, None]).cuda()
    routed, batched = tq.routed_matmul(x, stack.mT, routes), x[:, None] @ stack[turns].mT
    for y in routed, batched:
        check(y[2::3, 0], x[2::3], stack[2])


def test_running_out_of_memory_raises(w):
    from tilequant.core.facts import BlockQuantFact
    from tilequant.core.hardware import allocate

    with pytest.raises(MemoryError, match="out of memory"):
        allocate("cuda:0", BlockQuantFact("int4", (1 << 21, 1 << 21)))
    x = gaussian(5, K, dtype=np.float16)
    assert_product(x @ w.T, x, w)


def test_a_product_that_runs_out_of_memory_leaves_the_tensor_usable(torch, w):
    x = torch.randn(1, K, device="cuda").half()
    with pytest.raises(torch.OutOfMemoryError):
        x.expand(1 << 30, K) @ w.T
    check(x @ w.T, x, w)


def test_gradients_are_not_dropped_in_silence(torch, w):
    with pytest.raises(ValueError, match="requires a gradient"):
        torch.zeros(1, K, device="cuda", requires_grad=True) @ w.T


@each_kernel
def test_a_repeated_call_follows_its_own_arrays(torch, w, m):
    buffer = torch.randn(m * K + 16, device="cuda").half()
    for start in (0, 8, 1, 9, 16, 0):
        x = buffer[start:][: m * K].view(m, K)
        check(x @ w.T, x, w)
    with pytest.raises(ValueError, match="requires a gradient"):
        x.clone().requires_grad_() @ w.T


@pytest.mark.parametrize("is_left", [False, True])
def test_a_bias_that_lies_in_out(torch, is_left):
    w = tq.quantize(np.ones((512, 64)), "q4_0").to("cuda")
    x, out = torch.ones(512, 64, device="cuda").half(), torch.ones(512, 512, device="cuda").half()
    tq.matmul(*((w, x.T) if is_left else (x, w.T)), bias=out[0], out=out)
    assert (out == 65).all()


def test_autograd_notices_a_write_to_out(torch):
    w = tq.quantize(np.ones((64, 64)), "q4_0").to("cuda")
    x, out = torch.ones(2, 2, 64, device="cuda").half().unbind()
    loss = (torch.ones_like(out, requires_grad=True) * out).sum()
    tq.matmul(x, w.T, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
