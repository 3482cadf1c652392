"""llama.cpp runs what `tilequant quantize` writes. conda-forge has a build to put on the PATH."""

import shutil
import subprocess

import gguf
import numpy as np
import pytest

import tilequant as tq
import tiny_models
from support import relative_error, weights
from tilequant.cli import main
from tilequant.files.llama_cpp import FILE_TYPES, SCALED_ARCHITECTURES

pytestmark = pytest.mark.skipif(not shutil.which("llama-debug"), reason="needs llama.cpp")

FORMATS = [*sorted(FILE_TYPES.keys() - {"q2_0"}), "mxfp4", "nvfp4"]  # build 9222 has no q2_0
MODELS = {
    "llama": tiny_models.dense,
    "qwen2": lambda: tiny_models.dense("qwen2"),  # whose scales are read, and may be ignored
    "qwen3": lambda: tiny_models.dense("qwen3"),
    "mixtral": tiny_models.mixture,
    "qwen3moe": lambda: tiny_models.mixture("qwen3moe"),
    "scaled experts": lambda: tiny_models.mixture(has_scale=True),
    "latent attention": tiny_models.latent_attention,
    "mamba": tiny_models.mamba,
}
# llama.cpp rounds the activations to 8 bits. A scale that is lost gives an error of 1, or NaN.
TOLERANCE = 0.04


def run(*command):
    ran = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=120)
    assert ran.returncode == 0, ran.stderr[-2000:].decode(errors="replace")


def saved(path, model):
    tq.save(path, model[0], metadata=model[1])
    return path


def quantized_file(source, format, *options):
    target = source.with_stem(f"{source.stem}-{format}")
    assert main(["quantize", str(source), str(target), "--format", format, *options]) == 0
    return target


def logits_of(path):
    saving = "--save-logits", "--logits-output-dir", path.parent
    run("llama-debug", "-m", path, "-p", "abc", "-t", "1", "--no-warmup", *saving)
    return np.fromfile(path.with_name(f"llamacpp-{path.stem}.bin"), np.float32)


def assert_it_computes_with_our_values(path):
    model = tq.load(path)
    decoded = {name: np.asarray(tensor) for name, tensor in model.items()}
    floats = saved(path.with_stem("decoded"), (decoded, model.metadata))
    assert relative_error(logits_of(path), logits_of(floats)) < TOLERANCE


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("format", FORMATS)
def test_each_format_in_a_requantized_file(tmp_path, format, is_tied):
    model = tiny_models.dense(inner=96, is_tied=is_tied)  # so that one matrix needs a fallback
    path = quantized_file(quantized_file(saved(tmp_path / "m.gguf", model), "q8_0"), format)
    assert not isinstance(tq.load(path)["blk.0.ffn_down.weight"], np.ndarray)
    assert_it_computes_with_our_values(path)


@pytest.mark.filterwarnings("ignore:load.*ffn_down_exps.scale")
@pytest.mark.parametrize("format", ["q8_0", "nvfp4"])
@pytest.mark.parametrize("name", MODELS)
def test_each_kind_of_model(tmp_path, name, format):
    source = saved(tmp_path / "m.gguf", MODELS[name]())
    path = quantized_file(source, format)
    assert_it_computes_with_our_values(path)
    assert relative_error(logits_of(path), logits_of(source)) < (0.3 if format == "nvfp4" else 0.04)


def test_every_architecture_that_gets_tensor_scales_is_run():
    assert set(SCALED_ARCHITECTURES) <= MODELS.keys()


@pytest.mark.parametrize("format", ["q8_0", "nvfp4"])
def test_a_vision_projector(tmp_path, format):
    text = saved(tmp_path / "text.gguf", tiny_models.dense())
    path = quantized_file(saved(tmp_path / "mmproj.gguf", tiny_models.projector()), format)
    assert sum(isinstance(tensor, tq.QuantizedTensor) for tensor in tq.load(path).values()) == 6
    (image := tmp_path / "image.ppm").write_bytes(b"P6 8 8 255\n" + bytes(range(192)))
    prompt = "--image", image, "-p", "a", "--chat-template", "gemma"
    run("llama-mtmd-cli", "-m", text, "--mmproj", path, *prompt, "-n", "2", "-t", "1")


@pytest.mark.filterwarnings("ignore:load.*may change the weights")
def test_all_that_llama_quantize_leaves_is_left(tmp_path):
    tensors, metadata = tiny_models.dense()
    stems = {name.format(bid=0) for name in gguf.TENSOR_NAMES.values()}
    names = [stem + suffix for stem in sorted(stems) for suffix in (".weight", "")]
    tensors = {name: weights(2, 32) for name in names} | {"row.weight": weights(1, 1, 32)} | tensors
    source, theirs = saved(tmp_path / "m.gguf", (tensors, metadata)), tmp_path / "theirs.gguf"
    run("llama-quantize", "--pure", source, theirs, "q8_0", "1")
    left, ours = (
        {name for name, tensor in tq.load(path).items() if isinstance(tensor, np.ndarray)}
        for path in (theirs, quantized_file(source, "q8_0"))
    )
    assert {"v.patch_embd.weight", "blk.0.laurel_l.weight", "row.weight"} < left <= ours
    assert len(ours) < len(tensors) - 150
