"""`attention`, against float64 on the decoded keys and values."""

import gc
import weakref

import numpy as np
import pytest

import tilequant as tq
from support import (
    BF16,
    EVERY_FORMAT,
    TOLERANCES,
    assert_close,
    assert_same,
    columns_for,
    gaussian,
    quantized,
    relative_error,
    threads,
)
from transformer_support import attention_reference, filled_buffer, rotated

on_each_isa = pytest.mark.cpu_kernels


def frequencies(size):
    return 1e4 ** -np.linspace(0, 1, size // 2, endpoint=False)


def cache(groups, keys, size, names=("q8_0", "q8_0"), batch=()):
    shape = *batch, groups, keys, size
    return [tq.quantize(gaussian(*shape, seed=1 + at), name) for at, name in enumerate(names)]


def check(q, k, v, **options):
    got = tq.attention(q, k, v, **options)
    expected = attention_reference(q, *(getattr(one, "tensor", one) for one in (k, v)), **options)
    assert_close(got, expected, TOLERANCES[got.dtype.name])
    return got


@on_each_isa
@pytest.mark.parametrize(("heads", "groups"), [(2, 2), (4, 2), (9, 3), (7, 1)])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 700), (3, 45), (170, 170), (50, 333)])
def test_grouped_heads_and_masks(heads, groups, queries, keys):
    q, (k, v) = 2 * gaussian(heads, queries, 64), cache(groups, keys, 64)
    for causal in False, True:
        for window in None, 1, 40, 300:
            check(q, k, v, causal=causal, window=window)


@on_each_isa
@pytest.mark.parametrize("size", [2, 32, 48, 80, 96, 128, 254, 256])
@pytest.mark.parametrize("interleaved", [False, True])
def test_head_sizes_with_rotary(size, interleaved):
    options = {"rotary": frequencies(size), "interleaved": interleaved, "causal": True}
    check(gaussian(4, 30, size), *cache(2, 300, size, ("int8", "mxfp4")), **options)


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_every_format(name):
    size = columns_for(name, 80)
    k, v = (quantized(name, 2, 75, size, seed=seed) for seed in (1, 2))
    check(gaussian(4, 2, size), k, v, scale=1 / abs(k.dequantize()).mean() / size**0.5)


