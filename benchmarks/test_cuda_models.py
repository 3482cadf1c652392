"""examples/llama.py on a GPU. It is raced against llama.cpp if a CUDA `llama-bench` is on the PATH.

    pytest benchmarks/test_cuda_models.py

Our times are the host's, and end when the logits are a NumPy array.
"""

import functools
import shutil

import pytest

from llama_files import quantized_file
from racing import seconds_of
from test_cpu_models import DEPTH, PROMPT, STEPS, Llama, generate, llama_bench, random_tokens

torch, _ = pytest.importorskip("torch"), pytest.importorskip("numba_cuda")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")

REPEATS = 5
JOBS = {
    "generating": ("-p", 0, "-n", STEPS, "-fa", "on,off"),
    "prompt": ("-p", PROMPT, "-n", 0, "-fa", "on,off"),
    f"generating after {DEPTH}": ("-p", 0, "-n", STEPS, "-d", DEPTH, "-fa", "on"),
}


@functools.lru_cache(maxsize=1)
def opened(path):
    return Llama(path, "cuda", context=8192)


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("recipe", ["q4_0", "q4_k_m"])
@pytest.mark.parametrize("model", ["1B", "8B"])
def test_a_whole_model(benchmark, record, model, recipe, job):
    path, depth, is_prompt = (
        quantized_file(model, recipe),
        DEPTH * ("after" in job),
        job == "prompt",
    )
    llama, tokens = opened(path), random_tokens(model, PROMPT if is_prompt else STEPS)
    llama.reset()
    if depth:
        llama(random_tokens(model, depth))

    def run():
        llama.reset(keep=depth)
        return seconds_of(lambda: llama(tokens) if is_prompt else generate(llama, tokens))

    benchmark.pedantic(run, warmup_rounds=1)
    group = f"{model}, {job}: a token"
    record(group, f"tilequant {recipe}", min(run() for _ in range(REPEATS)) / len(tokens))
    for cache in ("q8_0", "f16")[not depth :] * bool(shutil.which("llama-bench")):
        options = *JOBS[job], "-ngl", 99, "-ctk", cache, "-ctv", cache, "-r", REPEATS
        record(group, f"llama.cpp {recipe} {cache} cache", llama_bench(path, *options))
