"""llama.cpp runs what `tilequant quantize` writes. conda-forge has a build to put on the PATH."""

import shutil
import subprocess

import numpy as np
import pytest

import tilequant as tq
from support import weights
from tilequant.cli import main
from tilequant.files.gguf_tensors import TYPES

pytestmark = pytest.mark.skipif(not shutil.which("llama-simple"), reason="needs llama.cpp")

FORMATS = sorted(set(TYPES.values()) & tq.FORMATS.keys() - {"int8", "q8_1"})
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
WIDTH, INNER = 256, 96  # so that one matrix needs a fallback
METADATA = {
    "general.architecture": "llama",
    "llama.context_length": 64,
    "llama.block_count": 1,
    "llama.embedding_length": WIDTH,
    "llama.feed_forward_length": INNER,
    "llama.attention.head_count": 4,
    "llama.attention.layer_norm_rms_epsilon": 1e-5,
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": TOKENS,
    "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256,
}
SHAPES = {
    "token_embd": (len(TOKENS), WIDTH),
    **dict.fromkeys(["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"], (WIDTH,)),
    **{f"blk.0.attn_{part}": (WIDTH, WIDTH) for part in ("q", "k", "v", "output")},
    **dict.fromkeys(["blk.0.ffn_gate", "blk.0.ffn_up"], (INNER, WIDTH)),
    "blk.0.ffn_down": (WIDTH, INNER),
}


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("format", [*FORMATS, "mxfp4", "nvfp4"])
def test_it_generates_from_a_requantized_file(tmp_path, format, is_tied):
    shapes = SHAPES if is_tied else SHAPES | {"output": SHAPES["token_embd"]}
    tensors = {f"{name}.weight": weights(*shape, seed=len(name)) for name, shape in shapes.items()}
    tq.save(path := tmp_path / "tiny.gguf", tensors, metadata=METADATA)
    for step in "q8_0", format:
        assert main(["quantize", str(path), str(path), "--format", step]) == 0
    assert not isinstance(tq.load(path)["blk.0.ffn_down.weight"], np.ndarray)
    ran = subprocess.run(["llama-simple", "-m", path, "-n", "4", "a"], capture_output=True)
    assert ran.returncode == 0, ran.stderr[-2000:]
    assert b"decoded 4 tokens" in ran.stderr
