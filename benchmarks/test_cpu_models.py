"""examples/llama.py against llama.cpp. Put its `llama-bench` and `llama-quantize` on the PATH.

    pytest benchmarks/test_cpu_models.py -k "not 8B"

Build them natively: conda-forge's use only SSE3. Both engines get random tokens, and equal threads.
"""

import json
import os
import runpy
import shutil
import subprocess

import numpy as np
import pytest

import tilequant as tq
from llama_files import SIZES, quantized_file
from racing import seconds_of, wait_for_quiet
from recorded import ROOT, Model

pytestmark = pytest.mark.skipif(not shutil.which("llama-bench"), reason="needs llama.cpp")

Llama = runpy.run_path(str(ROOT / "examples" / "llama.py"))["Llama"]
PROMPT, STEPS, DEPTH = 512, 64, 8000
ROUNDS, REPEATS = 2, 2
# NumPy asks for huge pages, so our weights have them. This gives them to llama.cpp's too.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}

every_file = pytest.mark.parametrize(
    ("model", "recipe"), [(model, recipe) for model in SIZES for recipe in ("q4_0", "q4_k_m")]
)


def llama_bench(path, *options):
    """Seconds for each token, in the best repeat of the best of the settings given."""
    wait_for_quiet()
    command = "llama-bench", "-m", path, "-t", tq.get_num_threads(), "-lm", "none", "-o", "json"
    printed = subprocess.check_output([*map(str, command + options)], env=os.environ | HUGE_PAGES)
    return 1 / max(speed for run in json.loads(printed) for speed in run["samples_ts"])


def random_tokens(model, count):
    return np.random.default_rng(0).integers(SIZES[model].vocabulary, size=count).tolist()


def generate(llama, tokens):
    for token in tokens:
        llama([token])


@every_file
@pytest.mark.parametrize("job", ["generating", "prompt"])
def test_from_an_empty_cache(benchmark, record, model, recipe, job):
    path, is_prompt = quantized_file(model, recipe), job == "prompt"
    llama, tokens = Llama(path), random_tokens(model, PROMPT if is_prompt else STEPS)
    counts = ("-p", PROMPT, "-n", 0) if is_prompt else ("-p", 0, "-n", STEPS)

    def run():
        llama.reset()
        return llama(tokens) if is_prompt else generate(llama, tokens)

    benchmark.pedantic(run, warmup_rounds=1)
    ours, theirs = [], []
    for _ in range(ROUNDS):
        theirs.append(llama_bench(path, *counts, "-fa", "on,off", "-r", REPEATS))
        ours += [seconds_of(run) / len(tokens) for _ in range(REPEATS)]
    record(f"{model}, {job}: a token", f"tilequant {recipe}", min(ours))
    record(f"{model}, {job}: a token", f"llama.cpp {recipe}", min(theirs))


@every_file
def test_after_a_long_text(benchmark, record, model, recipe):
    path, group = quantized_file(model, recipe), f"{model}, generating after {DEPTH}: a token"
    llama, tokens = Llama(path, context=8192), random_tokens(model, STEPS // 2)
    llama(random_tokens(model, DEPTH))
    benchmark.pedantic(generate, (llama, tokens), rounds=REPEATS, warmup_rounds=1)
    record(group, f"tilequant {recipe}", benchmark.stats["min"] / len(tokens))
    options = "-p", 0, "-n", len(tokens), "-d", DEPTH, "-fa", "on", "-r", REPEATS
    for cache in "q8_0", "f16":
        seconds = llama_bench(path, *options, "-ctk", cache, "-ctv", cache)
        record(group, f"llama.cpp {recipe} {cache} cache", seconds)


def test_divergence_from_float32(benchmark, capsys):
    """SmolLM2 in q8_0, a token at a time, over the passage."""
    original, llama = Model("SmolLM2"), Llama(quantized_file("135M", "q8_0"))
    exact = original.run()[0].double().numpy()
    logits = np.float64(benchmark.pedantic(lambda: [llama([one]) for one in original.tokens]))
    ours = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    divergence = benchmark.extra_info["kl"] = (np.exp(exact) * (exact - ours)).sum(1).mean()
    with capsys.disabled():
        print(f"\nKL from float32, over {len(ours)} tokens: {divergence:.4f}")
    assert divergence < 0.006
