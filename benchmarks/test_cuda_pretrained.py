"""transformers' `generate` on a GPU, with Llama 3.1 8B's shapes and random weights.

Run it with `-s`, to see the times of loading.
"""

import subprocess
import sys

import pytest

from llama_files import SIZES, quantized_file
from racing import seconds_of

transformers, torch = pytest.importorskip("transformers", "5.27"), pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")

from tilequant.torch import quantize_  # noqa: E402

PROMPT, STEPS = 16, 256


def random_llama(sizes=SIZES["8B"]):
    layers, width, inner, heads, groups, vocabulary, _ = sizes
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=groups,
    )
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def test_generate(benchmark, record):
    """Whole calls: the prompt, and capturing the graph, count too."""
    model, prompt = random_llama(), torch.arange(PROMPT, device="cuda")[None]

    def seconds(steps, **options):
        def run():
            text = model.generate(prompt, max_new_tokens=steps, **options).cpu()
            assert text.shape[1] == PROMPT + steps  # no random model has said its last token

        return min(seconds_of(run) for _ in range(3)) / steps

    record("8B, generate(): a token", "transformers dense", seconds(STEPS // 8))
    quantize_(model, "int4")
    record("8B, generate(): a token", "tilequant int4", seconds(STEPS // 8))
    static = benchmark.pedantic(seconds, (STEPS,), {"cache_implementation": "static"})
    record("8B, generate(): a token", "tilequant int4 static", static)


LOADING = """
import sys, time, torch, transformers.models.llama.modeling_llama
from tilequant.transformers import from_pretrained

torch.zeros(1, device=sys.argv[2])  # which starts CUDA
start = time.perf_counter()
model = from_pretrained(sys.argv[1], device=sys.argv[2], activations="int8")
loaded = time.perf_counter() - start
model.generate(torch.tensor([[5]], device=sys.argv[2]), max_new_tokens=1, pad_token_id=0).cpu()
print(f"loaded in {loaded:.1f} s, first token after {time.perf_counter() - start:.1f} s")
"""


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_loading(benchmark, device):
    """In a new process, after its imports. The first run fills the caches."""
    command = [sys.executable, "-c", LOADING, quantized_file("8B", "q4_0"), device]
    printed = benchmark.pedantic(subprocess.check_output, (command,), warmup_rounds=1)
    print(f"\n8B on {device}: {printed.decode().strip()}")
