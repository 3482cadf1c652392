"""Calibration with arrays on a GPU, against the same on the CPU."""

import copy
from pathlib import Path

import numpy as np
import pytest

import tilequant as tq

transformers = pytest.importorskip("transformers", "5.27")
torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

import tiny_transformers as tiny  # noqa: E402
from test_cli import json_from  # noqa: E402
from test_guided_command import CALIBRATE, error_of, folder  # noqa: E402, F401
from test_hessian import inputs, weights  # noqa: E402
from tilequant.torch import quantize_  # noqa: E402

BLOCKS = {"*.[0-9].*": "q4_0"}


def test_weights_and_a_hessian_on_a_gpu_give_the_same_bytes():
    w, hessian = weights(40, 256), np.float32(inputs().T @ inputs())
    ours = tq.quantize(torch.tensor(w).cuda(), "q4_0", hessian=torch.tensor(hessian).cuda())
    assert ours.device == "cuda:0"
    assert ours.tobytes() == tq.quantize(w, "q4_0", hessian=hessian).tobytes()


@pytest.mark.parametrize("home", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("name", "bits"),
    [("LlamaForCausalLM", 16), ("MixtralForCausalLM", None), ("T5ForConditionalGeneration", None)],
)
def test_a_model_stays_where_it_is_and_loses_as_little(name, bits, home):
    expected, ours = map(copy.deepcopy, [original := tiny.tiny(name)] * 2)
    batch = tiny.inputs_for(name)
    quantize_(expected, BLOCKS, calibration=[batch], bits=bits)
    quantize_(
        ours.to(home), BLOCKS, calibration=[{k: v.cuda() for k, v in batch.items()}], bits=bits
    )
    assert {one.device.type for one in (*ours.parameters(), *ours.buffers())} == {home}
    exact = tiny.output_of(original, name)
    errors = [tiny.error_of(tiny.output_of(one.cpu(), name), exact) for one in (ours, expected)]
    assert errors[0] < 1.3 * errors[1]


def test_one_block_visits_at_a_time():
    model, seen = tiny.tiny("LlamaForCausalLM"), set()
    norms = [block.input_layernorm for block in model.model.layers]
    for norm in norms:
        norm.register_forward_hook(lambda *_: seen.add(sum(one.weight.is_cuda for one in norms)))
    quantize_(model, "q4_0", calibration=[tiny.TOKENS.cuda()])
    assert seen == {1}


def test_the_commands(capsys):
    tiny.tiny("LlamaForCausalLM").save_pretrained("base")
    for device in "cpu", "cuda":
        Path(device).mkdir()
        Path(device, "config.json").write_text(Path("base/config.json").read_text())
        files, options = (
            ("base", f"{device}/model.safetensors"),
            ("--device", device, "--bits", "6"),
        )
        json_from(capsys, "quantize", *files, "--format", "q4_0", *CALIBRATE, *options)
    assert error_of("cuda", "base") < 1.3 * error_of("cpu", "base")
    command = "evaluate", "cuda", "--against", "base", "--text", *CALIBRATE[1:], "--device"
    ours, expected = (json_from(capsys, *command, one)["models"][0] for one in ("cuda", "cpu"))
    assert ours["kl"] == pytest.approx(expected["kl"], rel=0.05)
