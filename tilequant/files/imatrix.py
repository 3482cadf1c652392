"""Reads the importance matrices that `llama-imatrix` writes: a GGUF, or the older `.dat`."""

import re
from collections.abc import Mapping
from math import prod
from pathlib import Path

import numpy as np

from tilequant_kernels.jit.compiler_thread import imported

from . import containers, gguf_file
from .checkpoint import load
from .entries import blaming, quoted

_SUMS = ".in_sum2"
_EXPERT = re.compile(r"(?<=\.experts)\.(\d+)(?=\.)")
_MOST_BLOCKS = 512


def importances(
    path: Path, shapes: Mapping[str, tuple[int, ...]], model_type: str | None
) -> dict[str, np.ndarray]:
    """[matrices, K] for each of `shapes` that the file has, under llama.cpp's name or its own.

    Only the ratios within a line mean anything. An expert that saw no token has ones.
    """
    sums, found = _sums_in(path), {}
    gguf = imported("gguf")
    kinds = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
    kind = kinds.get((model_type or "").replace("_", ""), gguf.MODEL_ARCH.LLAMA)
    names = gguf.get_tensor_name_map(kind, _MOST_BLOCKS)
    for name, shape in shapes.items():
        known = name if name in sums else names.get_name(_EXPERT.sub("", name), [".weight"])
        if known not in sums:
            continue
        expert, count = _EXPERT.search(name), sums[known].size / shape[-1]
        if count % 1 or (count <= int(expert[1]) if expert else count not in (1, prod(shape[:-2]))):
            raise ValueError(
                f"{path}: it has {sums[known].size} numbers for {quoted(name)}, of shape {shape}. "
                "Is it another model's?"
            )
        lines = sums[known].reshape(-1, shape[-1])[[int(expert[1])] if expert else ...]
        if not (np.isfinite(lines) & (lines >= 0)).all():
            raise ValueError(f"{path}: the numbers for {quoted(name)} are negative or not finite.")
        found[name] = np.where(lines.any(axis=1, keepdims=True), lines, 1)
    if not found:
        raise ValueError(f"{path}: it has none of the chosen matrices. Is it another model's?")
    return found


def _sums_in(path: Path) -> dict[str, np.ndarray]:
    refusal = ValueError(f"{path}: it is not a whole file of llama-imatrix's.")
    with blaming(path):
        data = containers.mapped(path)
    if data[:4] == gguf_file.MAGIC:
        file = load(path)
        names = [name for name in file if name.endswith(_SUMS)]
        if not names:
            raise refusal
        return {name.removesuffix(_SUMS): np.asarray(file[name], np.float32) for name in names}

    # A count, and then for each: the name's length, the name, calls, a count, and its floats.
    place, sums = 0, {}

    def take(dtype: str, count: int) -> np.ndarray:
        nonlocal place
        start, place = place, place + count * np.dtype(dtype).itemsize
        if count < 1 or place > len(data):
            raise refusal
        return np.frombuffer(data, dtype, count, start)

    for _ in range(take("<i4", 1).item()):
        name = take("u1", take("<i4", 1).item()).tobytes().decode(errors="replace")
        sums[name] = take("<f4", take("<i4", 2).item(1))
    return sums
