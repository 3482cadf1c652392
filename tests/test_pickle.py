"""Pickles: lossless, portable, and readable for good."""

import pickle
import re
from pathlib import Path

import numpy as np
import pytest

import tilequant as tq
from support import EVERY_FORMAT, assert_same, columns_for, contents, quantized, run_python, weights

STORED = Path(__file__).parent / "pickles"


def reloaded(thing):
    return pickle.loads(pickle.dumps(thing))


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_round_trip(name):
    assert reloaded(EVERY_FORMAT[name]) == EVERY_FORMAT[name]
    for shape in [(2, 5, 75), (75,), (0, 75), (3, 0)]:
        w = quantized(name, *shape[:-1], columns_for(name, shape[-1]))
        again = reloaded(w)
        assert (again.fact, repr(again), contents(again)) == (w.fact, repr(w), contents(w))
        assert_same(reloaded(w.T).dequantize(), w.dequantize().T)


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_pickles_stay_packed(name):
    w = quantized(name, 64, 1536)
    assert len(pickle.dumps(w)) < 1.02 * w.nbytes + 1000


def test_joined_tensor_scales_survive():
    w = tq.concatenate([tq.quantize(weights(2, 32) * size, "nvfp4") for size in (1, 50)])
    assert_same(reloaded(w).dequantize(), w.dequantize())


def test_special_codes_and_scales_survive():
    w = tq.from_parts("mxfp8", [[0x7F, 0x80], [1, 2]], np.uint8([[0], [255]]))
    assert contents(reloaded(w)) == contents(w)


def test_a_later_version_asks_for_an_upgrade():
    restore, (version, *rest) = quantized("q4_0", 32).__reduce__()
    with pytest.raises(ValueError, match="Upgrade"):
        restore(version + 1, *rest)


CODES = np.arange(2 * 32).reshape(2, 32)
SCALES = np.float32([[0.5], [2]])
E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
# Users hold such files, so these are never written again.
VERSION_1 = {
    "interleaved": ("q4_0", (CODES % 16 - 8) * SCALES),
    "signed-transposed": ("int4", ((CODES % 16 - 8) * SCALES).T),
    "two-levels": ("nvfp4", E2M1[CODES % 16] * SCALES * 3),
    "zero-point": ("u3-zero", (CODES % 8 - [[1], [5]]) * SCALES),
    "codebook": ("u1-codebook", (CODES % 2 * 2 - 1) * SCALES),
    "tile": ("fp8_block", CODES % 8 * 2.0**-9 * 4),
}


@pytest.mark.parametrize("kind", VERSION_1)
def test_version_1_still_opens(kind):
    name, values = VERSION_1[kind]
    w = pickle.loads((STORED / f"v1-{kind}.pickle").read_bytes())
    assert w.format == EVERY_FORMAT[name]
    assert_same(w.dequantize(), values)


@pytest.mark.parametrize(
    ("module", "one"),
    [
        ("tilequant.parts", tq.Parts),
        ("tilequant.format", tq.Format),
        ("tilequant.product", tq.matmul),
        ("tilequant.encoding", tq.quantize),
        ("tilequant.facts", tq.layout.BlockQuantFact),
        ("tilequant.panels", tq.layout.PackedFormat),
        ("tilequant_kernels.layout.packing", tq.layout.Packing),
    ],
)
def test_public_names_unpickle_from_their_former_modules(module, one):
    stored = f"c{module}\n{one.__name__}\n.".encode()
    assert pickle.loads(stored) is one


def test_new_pickles_name_only_the_stable_module():
    for one in tq.quantize(np.ones(32), "q4_0"), tq.FORMATS["q4_0"]:
        assert re.findall(rb"tilequant[\w.]*", pickle.dumps(one, 2)) == [b"tilequant.pickling"]


def test_plans_of_version_1_still_open():
    on_cpu, on_gpu = pickle.loads((STORED / "v1-plans.pickle").read_bytes())
    assert (on_cpu.isa, on_cpu.kernel, on_cpu.decode) == ("avx2", "fused", "unsigned")
    assert str(reloaded(on_gpu)).startswith("wgmma kernel on cuda (sm_90)")
    assert on_gpu.partitioning.space.size(tq.layout.M) == 512


def test_a_stored_plan_opens_before_tilequant_is_imported():
    path = str(STORED / "v1-plans.pickle")
    assert run_python(f"import pickle; print(pickle.load(open({path!r}, 'rb'))[0].isa)") == "avx2"
