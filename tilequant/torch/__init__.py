"""PyTorch layers whose weights stay packed, and `quantize_`, which puts them in a model.

>>> model = torch.nn.Sequential(torch.nn.Linear(64, 8))
>>> tq.torch.quantize_(model, "q4_0")
{}
>>> model(torch.ones(2, 64)).shape
torch.Size([2, 8])
"""

from . import offloading, operators  # noqa: F401
from .conversion import quantize_
from .layers import Conv2d, Embedding, Linear

__all__ = ["Conv2d", "Embedding", "Linear", "quantize_"]
