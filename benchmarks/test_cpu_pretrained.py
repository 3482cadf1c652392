"""`tilequant.transformers` on real models, which it downloads (1.7 GB), and against llama.cpp.

    pytest benchmarks/test_cpu_pretrained.py -s -k "not 8B"

The races need a native `llama-bench` and `llama-quantize`, as in test_cpu_models.py.
"""

import shutil
import subprocess
import sys

import pytest

from llama_files import SIZES, quantized_file
from racing import seconds_of, wait_for_quiet
from recorded import ROOT
from test_cpu_models import REPEATS, ROUNDS, STEPS, llama_bench

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from tilequant.transformers import from_pretrained  # noqa: E402

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-bench"), reason="needs llama.cpp")
MODELS = {
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "GPT-2": "openai-community/gpt2",
    "flan-t5-small": "google/flan-t5-small",
    "whisper-tiny": "openai/whisper-tiny",
    "all-MiniLM-L6-v2": "sentence-transformers/all-MiniLM-L6-v2",
    "vit-base": "google/vit-base-patch16-224",
}
PASSAGE = (ROOT / "examples" / "passage.txt").read_text(encoding="utf-8")


def tokens_for(name, count):
    return transformers.AutoTokenizer.from_pretrained(MODELS[name])(
        PASSAGE, return_tensors="pt", truncation=True, max_length=count
    ).input_ids


def inputs_for(name):
    """Text is real. The picture and the spectrogram are smoothed noise."""

    def smooth(*shape):
        coarse = torch.randn(*shape[:-2], 10, 30, generator=torch.Generator().manual_seed(0))
        return torch.nn.functional.interpolate(coarse, shape[-2:], mode="bicubic") / 2

    if name == "vit-base":
        return {"pixel_values": smooth(1, 3, 224, 224)}
    tokens = tokens_for(name, 128)
    if name == "whisper-tiny":
        return {"input_features": smooth(1, 1, 80, 3000)[0], "decoder_input_ids": tokens}
    return {"input_ids": tokens} | ({"decoder_input_ids": tokens} if "t5" in name else {})


def best_of(call, rounds=5):
    wait_for_quiet()
    return min(seconds_of(call) for _ in range(rounds))


@pytest.mark.parametrize("name", MODELS)
@torch.inference_mode()
def test_a_real_model(benchmark, tmp_path, name):
    """One pass. Error is relative, and for logits it is taken after their mean is removed."""
    inputs, models = inputs_for(name), {}
    for format in "q8_0", "q4_0":
        models[format] = from_pretrained(MODELS[name], format=format, activations="int8")
    floats = type(models["q8_0"]).from_pretrained(MODELS[name], dtype=torch.float32)

    def output_of(model):
        y = model(**inputs)[0]
        return y - y.mean(-1, keepdim=True)

    expected, line = output_of(floats), f"\n{name}: {floats.get_memory_footprint() / 1e6:.0f} MB"
    for format, model in models.items():
        got = output_of(model)
        model.save_pretrained(tmp_path / format)
        assert torch.equal(output_of(type(model).from_pretrained(tmp_path / format)), got)
        ours, theirs = (best_of(lambda one=one: one(**inputs)) for one in (model, floats))
        size, error = model.get_memory_footprint(), (got - expected).norm() / expected.norm()
        line += f"; {format}: {size / 1e6:.0f} MB, error {error:.1%}, {theirs / ours:.2f} as fast"
    benchmark.pedantic(output_of, (model,))
    print(line)


@torch.inference_mode()
def test_gpt2s_sensitive_layers(benchmark):
    tokens = tokens_for("GPT-2", 1024)
    floats = from_pretrained(MODELS["GPT-2"])(tokens, labels=tokens)
    model = benchmark.pedantic(from_pretrained, (MODELS["GPT-2"],), {"format": "q4_0"})
    exact, found = floats.loss.exp(), model(tokens, labels=tokens).loss.exp()
    rounded = from_pretrained(MODELS["GPT-2"], format="q8_0", activations="int8")(tokens).logits
    p, q = (logits[0].double().log_softmax(-1) for logits in (floats.logits, rounded))
    divergence = (p.exp() * (p - q)).sum(-1).mean()
    print(f"\nPerplexity {exact:.1f}, and in q4_0 {found:.1f}. KL in q8_0: {divergence:.3f}")
    assert found < 1.2 * exact


@needs_llama_cpp
@pytest.mark.parametrize("recipe", ["q4_0", "q4_k_m"])
@pytest.mark.parametrize("size", SIZES)
def test_generate(benchmark, record, size, recipe):
    path = quantized_file(size, recipe)
    model, prompt = from_pretrained(path, activations="int8"), torch.tensor([[5]])

    def run():
        model.generate(prompt, max_new_tokens=STEPS, eos_token_id=None, pad_token_id=0)

    benchmark.pedantic(run, warmup_rounds=1)
    ours, theirs = [], []
    for _ in range(2 * ROUNDS):
        theirs.append(llama_bench(path, "-p", 0, "-n", STEPS, "-fa", "on,off", "-r", REPEATS))
        ours.append(best_of(run, REPEATS) / STEPS)
    record(f"{size}, generate(): a token", f"tilequant {recipe}", min(ours))
    record(f"{size}, generate(): a token", f"llama.cpp {recipe}", min(theirs))


@needs_llama_cpp
@torch.inference_mode()
def test_a_file_from_llama_quantize(benchmark):
    path, tokens = quantized_file("135M", "q4_k_m"), tokens_for("SmolLM2", 128)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name)
    got, expected = benchmark.pedantic(from_pretrained, (path,))(tokens)[0], theirs(tokens)[0]
    print(
        f"\nFrom transformers' logits: {(error := (got - expected).norm() / expected.norm()):.1e}"
    )
    assert error < 1e-5


LOADING = """
import re, sys, time, torch, tilequant as tq, transformers.models.llama.modeling_llama
from tilequant.transformers import from_pretrained

def resident(kind):
    return int(re.search(kind + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1e3

tq.quantize([[1.0] * 32], "q4_0") @ ([1.0] * 32)  # which loads the compiler
open("/proc/self/clear_refs", "w").write("5")
before, start = resident("VmRSS"), time.perf_counter()
model = from_pretrained(sys.argv[1], format=sys.argv[2] or None, activations="int8")
peak, loaded = resident("VmHWM") - before, time.perf_counter() - start
model.generate(torch.tensor([[5]]), max_new_tokens=1, pad_token_id=0)
print(
    f"loaded in {loaded:.1f} s, first token after {time.perf_counter() - start:.1f} s; "
    f"{model.get_memory_footprint() / 1e6:.0f} MB packed, and a peak of {peak / 1e6:.0f} MB"
)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    "source", ["SmolLM2", "GPT-2", *(pytest.param(one, marks=needs_llama_cpp) for one in SIZES)]
)
def test_loading(benchmark, source):
    """In a new process, after its imports. The first run fills the caches."""
    given = (MODELS[source], "q4_0") if source in MODELS else (quantized_file(source, "q4_0"), "")
    command = [sys.executable, "-c", LOADING, *given]
    printed = benchmark.pedantic(subprocess.check_output, (command,), warmup_rounds=1)
    print(f"\n{source}: {printed.decode().strip()}")
