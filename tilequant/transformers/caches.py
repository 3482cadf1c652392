"""How fused layers use transformers' caches. On the CPU their keys and values are `Buffer`s."""

from typing import Any

import torch
from transformers.cache_utils import DynamicLayer, StaticLayer

from tilequant.buffer import Buffer

FORMAT, _FIRST_CAPACITY = "q8_0", 256


class PackedLayer(DynamicLayer):
    """Whatever reads `keys` or `values`, as a beam search does, turns it into a plain layer."""

    def __init__(self, batch: int, groups: int, size: int) -> None:
        self.buffers = [Buffer(FORMAT, (batch, groups, _FIRST_CAPACITY, size)) for _ in range(2)]
        self.device, self.is_initialized = torch.device("cpu"), True

    def get_seq_length(self) -> int:
        return len(self.buffers[0])

    def __getattr__(self, name: str) -> Any:
        if name not in ("keys", "values"):
            raise AttributeError(name)
        self._unpack()
        return getattr(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("keys", "values"):
            self._unpack()
        object.__setattr__(self, name, value)

    def _unpack(self) -> None:
        keys, values = (one.tensor.dequantize() for one in self.__dict__.pop("buffers"))
        self.__class__ = DynamicLayer
        self.keys, self.values = torch.from_numpy(keys), torch.from_numpy(values)


def buffers_in(cache: Any, number: int, shape: tuple[int, int, int]) -> list[Buffer] | None:
    """Those of one layer, unless it already holds floats or is of another kind."""
    layers: Any = getattr(cache, "layers", ())
    if number >= len(layers) or cache.offloading:
        return None
    if type(layers[number]) is DynamicLayer and not layers[number].is_initialized:
        layers[number] = PackedLayer(*shape)
    return layers[number].buffers if type(layers[number]) is PackedLayer else None


def updated(cache: Any, k: torch.Tensor, v: torch.Tensor, number: int) -> tuple:
    """`cache.update` for one position, in two launches fewer if the cache is static."""
    layer: Any = cache.layers[number] if number < len(cache.layers) else None
    if type(layer) is not StaticLayer or not layer.is_initialized or cache.offloading:
        return cache.update(k, v, number)
    position = layer.cumulative_length.view(1)
    both = layer.keys.index_copy_(2, position, k), layer.values.index_copy_(2, position, v)
    position.add_(1)
    return both
