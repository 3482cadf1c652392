"""GGUFs for racing whole models. llama.cpp's own `llama-quantize` chooses each tensor's type.

They are kept in build/, or in the folder that `$LLAMA_FILES` names. They have no vocabulary.
"""

import os
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import pytest

import tilequant as tq
from recorded import MODELS, ROOT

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


def _random(sizes: Sizes, is_tied: bool) -> Tensors:
    """Every layer has the same values, though each has its own bytes in the file."""
    random, width, inner = np.random.default_rng(0), sizes.width, sizes.inner

    def matrix(n: int, k: int) -> tq.QuantizedTensor:
        return tq.quantize(random.standard_normal((n, k), np.float32) / np.float32(k**0.5), "q8_0")

    ones, shared = np.ones(width, np.float32), width // sizes.heads * sizes.groups
    layer = {"attn_norm": ones, "ffn_norm": ones, "ffn_down": matrix(width, inner)}
    outputs = {"attn_q": width, "attn_k": shared, "attn_v": shared, "attn_output": width}
    outputs |= {"ffn_gate": inner, "ffn_up": inner}
    layer |= {name: matrix(n, width) for name, n in outputs.items()}
    tensors = {"token_embd": matrix(sizes.vocabulary, width), "output_norm": ones}
    tensors |= {} if is_tied else {"output": tensors["token_embd"]}
    tensors |= {f"blk.{at}.{name}": layer[name] for at in range(sizes.layers) for name in layer}
    return {f"{name}.weight": tensor for name, tensor in tensors.items()}


def source_file(model: str) -> Path:
    if not (path := FOLDER / f"{model}.gguf").exists():
        sizes = SIZES[model]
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
        metadata |= {f"llama.{key}": value for key, value in settings.items()}
        FOLDER.mkdir(parents=True, exist_ok=True)
        tensors = _smollm2(sizes) if model == "135M" else _random(sizes, is_tied=model == "1B")
        tq.save(path, tensors, metadata=metadata)
    return path


def quantized_file(model: str, recipe: str) -> Path:
    if not (path := FOLDER / f"{model}-{recipe}.gguf").exists():
        unfinished = path.with_suffix(".part")
        command = "llama-quantize", "--allow-requantize", source_file(model), unfinished, recipe
        subprocess.run(command, check=True, capture_output=True)
        unfinished.rename(path)
    return path
