"""Prints the table in docs/formats.md: each format's size, error on real weights, and speed.

It downloads SmolLM2-135M-Instruct once.
"""

import functools
import timeit

import numpy as np
from huggingface_hub import hf_hub_download

import tilequant as tq

LAYER = "model.layers.10.mlp.down_proj.weight"


def rate(call, values: int) -> float:
    """Values a second, at best."""
    call()
    return values / min(timeit.repeat(call, number=1, repeat=7))


def main() -> None:
    path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    layer = tq.load(path)[LAYER].astype(np.float32)
    tq.set_num_threads(1)
    x = np.ones(layer.shape[1], np.float32)
    print("| Format | Bits | Error | With search | Encode | Decode | Product | With int8 |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for name in [name for name, format in tq.FORMATS.items() if format.recipe]:
        w, searched = (tq.quantize(layer, name, method=method) for method in (None, "search"))
        errors = [
            np.square(t.dequantize() - layer).sum() / np.square(layer).sum() for t in (w, searched)
        ]
        large = w[np.arange(1 << 17) % len(w)]  # beyond the caches, even at two bits
        products = [functools.partial(tq.matmul, x, large.T, activations=a) for a in (None, "int8")]
        rounds = tq.explain(x, w.T, activations="int8").activations == "int8"
        cells = [
            f"`{name}`",
            f"{8 * w.nbytes / layer.size:.2f}",
            *(f"{error**0.5:.2%}" for error in errors),
            f"{rate(functools.partial(tq.quantize, layer, name), layer.size) / 1e9:.2f}",
            f"{rate(w.dequantize, layer.size) / 1e9:.1f}",
            *(f"{rate(call, np.prod(large.shape)) / 1e9:.0f}" for call in products[: 1 + rounds]),
            *[""] * (not rounds),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
