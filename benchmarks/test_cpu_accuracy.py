"""What `activations="int8"` costs real models, beside rounding `x` with a scale for every 32.

    pytest benchmarks/test_cpu_accuracy.py -s

The references round `x` in NumPy, and multiply it by the dequantized weights.
"""

import functools

import numpy as np
import pytest

import ggml_peer
import recorded
import tilequant as tq
from checks import TIES, row_error
from support import IQ_TYPES, reference_product, rounded_as_q8_0

ROUNDED = [name for name, format in tq.FORMATS.items() if format.scheme.codes().as_bytes]
MODEL_FORMATS = "q8_0", "q4_0", "int4"  # K-quants do not fit SmolLM2's rows of 576
TOKENS, OUTPUTS = 24, 16  # of each layer; the first token has a model's largest outliers
# A value at a tie may round either way, and later layers amplify that into other roundings.
KL_NOISE = 1.25

every_model = pytest.mark.parametrize("model", recorded.MODELS)


@functools.cache
def sampled_layers(model):
    """Rows are padded with zeros to whole blocks of any format."""
    tokens = functools.partial(np.linspace, 0, num=TOKENS, endpoint=False, dtype=int)
    return [
        [
            np.pad(rows, [(0, 0), (0, -x.shape[1] % 256)])
            for rows in (x[tokens(len(x))], w[:OUTPUTS])
        ]
        for x, w in recorded.Model(model).layers()
    ]


def encoded(values, name):
    if name in IQ_TYPES:
        return tq.frombuffer(ggml_peer.library().encode(name, values), name, values.shape)
    return tq.quantize(values, name)


@every_model
@pytest.mark.parametrize("name", ROUNDED)
def test_each_layer(model, name):
    results = []
    for x, values in sampled_layers(model):
        w = encoded(np.ascontiguousarray(values), name)
        y = tq.matmul(x, w.T, activations="int8")
        inputs = x, rounded_as_q8_0(x), rounded_as_q8_0(x, 256)
        results.append([y, *(reference_product(rows, w) for rows in inputs)])
        ours, exact, by_32, _ = results[-1]
        assert row_error(ours, exact) < TIES * row_error(by_32, exact)
    ours, exact, by_32, by_256 = np.concatenate(results, axis=1)
    errors = (f"{row_error(y, exact):.3%}" for y in (ours, by_32, by_256))
    print(model, name, "error: ours {}, a scale for 32 {}, for 256 {}".format(*errors))


PRODUCTS = {
    "ours": lambda x, w: tq.matmul(x, w.T, activations="int8"),
    "a scale for 32": lambda x, w: rounded_as_q8_0(x) @ w.T,
    "for 256": lambda x, w: rounded_as_q8_0(x, 256) @ w.T,
}


def forward(product, w, bias, x):
    y = x.new_tensor(product(x[0].numpy(), w))[None]
    return y if bias is None else y + bias


@every_model
@pytest.mark.parametrize("name", MODEL_FORMATS)
def test_whole_model(model, name):
    """The divergence is from the same quantized model with float32 `x`."""
    network, runs = recorded.Model(model), {}
    weights = {layer: tq.quantize(values, name) for layer, values in network.weights.items()}

    def run_with(product):
        for layer, w in weights.items():
            layer.forward = functools.partial(forward, product, w, layer.bias)
        return network.run()

    exact, perplexity = run_with(lambda x, w: x @ w.T)
    print(f"{model} {name}, float32: perplexity {perplexity:.2f}")
    for label, product in PRODUCTS.items():
        found, perplexity = run_with(product)
        runs[label] = (exact.exp() * (exact - found)).sum(-1).mean().item()
        print(f"{model} {name}, {label}: KL {runs[label]:.5f}, perplexity {perplexity:.2f}")
    assert runs["ours"] < KL_NOISE * runs["a scale for 32"]
