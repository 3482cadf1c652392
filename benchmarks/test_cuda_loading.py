"""From a file in the page cache to a GPU, beside the driver's upload of the same mapped bytes."""

import functools

import gguf
import numpy as np
import pytest

import tilequant as tq
from racing import seconds_of
from stored_weights import NAME, WRITERS, check, repeated

torch = pytest.importorskip("torch")
pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU"),
    pytest.mark.filterwarnings("ignore:The given NumPy array is not writable"),
]

ROUNDS = 5
LLAMA_8B_BLOCK = [(4096, 4096), (1024, 4096), (14336, 4096)] * 2 + [(4096, 14336)]
BLOCKS = 8


def race(benchmark, record, label, path, load):
    """Best times, in alternating turns. Each turn opens the file anew."""

    def upload():
        torch.from_numpy(np.memmap(path, mode="r")).cuda()
        torch.cuda.synchronize()

    plain, ours = np.min([(seconds_of(upload), seconds_of(load)) for _ in range(ROUNDS)], axis=0)
    nbytes = path.stat().st_size
    group = f"loading {label}, {nbytes / 1e6:.0f} MB"
    record(group, "upload dense", plain, nbytes=nbytes)
    record(group, f"tilequant load at {nbytes / ours / 1e9:.1f} GB/s", ours)
    loaded = benchmark.pedantic(load)
    path.unlink()
    return loaded


@pytest.mark.parametrize(
    "packing",
    ["gguf-q4_0", "gguf-q6_k", "gguf-iq2_xs", "safetensors-nf4", "gptq-4-zeros", "awq-4"],
)
def test_one_layer(benchmark, record, tmp_path, shape, packing):
    path, weights = WRITERS[packing](tmp_path, shape)
    w = race(benchmark, record, packing, path, lambda: tq.load(path, device="cuda")[NAME])
    check(w, weights)


@pytest.mark.parametrize("name", ["q4_k"])
def test_a_quarter_of_an_8b_model(benchmark, record, tmp_path, name):
    """It is far larger than the processor's caches."""

    @functools.cache
    def blocks_of(shape):
        w, weights = repeated(name, shape)
        return np.frombuffer(w.tobytes(), np.uint8).reshape(shape[0], -1), weights

    writer, shapes = gguf.GGUFWriter(path := tmp_path / "w.gguf", "llama"), LLAMA_8B_BLOCK * BLOCKS
    for number, shape in enumerate(shapes):
        kind = gguf.GGMLQuantizationType[name.upper()]
        writer.add_tensor(str(number), blocks_of(shape)[0], raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    label = f"{len(shapes)} tensors of {name}"
    model = race(benchmark, record, label, path, lambda: dict(tq.load(path, device="cuda")))
    for w, shape in zip(model.values(), shapes, strict=True):
        check(w, blocks_of(shape)[1])
