"""Calibrating blocks with Llama 3.1 8B's shapes, which visit the GPU from the CPU one at a time."""

import pytest

from llama_files import SIZES
from racing import seconds_of

transformers, torch = pytest.importorskip("transformers", "5.27"), pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")

from tilequant.torch import quantize_  # noqa: E402

BLOCKS, TOKENS, CONTEXT, VOCABULARY = 2, 16384, 512, 4096


def random_blocks(width, inner, heads, groups):
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=BLOCKS,
        num_attention_heads=heads,
        num_key_value_heads=groups,
    )
    with torch.device("cuda"):
        return transformers.AutoModel.from_config(config, dtype=torch.bfloat16).cpu()


@pytest.mark.parametrize("format", ["int4", "q4_k"])
def test_a_block_of_an_8b_model(benchmark, record, format):
    batches = torch.randint(VOCABULARY, (TOKENS // CONTEXT, CONTEXT), device="cuda").split(16)

    def seconds(model):
        return seconds_of(lambda: quantize_(model, {"layers": format}, calibration=batches))

    seconds(random_blocks(256, 256, 2, 2))  # which compiles
    model = random_blocks(*SIZES["8B"][1:5])
    record(
        "8B, calibrating a block",
        f"tilequant {format}",
        benchmark.pedantic(seconds, (model,)) / BLOCKS,
    )
    assert model.layers[-1].mlp.down_proj.weight.format.name == format
