"""Prints the table in docs/formats.md: each format's size, error on real weights, and speed.

With `--custom` it prints that in docs/custom-formats.md. It downloads SmolLM2-135M-Instruct once.
"""

import functools
import sys
import timeit

import numpy as np
from huggingface_hub import hf_hub_download

import tilequant as tq

LAYER = "model.layers.10.mlp.down_proj.weight"
UNUSUAL = "q3s", "q5s", "q6s", "e2m0", "e3m0", "e1m2", "e2m2", "e3m4", "e5m0", "e7m0"


def rate(call, values: int) -> float:
    """Values a second, at best."""
    call()
    return values / min(timeit.repeat(call, number=1, repeat=7))


def main(formats: list[tq.Format]) -> None:
    path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    layer = tq.load(path)[LAYER].astype(np.float32)
    tq.set_num_threads(1)
    x = np.ones(layer.shape[1], np.float32)
    print("| Format | Bits | Error | With search | Encode | Decode | Product | With int8 |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for format in formats:
        w, searched = (tq.quantize(layer, format, method=method) for method in (None, "search"))
        errors = [
            np.square(t.dequantize() - layer).sum() / np.square(layer).sum() for t in (w, searched)
        ]
        large = w[np.arange(1 << 17) % len(w)]  # beyond the caches, even at two bits
        products = [functools.partial(tq.matmul, x, large.T, activations=a) for a in (None, "int8")]
        rounds = tq.explain(x, w.T, activations="int8").activations == "int8"
        cells = [
            f"`{format}`",
            f"{8 * w.nbytes / layer.size:.2f}",
            *(f"{error**0.5:.2%}" for error in errors),
            f"{rate(functools.partial(tq.quantize, layer, format), layer.size) / 1e9:.2f}",
            f"{rate(w.dequantize, layer.size) / 1e9:.1f}",
            *(f"{rate(call, np.prod(large.shape)) / 1e9:.0f}" for call in products[: 1 + rounds]),
            *[""] * (not rounds),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    named = [format for format in tq.FORMATS.values() if format.recipe]
    custom = [tq.Format(value, 32, "f16") for value in UNUSUAL]
    main([tq.FORMATS["q4_0"], tq.FORMATS["q8_0"], *custom] if "--custom" in sys.argv else named)