@pytest.mark.parametrize(("causal", "queries"), [(True, 20), (False, 7), (False, 33)])
def test_it_is_the_attention_of_torch(causal, queries):
    torch = pytest.importorskip("torch")
    q, (k, v) = torch.tensor(gaussian(2, 6, queries, 32)), cache(3, 20, 32, batch=(2,))
    dense = (torch.tensor(one.dequantize()) for one in (k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(
        q, *dense, is_causal=causal, scale=0.3, enable_gqa=True
    )
    got = tq.attention(q, k, v, causal=causal, scale=0.3)
    assert type(got) is torch.Tensor
    assert_close(got, expected)


@on_each_isa
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("window", [None, 20])
def test_a_prompt_and_then_steps(interleaved, window):
    q, k, v = (gaussian(2, heads, 80, 64, seed=heads) for heads in (6, 2, 3))
    v, rotary = v[:, :2], frequencies(64)
    keys, values = tq.Buffer("q8_0", (2, 2, 32, 64)), tq.Buffer("q4_0", (2, 2, 500, 64))
    options = {"rotary": rotary, "interleaved": interleaved, "causal": True, "window": window}
    for rows in [np.s_[:30], *(np.s_[at : at + 1] for at in range(30, 70)), np.s_[70:]]:
        check(q[:, :, rows], keys, values, append=(k[:, :, rows], v[:, :, rows]), **options)
    assert values.tensor.tobytes() == tq.quantize(v, "q4_0").tobytes()
    # Turned in float32, a few values fall on the other side of a tie.
    turned = tq.quantize(rotated(k, 0, rotary, interleaved), "q8_0")
    assert np.mean(keys.tensor.parts().codes != turned.parts().codes) < 1e-3
    assert relative_error(keys.tensor, turned) < 3e-4


def test_far_positions_and_long_sums():
    keys = 200_000
    k = tq.quantize(np.tile(gaussian(1, 8, 32), (1, keys // 8, 1)), "q8_0")
    v = tq.quantize(np.full((1, keys, 32), 0.1), "q8_0")
    check(gaussian(2, 3, 32), k, k, rotary=frequencies(32), causal=True)
    check(np.zeros((2, 3, 32)), k, v)


def test_scores_far_apart():
    q, (k, v) = gaussian(2, 1, 32), cache(1, 900, 32)
    for scale in 1e4, -1e4, 1e30, 0:
        check(q, k, v, scale=scale)


@on_each_isa
@pytest.mark.parametrize(("queries", "keys"), [(1, 3000), (200, 600)])
def test_threads_change_no_bit(queries, keys):
    q, (k, v), results = gaussian(4, queries, 64), cache(2, keys, 64), []
    for count in 1, 2, 7:
        with threads(count):
            results.append(check(q, k, v, causal=True))
    assert_same(results[1:], [results[0]] * 2)


@on_each_isa
@pytest.mark.parametrize("stray", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("keys", [20, 900])
def test_what_is_not_finite_reaches_only_its_own_row(stray, keys):
    q, (k, v) = gaussian(4, 9, 32), cache(2, keys, 32)
    expected = tq.attention(q, k, v, causal=True)
    q[1, 5, 7], expected[1, 5] = stray, np.nan
    assert_same(tq.attention(q, k, v, causal=True), expected)


@pytest.mark.parametrize("dtype", [np.dtype("f2"), BF16, np.dtype("f8"), np.dtype(">f4")], ids=str)
def test_dtypes(dtype):
    keys, values = (tq.Buffer("q8_0", (2, 8, 32)) for _ in range(2))
    q, new = gaussian(4, 5, 32).astype(dtype), gaussian(2, 5, 32).astype(dtype)
    got = check(q, keys, values, append=(new, new), rotary=frequencies(32).astype(dtype))
    assert got.dtype == (dtype if dtype.itemsize == 2 else np.float32)


def test_the_result_is_laid_out_like_the_queries():
    projected, (k, v) = gaussian(3, 2, 10, 8, 32), cache(2, 15, 32, batch=(3, 2))
    assert check(projected[..., :4, :].swapaxes(2, 3), k, v).swapaxes(2, 3).flags.c_contiguous
    assert check(projected[:, :, 2:, ::-1], k, v).flags.c_contiguous
    check(projected[0, ..., :4, :].swapaxes(1, 2), k[0], v[0])


def test_buffers_their_views_and_tensors_mix():
    rows = gaussian(3, 45, 32)
    q, buffer, tensor = gaussian(6, 4, 32), filled_buffer("q8_0", rows), tq.quantize(rows, "q8_0")
    for k in buffer, buffer.tensor, tensor:
        for v in buffer, buffer.tensor, tensor:
            check(q, k, v, causal=True)
    buffer.truncate(9)
    check(q, buffer, buffer, causal=True)


def test_keys_do_not_keep_values_alive():
    q, (k, v) = gaussian(2, 1, 32), cache(1, 5, 32)
    check(q, k, v)
    memory = weakref.ref(v._storage)
    del v
    gc.collect()
    assert memory() is None


def test_more_queries_than_keys():
    q, (k, v) = gaussian(2, 9, 32), cache(1, 3, 32)
    check(q, k, v, window=7)
    with pytest.raises(ValueError, match="would see none"):
        tq.attention(q, k, v, window=6)


def test_huge_scales_count_in_the_call_that_appends_them():
    k, v = (tq.Buffer("mxfp6_e3m2", (2, 8, 32)) for _ in range(2))
    new, huge = gaussian(2, 3, 32), np.float32(1e36)
    check(gaussian(2, 3, 32, seed=1) / huge, k, v, append=(new * huge, new), causal=True)
    assert len(k) == 3


def test_no_queries():
    k, v = (tq.Buffer("q8_0", (2, 8, 32)) for _ in range(2))
    nothing = np.ones((2, 0, 32))
    assert tq.attention(nothing, k, v, append=(nothing, nothing)).shape == (2, 0, 32)


NEW, WITH_NAN = gaussian(2, 3, 32), np.pad([[[np.nan]]], [(1, 0), (2, 0), (0, 31)])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": gaussian(3, 3, 32)}, ValueError, "3 heads, which must be a multiple of the 2"),
        ({"q": gaussian(4, 3, 64)}, ValueError, r"but got q \(4, 3, 64\), k \(2, 5, 32\)"),
        ({"q": gaussian(1, 4, 3, 32)}, ValueError, "needs q of shape"),
        ({"q": gaussian(3, 32)}, ValueError, "needs q of shape"),
        ({"q": np.ones((4, 3, 32), int)}, TypeError, "q holds int64"),
        ({"q": gaussian(4, 2, 32)}, ValueError, "as many positions"),
        ({"q": gaussian(4, 6, 32), "append": None}, ValueError, "only 5 keys"),
        ({"append": NEW}, TypeError, "append is a pair"),
        ({"append": (NEW, NEW[:1])}, ValueError, r"takes \(2, rows, 32\), but new_v"),
        ({"append": (WITH_NAN, NEW)}, ValueError, r"new_k\[1, 2, 0\] is nan"),
        ({"append": (NEW, WITH_NAN)}, ValueError, r"new_v\[1, 2, 0\] is nan"),
        ({"append": (NEW, NEW * 1e9)}, ValueError, "q8_0 cannot hold new_v"),
        ({"v": tq.Buffer("q8_0", (2, 8, 32))}, ValueError, "k has 5 rows and v has 0"),
        ({"v": tq.Buffer("q8_0", (1, 8, 32))}, ValueError, "needs q of shape"),
        ({"v": cache(2, 5, 32)[0]}, TypeError, "each be a Buffer"),
        ({"v": NEW, "append": None}, TypeError, "v must be a Buffer or a QuantizedTensor"),
        ({"v": cache(2, 32, 32)[0].mT, "append": None}, ValueError, "transposed view"),
        ({"rotary": np.ones(32)}, ValueError, "each pair of a head's 32 columns"),
        ({"rotary": np.full(16, np.inf)}, ValueError, "must be finite"),
        ({"window": 0}, ValueError, "from 1 up"),
        ({"scale": np.nan}, ValueError, "scale must be"),
        ({"causal": "yes"}, TypeError, "True or False"),
        ({"activations": "int4"}, ValueError, "cannot round"),
    ],
)
def test_a_refusal_leaves_the_buffers_as_they_were(changes, error, message):
    k, v = (filled_buffer("q8_0", gaussian(2, 5, 32, seed=seed)) for seed in (1, 2))
    before = [one.tensor.tobytes() for one in (k, v)]
    right = {"q": gaussian(4, 3, 32), "k": k, "v": v, "append": (NEW, NEW), "causal": True}
    with pytest.raises(error, match=message):
        tq.attention(**right | changes)
    assert [one.tensor.tobytes() for one in (k, v)] == before
    check(**right | {"append": None})  # whatever was refused lies just past the rows
    check(**right)


def test_other_refusals():
    empty, q = tq.Buffer("q8_0", (2, 8, 32)), gaussian(2, 3, 32)
    with pytest.raises(ValueError, match="only 0 keys"):
        tq.attention(q, empty, empty)
    with pytest.raises(TypeError, match="a Buffer of its own"):
        tq.attention(q, empty, empty, append=(NEW, NEW))
    with pytest.raises(ValueError, match="1 to 256 columns"):
        tq.attention(gaussian(1, 1, 288), *cache(1, 4, 288))
