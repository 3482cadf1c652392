"""Runs every convolution of ResNet-50 in int8, on the CPU and on a GPU, and checks it with PyTorch.

    python examples/resnet50_convolutions.py

It needs torch, and downloads the model (100 MB) once, unless --model names a safetensors file.
"""

import argparse
import re

import torch
from safetensors.torch import load_file

import tilequant as tq

REPOSITORY = "microsoft/resnet-50"
PATHS = {"cpu": (torch.float32, 1e-5), "cuda": (torch.float16, 1e-3)}  # dtype and tolerance


def geometry(name: str) -> tuple[int, int]:
    """A layer's input side and stride, for images of 224 by 224."""
    if not (place := re.search(r"stages\.(\d)\.layers\.(\d+)\.(shortcut|layer\.\d)", name)):
        return 224, 2
    stage, block, part = int(place[1]), int(place[2]), place[3]
    halves = stage > 0 and block == 0 and part != "layer.2"
    return 56 >> stage - halves, 2 if halves and part != "layer.0" else 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", help="a safetensors file")
    path = parser.parse_args().model
    if path is None:
        from huggingface_hub import hf_hub_download

        path = hf_hub_download(REPOSITORY, "model.safetensors")
    layers = {name: weights for name, weights in load_file(path).items() if weights.ndim == 4}

    is_right = bool(layers)
    for device in tq.devices()[:2]:
        (dtype, tolerance), errors = PATHS[device.backend], []
        for name, weights in layers.items():
            w = tq.quantize(weights.movedim(1, -1), "int8")  # channels last
            (side, stride), decoded = geometry(name), torch.from_numpy(w.dequantize("float64"))
            options = {"stride": stride, "padding": w.shape[1] // 2}
            x = torch.randn(1, side, side, w.shape[-1]).relu().to(dtype)
            y = tq.conv(x.to(device.name), w.to(device), **options).cpu()
            exact = torch.conv2d(x.double().movedim(-1, 1), decoded.movedim(-1, 1), **options)
            errors.append((y.movedim(-1, 1) - exact).norm() / exact.norm())
        worst = torch.stack(errors).max()
        print(
            f"{device.name}: {len(errors)} layers, worst error {worst:.1e} (limit {tolerance:.0e})"
        )
        is_right &= bool(worst < tolerance)
    return int(not is_right)


if __name__ == "__main__":
    raise SystemExit(main())
