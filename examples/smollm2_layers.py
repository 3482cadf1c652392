"""Quantizes every linear layer of SmolLM2-135M-Instruct, multiplies it packed, and checks it.

    python examples/smollm2_layers.py                    # on the CPU, and on a GPU if there is one
    python examples/smollm2_layers.py --formats q4_0 nvfp4

It downloads the model (270 MB) once, unless --model names a safetensors file.
"""

import argparse
from collections.abc import Iterator

import ml_dtypes
import numpy as np

import tilequant as tq

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMATS = ["q4_0", "q8_0", "int4", "int8", "mxfp4", "nvfp4", "fp8_e4m3", "fp8_e5m2"]
ROWS = (1, 48)  # one for each of a device's kernels
# For each device: (dtype of x, activations=, tolerance of the relative error).
PATHS = {
    "cpu": [(np.float32, None, 1e-5), (np.float32, "int8", 1.2e-2)],
    "cuda": [(np.float16, None, 1e-3), (ml_dtypes.bfloat16, None, 8e-3)],
}


def linear_layers(path: str) -> Iterator[np.ndarray]:
    """Each is (N, K). The embedding is among them, since it is also the output layer."""
    return (weights for weights in tq.load(path).values() if weights.ndim == 2)


def relative_error(ours: np.ndarray, exact: np.ndarray) -> float:
    return float(np.sqrt(np.square(ours.astype(float) - exact).sum() / np.square(exact).sum()))


def check(path: str, format: str, devices: list[tq.layout.Device]) -> bool:
    random, worst, kernels = np.random.default_rng(0), {}, {}
    layers, before, after = 0, 0, 0
    for weights in linear_layers(path):
        w = tq.quantize(weights, format)
        layers, before, after = layers + 1, before + weights.nbytes, after + w.nbytes
        decoded = w.dequantize(np.float64)
        for device in devices:
            there = w.to(device)
            for dtype, activations, tolerance in PATHS[device.backend]:
                key = device.name, activations or np.dtype(dtype).name, tolerance
                for m in ROWS:
                    x = random.standard_normal((m, w.shape[1])).astype(dtype)
                    y = tq.matmul(x, there.T, activations=activations)
                    error = relative_error(y, x.astype(float) @ decoded.T)
                    worst[key] = np.maximum(worst.get(key, 0), error)
                    plan = tq.explain(x, there.T, activations=activations)
                    kernels.setdefault(key, set()).add(f"{plan.isa} {plan.kernel}")

    print(f"{format}: {layers} layers, {before / 1e6:.0f} MB to {after / 1e6:.0f} MB")
    for (name, kind, tolerance), error in worst.items():
        used = ", ".join(sorted(kernels[name, kind, tolerance]))
        print(f"  {name:7} {kind:9} worst error {error:.1e} (limit {tolerance:.1e})  {used}")
    return bool(worst) and all(error < tolerance for (_, _, tolerance), error in worst.items())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", help="a safetensors file")
    parser.add_argument("--formats", nargs="+", default=FORMATS, choices=tq.FORMATS, metavar="NAME")
    options = parser.parse_args()
    if options.model is None:
        from huggingface_hub import hf_hub_download

        options.model = hf_hub_download(REPOSITORY, "model.safetensors")
    results = [check(options.model, format, tq.devices()[:2]) for format in options.formats]
    print("All products are within tolerance." if all(results) else "Some products are wrong.")
    return int(not all(results))


if __name__ == "__main__":
    raise SystemExit(main())
