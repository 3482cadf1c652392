"""`attention` on a GPU, against float64 on the decoded keys and values."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import tilequant as tq
from gpu_support import BFLOAT16, TOLERANCES, gaussian, to_device
from support import EVERY_FORMAT, assert_close, assert_same, columns_for, quantized, relative_error
from test_llama_cpp import TOLERANCE, saved
from test_llama_example import model_of
from transformer_support import attention_reference, rotated

gpu, portable = pytest.mark.gpu, pytest.mark.portable
F16, F32 = np.float16, np.float32
each_kernel = pytest.mark.parametrize("dtype", [F16, F32])


def frequencies(size):
    return 1e4 ** -np.linspace(0, 1, size // 2, endpoint=False)


def cache(groups, keys, size, names=("q8_0", "q8_0"), batch=()):
    shape = *batch, groups, keys, size
    return [
        tq.quantize(gaussian(*shape, seed=1 + at), name).to("cuda") for at, name in enumerate(names)
    ]


def buffers(*shape, names=("q8_0", "q8_0")):
    return [tq.Buffer(name, shape, device="cuda") for name in names]


def check(q, k, v, tolerance=None, append=None, **options):
    new = append and [to_device(one) for one in append]
    got = tq.attention(to_device(q), k, v, append=new, **options).copy_to_host()
    expected = attention_reference(q, *(getattr(one, "tensor", one) for one in (k, v)), **options)
    assert_close(got, expected, tolerance or TOLERANCES[got.dtype.name])
    return got


@portable
def test_the_plain_kernel_appends_turns_and_masks():
    (k, v), options = buffers(1, 8, 32, names=("q8_0", "q4_0")), {"causal": True, "window": 3}
    for positions in 4, 1:
        q, *new = (gaussian(heads, positions, 32, seed=positions + heads) for heads in (2, 1, 1))
        got = tq.attention(q, k, v, append=new, rotary=frequencies(32), **options)
        assert_close(
            got, attention_reference(q, k.tensor, v.tensor, rotary=frequencies(32), **options)
        )
    assert relative_error(k.tensor[:, 4:], rotated(new[0], 4, frequencies(32))) < 1e-2


@portable
def test_the_plain_kernel_merges_spans():
    check(gaussian(1, 2, 32), *cache(1, 131, 32), causal=True)


@gpu
@each_kernel
@pytest.mark.parametrize(("heads", "groups"), [(2, 2), (9, 3), (7, 1)])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 700), (3, 45), (170, 170), (50, 333)])
def test_grouped_heads_and_masks(dtype, heads, groups, queries, keys):
    q, (k, v) = 2 * gaussian(heads, queries, 64, dtype=dtype), cache(groups, keys, 64)
    for causal, window in (True, None), (False, None), (True, 1), (False, 40), (True, 300):
        check(q, k, v, causal=causal, window=window)


@gpu
@pytest.mark.parametrize(("dtype", "queries"), [(F16, 1), (F16, 30), (F32, 3)])
@pytest.mark.parametrize("size", [2, 32, 80, 128, 190, 256])
def test_head_sizes_with_rotary(dtype, queries, size):
    q, (k, v) = gaussian(4, queries, size, dtype=dtype), cache(2, 300, size, ("int8", "mxfp4"))
    for interleaved in False, True:
        check(q, k, v, rotary=frequencies(size), interleaved=interleaved, causal=True)


@gpu
@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_every_format(name):
    size = columns_for(name, 80)
    k, v = (quantized(name, 2, 75, size, seed=seed) for seed in (1, 2))
    scale = 1 / abs(k.dequantize()).mean() / size**0.5
    check(gaussian(4, 2, size, dtype=F16), k.to("cuda"), v.to("cuda"), scale=scale)


@gpu
@pytest.mark.parametrize("names", [("q8_0", "q4_0"), ("iq4_nl", "q8_0")], ids=str)
@pytest.mark.parametrize(("interleaved", "window"), [(False, None), (True, 20)])
def test_a_prompt_and_then_steps(names, interleaved, window):
    q, k, v = (gaussian(2, heads, 140, 64, seed=heads, dtype=F16) for heads in (6, 2, 3))
    v, rotary, (keys, values) = v[:, :2], frequencies(64), buffers(2, 2, 140, 64, names=names)
    options = {"rotary": rotary, "interleaved": interleaved, "causal": True, "window": window}
    for rows in [np.s_[:125], *(np.s_[at : at + 1] for at in range(125, 131)), np.s_[131:]]:
        check(q[:, :, rows], keys, values, append=(k[:, :, rows], v[:, :, rows]), **options)
    assert values.tensor.tobytes() == tq.quantize(v, names[1]).tobytes()
    # Turned in float32, a few values fall on the other side of a tie.
    turned = tq.quantize(rotated(k, 0, rotary, interleaved), names[0])
    assert np.mean(keys.tensor.parts().codes != turned.parts().codes) < 1e-3


@gpu
@each_kernel
def test_far_positions_and_long_sums(dtype):
    keys = 200_000
    k = tq.quantize(np.tile(gaussian(1, 8, 64), (1, keys // 8, 1)), "q8_0").to("cuda")
    v = tq.quantize(np.full((1, keys, 64), 0.1), "q8_0").to("cuda")
    check(gaussian(2, 3, 64, dtype=dtype), k, k, rotary=frequencies(64), causal=True)
    check(np.zeros((2, 3, 64), dtype), k, v)


@gpu
@each_kernel
def test_scores_far_apart(dtype):
    q, (k, v) = gaussian(2, 1, 64, dtype=dtype), cache(1, 900, 64)
    for scale in 1e4, -1e4, 1e30, 0:
        check(q, k, v, scale=scale)


@gpu
@pytest.mark.parametrize("queries", [1, 40])
def test_values_far_outside_float16(queries):
    sizes = np.float32([1e-15, 1e15])[:, None, None] * np.geomspace(1, 100, 300)[:, None]
    k, v = (
        tq.quantize(gaussian(2, 300, 64, seed=seed) * sizes, "mxfp8").to("cuda") for seed in (1, 2)
    )
    q = (gaussian(2, queries, 64) / sizes[:, -1:]).astype(BFLOAT16)
    got, expected = check(q, k, v, causal=True), attention_reference(q, k, v, causal=True)
    assert_close(got[0], expected[0], TOLERANCES["bfloat16"])


@gpu
def test_activations_let_float32_use_the_tensor_cores():
    q, (k, v) = gaussian(4, 40, 64), cache(2, 90, 64)
    rounded = check(q, k, v, TOLERANCES["float16"], activations="int8")
    assert rounded.dtype == F32
    assert relative_error(rounded, check(q, k, v)) > TOLERANCES["float32"]


@gpu
@each_kernel
@pytest.mark.parametrize(("queries", "keys"), [(3, 20), (20, 900)])
def test_what_is_not_finite_reaches_only_its_own_row(dtype, queries, keys):
    q, (k, v) = gaussian(4, queries, 64, dtype=dtype), cache(2, keys, 64)
    clean = tq.attention(q, k, v, causal=True)
    q[1, 1, 7], q[2, 0, 0], q[3, 2, 63] = np.nan, np.inf, -np.inf
    is_stray, got = ~np.isfinite(q).all(-1), tq.attention(q, k, v, causal=True)
    assert np.isnan(got[is_stray]).all()
    assert_close(got[~is_stray], clean[~is_stray], TOLERANCES[clean.dtype.name])


@gpu
@each_kernel
@pytest.mark.parametrize("side", [0, 1])
def test_a_row_that_is_not_held_gives_nan_until_it_is_truncated(dtype, side):
    (k, v), q = buffers(2, 16, 64), to_device(gaussian(2, 5, 64, dtype=dtype))
    new = gaussian(2, 2, 5, 64, dtype=dtype)
    new[side, 1, 3, 9] = np.inf
    got = tq.attention(q, k, v, append=[*map(to_device, new)], causal=True).copy_to_host()
    assert np.isnan(got).any(-1).tolist() == [[False] * 5, [False] * 3 + [True] * 2]
    with pytest.raises(ValueError, match=r"truncate\(3\)"):
        _ = (k, v)[side].tensor
    k.truncate(3), v.truncate(3)
    check(gaussian(2, 1, 64, dtype=dtype), k, v)


@gpu
def test_buffers_their_views_and_tensors_mix():
    rows, (buffer, _) = gaussian(3, 45, 64), buffers(3, 50, 64)
    buffer.append(rows)
    q, tensor = gaussian(6, 4, 64, dtype=F16), tq.quantize(rows, "q8_0").to("cuda")
    for k in buffer, buffer.tensor, tensor:
        for v in buffer, buffer.tensor, tensor:
            check(q, k, v, causal=True)


@gpu
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_views_of_one_projection(library):
    xp, projected = pytest.importorskip(library), gaussian(3, 2, 10, 8, 64, dtype=F16)
    on_gpu, rotary = (xp.asarray(one) for one in (projected, frequencies(64)))
    if library == "torch":
        on_gpu, rotary = on_gpu.cuda(), rotary.cuda()
    for cut in np.s_[0], np.s_[:]:
        heads = on_gpu[cut].swapaxes(-2, -3)
        k, v = buffers(*heads.shape[:-3], 2, 10, 64)
        new = heads[..., 4:6, :, :], heads[..., 6:, :, :]
        y = tq.attention(heads[..., :4, :, :], k, v, append=new, rotary=rotary, causal=True)
        q = projected[cut].swapaxes(-2, -3)[..., :4, :, :]
        expected = attention_reference(q, k.tensor, v.tensor, rotary=frequencies(64), causal=True)
        assert_close(np.array(y.tolist()), expected, TOLERANCES["float16"])
        by_position = y.swapaxes(-2, -3)
        assert by_position.is_contiguous() if library == "torch" else by_position.flags.c_contiguous


@gpu
def test_a_graph_gives_the_eager_bits_and_then_nan():
    torch = pytest.importorskip("torch")
    rows, graph = torch.randn(12, 262, 64, device="cuda").half(), torch.cuda.CUDAGraph()
    (eager, captured), step = (buffers(2, 261, 64) for _ in range(2)), rows[:, :1].clone()

    def attend(heads, caches):
        new, rotary = (heads[8:10], heads[10:]), frequencies(64)
        return tq.attention(heads[:8], *caches, append=new, rotary=rotary, causal=True)

    with torch.cuda.graph(graph):
        y = attend(step, captured)
    for caches in eager, captured:
        attend(rows[:, :120], caches)
    for at in range(120, 261):  # from one span to three
        step.copy_(rows[:, at : at + 1])
        graph.replay()
        assert torch.equal(y, attend(step, eager))
    with pytest.raises(ValueError, match="full"):
        attend(step, captured)
    graph.replay()
    assert y.isnan().all()
    with pytest.warns(UserWarning, match="rows were dropped"):
        assert [one.tensor.tobytes() for one in captured] == [one.tensor.tobytes() for one in eager]
    for one in captured:
        one.truncate(5)
    graph.replay()
    assert y.isfinite().all()


NEW = gaussian(1, 2, 32)


@portable
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": gaussian(1, 2, 64)}, "needs q of shape"),
        ({"q": gaussian(1, 3, 32), "append": (gaussian(1, 3, 32),) * 2}, "full"),
        ({"q": gaussian(1, 2, 32), "append": None}, "only 1 keys"),
        ({"append": (NEW, NEW * np.nan)}, r"new_v\[0, 0, 0\] is nan"),
        ({"rotary": np.full(16, np.inf)}, "must be finite"),
        ({"v": tq.Buffer("q8_0", (1, 8, 32))}, "k is on cuda:0 and v on cpu"),
    ],
)
def test_a_refusal_leaves_the_buffers_as_they_were(changes, message):
    k, v = buffers(1, 3, 32)
    k.append(NEW[:, :1]), v.append(NEW[:, 1:])
    before = [one.tensor.tobytes() for one in (k, v)]
    with pytest.raises(ValueError, match=message):
        tq.attention(**{"q": NEW, "k": k, "v": v, "append": (NEW, NEW), "causal": True} | changes)
    assert [one.tensor.tobytes() for one in (k, v)] == before


@portable
def test_arrays_in_the_wrong_place_are_refused():
    with pytest.raises(ValueError, match="new_k is on cpu"):
        tq.attention(to_device(NEW), *buffers(1, 3, 32), append=(NEW, NEW))
    with pytest.raises(ValueError, match="q is on a GPU"):
        tq.attention(to_device(NEW), *[tq.quantize(NEW, "q8_0")] * 2)


@gpu
@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3"])
def test_the_example_gives_the_logits_of_the_cpu(tmp_path, architecture):
    pytest.importorskip("torch")
    Llama = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "llama.py"))["Llama"]
    path = saved(tmp_path / "m.gguf", model_of(architecture))
    on_cpu, on_gpu = Llama(path), Llama(path, "cuda", context=44)
    for _ in range(2):
        for tokens in list(range(40)), [7], [200], [3, 4]:
            logits = on_gpu(tokens)
            assert (type(logits), logits.dtype) == (np.ndarray, F32)
            assert relative_error(logits, on_cpu(tokens)) < TOLERANCE
        with pytest.raises(ValueError, match="cannot outgrow"):
            on_gpu([1])
        on_cpu.reset(), on_gpu.reset()
    assert_same(on_gpu([5]), (on_gpu.reset(), on_gpu([5]))[1])
