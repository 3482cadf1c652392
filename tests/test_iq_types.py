"""GGML's IQ1 to IQ3, which are read but not encoded. test_ggml.py decodes their random bytes."""

import gguf
import numpy as np
import pytest

import tilequant as tq
from support import IQ_TYPES, assert_close, assert_same, gaussian, quantized, run_python
from tilequant.cli import main

each_type = pytest.mark.parametrize("name", IQ_TYPES)


def their_values(w):
    blocks = np.frombuffer(w.tobytes(), np.uint8).reshape(len(w), -1)
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[w.format.name.upper()])


@each_type
def test_slices_and_joins_move_whole_blocks(name):
    w = quantized(name, 37, 768)
    blocks = np.frombuffer(w.tobytes(), np.uint8).reshape(37, 3, -1)
    assert w[30:2:-3].tobytes() == blocks[30:2:-3].tobytes()
    assert w[:, 256:].tobytes() == blocks[:, 1:].tobytes()
    assert tq.concatenate([w[:5], w[5:]]).tobytes() == blocks.tobytes()
    assert tq.concatenate([w[:, :512], w[:, 512:]], axis=1).tobytes() == blocks.tobytes()
    with pytest.raises(ValueError, match="256"):
        w[:, 32:]


def test_a_product_across_the_blocks():
    w, grad = quantized("iq1_s", 37, 512), gaussian(5, 37)
    assert_close(grad @ w, grad.astype(float) @ their_values(w))


@each_type
def test_from_parts_stores_what_it_was_given_or_refuses(name):
    (codes, scales, *_), random = quantized(name, 2, 512).parts(), np.random.default_rng(0)
    refusals = 0
    for _ in range(60):
        changed, row, column = codes.copy(), random.integers(2), random.integers(512)
        changed[row, column] ^= random.integers(1, len(tq.FORMATS[name].codebook), dtype=np.uint8)
        try:
            w = tq.from_parts(name, changed, scales)
        except ValueError as error:
            assert f"from_parts: {name} cannot hold the codes" in str(error)
            assert f"from column {column // 8 * 8}:" in str(error)
            refusals += 1
        else:
            assert_same(their_values(w), w.dequantize())
            assert_same(w.parts().codes, changed)
    assert 0 < refusals < 60


@pytest.mark.parametrize("wrong", [1.0, 0.25, -0.5, 16.5, np.nan])
def test_a_sub_scale_that_cannot_be_stored_is_refused(wrong):
    codes, (sub_scales, scales), *_ = quantized("iq3_s", 1, 256).parts()
    sub_scales[0, 3] = wrong
    with pytest.raises(ValueError, match=rf"scales\[0\] must be 0.5 to 15.5 .* holds {wrong}"):
        tq.from_parts("iq3_s", codes, (sub_scales, scales))


def test_iq1_s_refuses_a_sub_scale_whose_sign_the_codes_do_not_share():
    codes, (sub_scales, scales), *_ = quantized("iq1_s", 1, 256).parts()
    with pytest.raises(ValueError, match="not on its grid"):
        tq.from_parts("iq1_s", codes, (-sub_scales, scales))


@each_type
@pytest.mark.parametrize("method", [None, "up", "search"])
def test_quantize_names_a_format_to_use_instead(name, method):
    other = "q3_k" if name.startswith("iq3") else "q2_k"
    with pytest.raises(ValueError, match=f"{name} can be loaded.* no encoder.* Use {other} "):
        tq.quantize(gaussian(2, 256), name, method=method)


def test_a_model_is_refused_before_any_layer_is_replaced():
    torch = pytest.importorskip("torch")
    from tilequant.torch import quantize_

    model = torch.nn.Sequential(torch.nn.Linear(64, 4), torch.nn.Linear(256, 4))
    with pytest.raises(ValueError, match="no encoder"):
        quantize_(model, "iq2_xs")
    assert [type(layer) for layer in model] == [torch.nn.Linear] * 2


@pytest.mark.parametrize(
    "command",
    [
        "quantize no.gguf out.gguf --format",
        "compare no.gguf --formats q4_0",
        "bench --formats q4_0",
    ],
)
def test_the_commands_refuse_before_any_work(capsys, command):
    assert main([*command.split(), "iq3_s"]) == 1
    printed = capsys.readouterr()
    assert "Use q3_k" in printed.err
    assert len((printed.out + printed.err).splitlines()) == 1


def test_the_command_requantizes_them(tmp_path):
    w, path = quantized("iq2_xxs", 4, 256), str(tmp_path / "a.safetensors")
    tq.save(path, {"w": w})
    assert main(["quantize", path, path, "--format", "q8_0"]) == 0
    assert tq.load(path)["w"].tobytes() == tq.quantize(their_values(w), "q8_0").tobytes()


def test_the_grids_are_imported_only_to_read_blocks():
    assert run_python("import sys, tilequant; print('gguf' in sys.modules)") == "False"
