"""GGUFs for racing whole models, with the tensor types that llama.cpp's recipes choose.

They are kept in build/, or in the folder that `$LLAMA_FILES` names. They have no vocabulary.
"""

import functools
import os
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import pytest

import tilequant as tq
from recorded import MODELS, ROOT
from tilequant.core.mixtures import Mixture

FOLDER = Path(os.environ.get("LLAMA_FILES", ROOT / "build" / "llama"))
Tensors = dict[str, Any]


class Sizes(NamedTuple):
    layers: int
    width: int
    inner: int
    heads: int
    groups: int
    vocabulary: int
    rope_base: float


SIZES = {
    "135M": Sizes(30, 576, 1536, 9, 3, 49152, 1e5),  # SmolLM2, with its real weights
    "1B": Sizes(16, 2048, 8192, 32, 8, 128256, 5e5),  # Llama 3.2, with random ones
    "8B": Sizes(32, 4096, 14336, 32, 8, 128256, 5e5),  # Llama 3.1, likewise
}


def _smollm2(sizes: Sizes) -> Tensors:
    hub = pytest.importorskip("huggingface_hub")
    source = tq.load(hub.hf_hub_download(MODELS["SmolLM2"], "model.safetensors"))
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, sizes.layers), {}
    for name, values in source.items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # GGUF's rotary pairs are neighbours
            halves = values.reshape(-1, 2, sizes.width // sizes.heads // 2, sizes.width)
            values = halves.swapaxes(1, 2).reshape(values.shape)
        tensors[names.get_name(name, [".weight"])] = values.astype(np.float32)
    return tensors


def _random(sizes: Sizes, is_tied: bool, recipe: str) -> Tensors:
    """A matrix repeats a few rows, in every layer, but each has its own bytes in the file."""
    width, inner, shared = sizes.width, sizes.inner, sizes.width // sizes.heads * sizes.groups

    @functools.cache
    def matrix(format: tq.Format, n: int, k: int) -> tq.QuantizedTensor:
        rows = np.random.default_rng(n).standard_normal((256, k), np.float32) / np.float32(k**0.5)
        return tq.frombuffer(tq.quantize(rows, format).tobytes() * (n // 256), format, (n, k))

    outputs = {"attn_q": width, "attn_k": shared, "attn_v": shared, "attn_output": width}
    layer = {
        name: (n, width) for name, n in (outputs | {"ffn_gate": inner, "ffn_up": inner}).items()
    }
    layers, head = range(sizes.layers), "token_embd" if is_tied else "output"
    shapes = {
        f"blk.{at}.{name}": one
        for at in layers
        for name, one in (layer | {"ffn_down": (width, inner)}).items()
    }
    shapes |= dict.fromkeys(["token_embd", head], (sizes.vocabulary, width))
    choices = Mixture("", {head: "q6_k", "*": recipe}).choices(shapes)
    tensors: Tensors = {name: matrix(choices[name].format, *shapes[name]) for name in shapes}
    norms = ["output_norm", *(f"blk.{at}.{part}_norm" for at in layers for part in ("attn", "ffn"))]
    tensors |= dict.fromkeys(norms, np.ones(width, np.float32))
    return {f"{name}.weight": tensor for name, tensor in tensors.items()}


def _metadata(sizes: Sizes) -> dict[str, Any]:
    settings = {
        "block_count": sizes.layers,
        "context_length": 8192,
        "embedding_length": sizes.width,
        "feed_forward_length": sizes.inner,
        "vocab_size": sizes.vocabulary,
        "attention.head_count": sizes.heads,
        "attention.head_count_kv": sizes.groups,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": sizes.rope_base,
    }
    metadata = {"general.architecture": "llama", "tokenizer.ggml.model": "none"}
    return metadata | {f"llama.{key}": value for key, value in settings.items()}


def quantized_file(model: str, recipe: str) -> Path:
    """SmolLM2 goes through `llama-quantize`. The random models would take it minutes."""
    path, sizes = FOLDER / f"{model}-{recipe}.gguf", SIZES[model]
    if path.exists():
        return path
    FOLDER.mkdir(parents=True, exist_ok=True)
    if model != "135M":
        tq.save(path, _random(sizes, model == "1B", recipe), metadata=_metadata(sizes))
        return path
    if not (source := FOLDER / f"{model}.gguf").exists():
        tq.save(source, _smollm2(sizes), metadata=_metadata(sizes))
    unfinished = path.with_suffix(".part")
    subprocess.run(["llama-quantize", source, unfinished, recipe], check=True, capture_output=True)
    return unfinished.rename(path)
