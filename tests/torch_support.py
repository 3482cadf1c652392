"""A model with each kind of layer, for the torch tests on either device."""

import copy

import numpy as np
import torch
from torch import nn

from support import TOLERANCES
from tilequant.torch import quantize_


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.gain = nn.Embedding(40, 32), nn.Parameter(torch.ones(32))
        self.window, self.mix = nn.Conv2d(32, 64, 3, padding=1), nn.Linear(64, 32)
        self.head = nn.Linear(32, 40, bias=False)
        self.head.weight = self.table.weight

    def forward(self, indices):
        image = (self.table(indices) * self.gain).movedim(-1, 1)
        return self.head(self.mix(self.window(image).movedim(1, -1).tanh()))


def tiny_pair():
    """A quantized model, and a float one with the same values."""
    model = copy.deepcopy(reference := Tiny())
    assert quantize_(model, "int8") == {}
    for name in "table", "window", "mix":
        values = torch.from_numpy(np.asarray(model.get_submodule(name).weight))
        reference.get_submodule(name).weight.data = values.movedim(-1, 1).contiguous()
    return model, reference


def tokens(length=4):
    return torch.arange(2 * 3 * length).reshape(2, 3, length) * 7 % 40


def gradient_of(y, source, retain_graph=True):
    weights = torch.arange(y.numel(), device=y.device).reshape(y.shape) % 5 - 1
    return torch.autograd.grad(y, source, weights.to(y.dtype), retain_graph)[0]


def assert_near(got, expected, layers=1):
    tolerance = layers * TOLERANCES.get(str(got.dtype).removeprefix("torch."), 1e-5)
    got, expected = got.detach().cpu().double(), expected.detach().cpu().double()
    assert got.shape == expected.shape
    assert (got - expected).norm() <= tolerance * expected.norm()
