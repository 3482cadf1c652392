"""`load(..., device="cuda")`: the GPU repacks a file's bytes, to what the CPU would hold."""

import pickle

import gguf
import numpy as np
import pytest

import packed_files
import tilequant as tq
from gpu_support import ALL_FORMATS, gaussian, ragged_columns, same_parts
from support import CHECKPOINTS, assert_same, quantized_like
from tilequant.files.gguf_tensors import TYPES

pytestmark = pytest.mark.portable

SIMULATED_FORMATS = ["q5_0", "q4_k", "tq1_0", "iq2_xxs", "nvfp4", "u3 book", "fp8_block"]
VECTORS = sorted(path.name for path in (CHECKPOINTS / "vectors").iterdir())


@pytest.fixture
def load(monkeypatch):
    """Reads every tensor of a file onto the GPU, while no matrix can be made on the CPU."""

    def load(path):
        with monkeypatch.context() as patch:
            patch.delattr("tilequant_kernels.cpu.storage.matrix.HostMatrix")
            return dict(tq.load(path, device="cuda"))

    return load


@pytest.mark.parametrize(
    "format",
    [
        pytest.param(format, id=name, marks=[pytest.mark.gpu] * (name not in SIMULATED_FORMATS))
        for name, format in ALL_FORMATS.items()
    ],
)
def test_our_own_files(tmp_path, load, format):
    host = quantized_like(gaussian(3, ragged_columns(format, 75)), format)
    tq.save(tmp_path / "w.safetensors", {"w": host, "norm": np.ones(3)})
    model = load(tmp_path / "w.safetensors")
    assert model["w"].device == "cuda:0"
    assert same_parts(model["w"], host)
    assert_same(model["norm"], np.ones(3))


@pytest.mark.parametrize(
    ("write", "options"),
    [
        (packed_files.gptq, {"is_symmetric": True, "is_scattered": True}),
        (packed_files.awq, {}),
    ],
)
def test_column_major_layers(tmp_path, load, write, options):
    path, weights = write(tmp_path, (8, 96), group=32, **options)
    assert_same(np.asarray(load(path)["layer.weight"]), weights())


def test_gguf_nvfp4_with_a_tensor_scale_and_empty_tensors(tmp_path, load):
    host = tq.quantize(gaussian(2, 64), "nvfp4")
    tensors = {"w": host, "no rows": tq.quantize(gaussian(0, 32), "q4_0")}
    tq.save(tmp_path / "w.gguf", tensors | {"no columns": tq.quantize(gaussian(2, 0), "q4_0")})
    model = load(tmp_path / "w.gguf")
    assert same_parts(model["w"], host)
    assert [np.asarray(model[name]).shape for name in ("no rows", "no columns")] == [
        (0, 32),
        (2, 0),
    ]


def test_a_pickled_checkpoint_keeps_its_device(tmp_path):
    tq.save(tmp_path / "w.gguf", {"w": tq.quantize(gaussian(1, 32), "q4_0")})
    model = pickle.loads(pickle.dumps(tq.load(tmp_path / "w.gguf", device="cuda")))
    assert model["w"].device == "cuda:0"


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["q4_0", "q6_k", "iq3_s"])
def test_many_bands_against_gguf(tmp_path, load, name):
    host = quantized_like(gaussian(3001, 21 * 256), tq.FORMATS[name])
    tq.save(tmp_path / "w.gguf", {"w": host})
    kind = gguf.GGMLQuantizationType(next(number for number in TYPES if TYPES[number] == name))
    expected = gguf.dequantize(np.frombuffer(host.tobytes(), np.uint8).reshape(3001, -1), kind)
    assert_same(load(tmp_path / "w.gguf")["w"].dequantize().copy_to_host(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("write", [packed_files.gptq, packed_files.awq])
def test_many_bands_of_column_major_layers(tmp_path, load, write):
    path, weights = write(tmp_path, (4104, 4224))
    assert_same(load(path)["layer.weight"].dequantize().copy_to_host(), weights())


@pytest.mark.gpu
def test_rows_longer_than_the_pinned_memory(tmp_path, load):
    codes = np.random.default_rng(0).integers(-127, 128, (2, (32 << 20) + 100), np.int8)
    tq.save(tmp_path / "w.safetensors", {"w": tq.from_parts("int8", codes, np.float32([1, 2]))})
    assert (load(tmp_path / "w.safetensors")["w"].parts().codes == codes).all()


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:load")
@pytest.mark.parametrize("name", VECTORS)
def test_what_each_library_wrote(load, name):
    path = CHECKPOINTS / "vectors" / name / "model.safetensors"
    on_gpu, on_cpu = load(path), tq.load(path)
    packed = [key for key in on_cpu if isinstance(on_cpu[key], tq.QuantizedTensor)]
    assert packed
    for key in packed:
        assert on_gpu[key].device == "cuda:0"
        assert_same(np.asarray(on_gpu[key]), on_cpu[key].dequantize())
