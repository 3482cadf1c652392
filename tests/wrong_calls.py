"""Calls the public API with each argument replaced by each of many wrong things."""

import contextlib
import itertools
import tempfile
import warnings

import numpy as np

import tilequant as tq
from support import gaussian, quantized

w, x = quantized("q4_0", 5, 64), gaussian(3, 64)
experts, filters = quantized("q4_0", 2, 5, 64), quantized("q4_0", 4, 3, 32)
WRONG = [
    None, ..., object(), "", "q4_0", "cuda:9", b"\0" * 180, slice(None, None, -1), {}, {"a": 1},
    True, -1, 0, 1, 2**31, 2**70, 1.5, np.nan, np.float32(1),
    (), (0,), (5, 64), (-1, 64), (2**40, 2**40), [], [[]], [[1], [2, 3]], [-2, 9], [[2**62]],
    np.ones(()), np.ones((0, 64)), np.ones((3, 0)), np.ones((1,) * 30 + (64,)), x, x.T, x[0],
    x[:, :5], x.astype(complex), x.astype(object), x.astype("U3"), x.astype(int), np.ma.array(x),
    np.broadcast_to(np.float32(1), (3, 5)), np.full((3, 1), 2**63, "u8"), np.zeros(3, "i4,f4"),
    w, w.T, w[0], w[:0], w[:, :0], experts, experts.T, tq.FORMATS["int4"],
]  # fmt: skip
PRODUCT = {"bias": None, "activations": None, "decode": None, "out": None}
GATED = PRODUCT | {"function": None, "gate": None}
FUSED = GATED | {"norm": None, "residual": None}
ATTENTION = dict.fromkeys(["scale", "window", "append", "rotary", "activations"])
queries = gaussian(2, 3, 64)


def appending(new_k, new_v):
    keys, values = (tq.Buffer("q4_0", (2, 0, 64)) for _ in "kv")
    return tq.attention(queries, keys, values, append=(new_k, new_v))


CALLS = [
    (tq.matmul, (x, w.T), FUSED),
    (tq.matmul, (x, w.T), FUSED | {"gate": w.T, "norm": (x[0], 0), "residual": x[:, :5]}),
    (lambda *norm: tq.matmul(x, w.T, norm=norm), (x[0], 0), {}),
    (tq.matmul, (w, x.T), FUSED),
    (tq.matmul, (x, w.T), FUSED | {"dtype": np.float64}),
    (w.reshape, ((1, 5, 64),), {}),
    (w.matvec, (x[0],), {}),
    (w.rmatmat, (x.T[:5],), {}),
    (tq.matmul, (x[:, :5], w), FUSED),
    (tq.routed_matmul, (x, experts.mT, [[0], [1], [-1]]), GATED),
    (tq.attention, (queries, experts, experts), ATTENTION | {"causal": True, "interleaved": True}),
    (appending, (queries, queries), {}),
    (
        lambda *given, **named: tq.Buffer(*given, **named).tensor,
        ("q4_0", (5, 64)),
        {"device": "cpu"},
    ),
    (tq.Buffer("q4_0", (5, 64)).append, (x,), {}),
    (tq.Buffer("q4_0", (5, 64)).truncate, (0,), {}),
    (tq.grouped_matmul, (x, experts.mT, [1, 3]), PRODUCT),
    (tq.grouped_matmul, (x, w.T, [9, 64]), PRODUCT),
    (
        tq.conv,
        (gaussian(1, 6, 32), filters),
        {"stride": 1, "padding": 0, "dilation": 1, "bias": None},
    ),
    (tq.resample, (gaussian(1, 3, 2), 5), {"mode": "linear"}),
    (tq.topk, (x, w.T, 2), {"metric": "l2", "activations": None}),
    (tq.explain, (x, w.T), {"target": None, "bias": None, "decode": None}),
    (tq.quantize, (x, "q4_0"), {"method": "search", "importance": None}),
    (tq.frombuffer, (w.tobytes(), "q4_0", w.shape), {}),
    (tq.from_parts, ("q4_0", *w.parts()[:2]), {"zeros": None, "tensor_scale": None}),
    (tq.concatenate, ([w, w], 0), {}),
    (tq.Format, ("u4", 32, "f16"), {"zero_point": True, "offset": False, "codebook": None}),
    (tq.save, ("a.gguf", {"w": w}), {"metadata": None}),
    (lambda value: tq.save("a.gguf", {"w": value}), (w,), {}),
    (lambda value: tq.save("a.safetensors", {"w": value}), (w,), {}),
    (lambda value: tq.save("a.gguf", {}, metadata={"k": value}), (1,), {}),
    (lambda value: tq.save("a.safetensors", {}, metadata={"k": value}), (1,), {}),
    (tq.load, ("a.gguf",), {}),
    (tq.set_num_threads, (2,), {}),
    (experts.__getitem__, (0,), {}),
    (w.dequantize, ("float32",), {}),
    (w.to, ("cpu",), {}),
]
REFUSALS = TypeError, ValueError, IndexError, OSError, MemoryError, RuntimeError


def variants(arguments, options):
    for at, wrong in itertools.product([*range(len(arguments)), *options], WRONG):
        if at in options:
            yield arguments, options | {at: wrong}
        else:
            yield (*arguments[:at], wrong, *arguments[at + 1 :]), options


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for call, *right in CALLS:
            call(*right[0], **right[1])
            for arguments, options in variants(*right):
                try:
                    result = call(*arguments, **options)
                    if isinstance(result, tq.QuantizedTensor):
                        result.dequantize()
                except REFUSALS:
                    pass
                except Exception as error:
                    print(call.__name__, repr(error), repr((arguments, options))[-200:])
    print("alive")
