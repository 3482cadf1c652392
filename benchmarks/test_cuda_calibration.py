"""Calibrating blocks with Llama 3.1 8B's shapes, which visit the GPU from the CPU one at a time."""

import pytest

from llama_files import SIZES
from racing import seconds_of
from test_cuda_pretrained import random_llama

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")

from tilequant.torch import quantize_  # noqa: E402

BLOCKS, TOKENS, CONTEXT, VOCABULARY = 2, 16384, 512, 4096


def random_blocks(**changes):
    sizes = SIZES["8B"]._replace(layers=BLOCKS, vocabulary=VOCABULARY, **changes)
    return random_llama(sizes).model.cpu()


@pytest.mark.parametrize("format", ["int4", "q4_k"])
def test_a_block_of_an_8b_model(benchmark, record, format):
    batches = torch.randint(VOCABULARY, (TOKENS // CONTEXT, CONTEXT), device="cuda").split(16)

    def seconds(model):
        return seconds_of(lambda: quantize_(model, {"layers": format}, calibration=batches))

    seconds(random_blocks(width=256, inner=256, heads=2, groups=2))  # which compiles
    model = random_blocks()
    record(
        "8B, calibrating a block",
        f"tilequant {format}",
        benchmark.pedantic(seconds, (model,)) / BLOCKS,
    )
    assert model.layers[-1].mlp.down_proj.weight.format.name == format
