import json
from pathlib import Path

import numpy as np
import pytest

import tilequant as tq
from support import BF16, CHECKPOINTS, assert_same, contents, quantized, relative_error, weights
from tilequant.cli import main
from tilequant.commands import timing


def test_info_names_the_processor_and_the_formats(capsys):
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    assert tq.devices()[0].isa in printed
    assert all(name in printed for name in tq.FORMATS)


def test_bench_gives_size_error_and_speed_after_showing_progress(capsys, monkeypatch):
    monkeypatch.setattr(timing, "SECONDS", 0)
    assert main(["bench", "--formats", "Q4_0", "--shape", "512", "1024"]) == 0
    printed, progress = capsys.readouterr()
    assert "compiling" in progress
    rows = [line.split() for line in printed.splitlines() if line.split()[:1] == ["q4_0"]]
    assert [row[1:3] for row in rows] == [["float32", "0.3"], ["int8", "0.3"]]
    assert all(7 < float(row[3].rstrip("%")) < 10 and row[4].endswith("x") for row in rows)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--formats", "[bold]q9[/]"], "no format is named '[bold]q9[/]'"),
        (["--shape", "8", "40"], "multiple of 32"),
        (["--shape", "0", "32"], "must be positive"),
        (["--threads", "0"], "but got 0"),
    ],
)
def test_bad_options_get_one_plain_line(capsys, arguments, message):
    assert main(["bench", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


HOSTILE = "[bold red]x[/] \x1b]0;title\x07\x9b2J\n$a_$.weight"


@pytest.fixture
def model(tmp_path):
    tensors = {
        "wide.weight": weights(40, 256).astype(BF16),
        "narrow.weight": weights(8, 96),
        "odd.weight": weights(8, 40),
        "packed.weight": quantized("q8_0", 700, 256),
        "norm.weight": weights(256),
        "blk.0.ffn_gate_inp.weight": weights(4, 256),
        HOSTILE: weights(2, 256),
    }
    metadata = {"general.architecture": "mine", "tokens": ["t"] * 99, HOSTILE: [HOSTILE]}
    tq.save(tmp_path / "in.gguf", tensors, metadata=metadata | {"nan": float("nan")})
    return str(tmp_path / "in.gguf")


def json_from(capsys, *arguments):
    assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)


def is_plain(text):
    return text.replace("\n", "").isprintable()


def test_inspect(capsys, model):
    found = json_from(capsys, "inspect", model)
    packed = {"format": "q8_0", "shape": [700, 256], "bits_per_weight": 8.5}
    assert packed.items() <= found["tensors"][3].items()
    assert found["total"]["nbytes"] == sum(tensor.nbytes for tensor in tq.load(model).values())
    assert found["tensors"][-1]["name"] == HOSTILE
    assert found["metadata"]["tokens"] == ["t"] * 99
    assert main(["inspect", model]) == 0
    printed = capsys.readouterr().out
    assert is_plain(printed) and "[bold red]x[/] \\x1b]0;" in printed
    assert "packed.weight q8_0 700 x 256 8.50 185.9 KiB" in " ".join(printed.split())


def test_quantize_falls_back_and_keeps_the_rest(capsys, model):
    before = tq.load(model)
    found = json_from(capsys, "quantize", model, model, "--format", "Q4_K", "--exclude", "[[]bold*")
    formats = [tensor["format"] for tensor in found["tensors"]]
    assert formats == ["q4_k", "q5_0", "float32", "q4_k", "float32", "float32", "float32"]
    assert list(found["notes"]) == ["narrow.weight", "odd.weight", "blk.0.ffn_gate_inp.weight"]
    after = tq.load(model)
    for name, format in zip(before, formats, strict=True):
        values = np.asarray(before[name])
        assert_same(after[name], values if format == "float32" else tq.quantize(values, format))
    assert (after.metadata["tokens"], after.metadata["general.file_type"]) == (["t"] * 99, 14)


def test_quantize_leaves_routers_under_hugging_faces_names(capsys, tmp_path):
    names = ["0.mlp.gate.weight", "0.mlp.gate_proj.weight", "0.mlp.router.weight"]
    tq.save(path := tmp_path / "a.safetensors", dict.fromkeys(names, weights(4, 64)))
    found = json_from(capsys, "quantize", path, path, "--format", "q4_0")
    assert sorted(found["notes"]) == names[::2]


@pytest.mark.parametrize(("source", "format"), [("gptq-v1-4bit", "nvfp4"), ("fp8-tiles", "int4")])
def test_quantize_reads_a_models_folder(capsys, tmp_path, source, format):
    folder, target = CHECKPOINTS / "vectors" / source, tmp_path / "out.safetensors"
    assert main(["quantize", str(folder), str(target), "--format", format, "--include", "l*"]) == 0
    assert format in capsys.readouterr().out
    expected = tq.quantize(tq.load(folder)["layer.weight"].dequantize(), format)
    assert contents(tq.load(target)["layer.weight"]) == contents(expected)


def test_quantize_never_writes_over_one_shard(capsys, tmp_path):
    paths = [tmp_path / f"m-0000{number}-of-00002.safetensors" for number in (1, 2)]
    for path in paths:
        tq.save(path, {path.stem: weights(2, 32)})
    assert main(["quantize", str(paths[0]), str(paths[0]), "--format", "q8_0"]) == 1
    assert "several shards" in capsys.readouterr().err
    assert [tensor.dtype for tensor in tq.load(tmp_path).values()] == ["float32"] * 2


def test_quantize_spares_the_parts_of_an_unknown_layout(capsys, tmp_path):
    tq.save(path := tmp_path / "a.safetensors", {"l.zero": weights(4, 64), "w": weights(4, 64)})
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "hqq"}}')
    command = ["quantize", str(path), str(path), "--format", "q4_0"]
    assert main(command) == 1
    assert "'hqq'" in capsys.readouterr().err
    assert main([*command, "--include", "w"]) == 0
    assert tq.load(path)["l.zero"].dtype == np.float32


def test_quantize_does_not_guess_past_a_broken_config(capsys, tmp_path):
    tq.save(path := tmp_path / "a.safetensors", {"l.zero": weights(4, 64)})
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "hqq"},}')
    before = path.read_bytes()
    assert main(["quantize", str(path), str(path), "--format", "q4_0"]) == 1
    assert "config.json" in capsys.readouterr().err
    assert path.read_bytes() == before


def test_quantize_claims_no_work_that_it_did_not_do(capsys, model):
    found = json_from(capsys, "quantize", model, model, "--format", "q8_0", "--include", "[op]*")
    assert "already q8_0" in found["notes"]["packed.weight"]
    assert "general.file_type" not in tq.load(model).metadata


def paths_in(found, path):
    if isinstance(found, list) and found:
        return {leaf for item in found for leaf in paths_in(item, path)}
    if not isinstance(found, dict) or path.endswith(("metadata", "notes", "speed", "versions")):
        return {path}
    if path in ("inspect.formats", "quantize.formats"):  # by the formats' names
        return paths_in(list(found.values()), f"{path}.*")
    return {leaf for key in found for leaf in paths_in(found[key], f"{path}.{key}")}


def test_the_json_keys_are_as_pinned(capsys, monkeypatch, model):
    """Scripts depend on the lines of json_keys.txt. Add to them; never change or remove one."""
    monkeypatch.setattr(timing, "SECONDS", 0)
    commands = [
        ["info"],
        ["bench", "--formats", "q4_0", "--shape", 32, 32],
        ["inspect", model],
        ["compare", model, "--formats", "q4_0"],
        ["quantize", model, model, "--format", "q4_0"],
    ]
    found = {path for one in commands for path in paths_in(json_from(capsys, *one), one[0])}
    pinned = Path(__file__).with_name("json_keys.txt").read_text().splitlines()
    assert found == {path for path in pinned if not path.startswith("evaluate.")}  # it has its own


def test_fp4_goes_into_gguf_only_in_whole_blocks(capsys, model):
    found = json_from(capsys, "quantize", model, model, "--format", "mxfp4")
    assert [tensor["format"] for tensor in found["tensors"][1:3]] == ["mxfp4", "float32"]


def test_compare(capsys, model, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(timing, "SECONDS", 0)
    options = "--formats", "q4_0", "q8_0", "--include", "wide*"
    found = json_from(capsys, "compare", model, *options, "--plot", tmp_path / "a.png")
    values = tq.load(model)["wide.weight"]
    for result in found["formats"]:
        w = tq.quantize(values, result["format"])
        assert result["error"] == pytest.approx(relative_error(w, values), 1e-4)
        assert (result["nbytes"], min(result["speed"].values()) > 0) == (w.nbytes, True)
    assert (tmp_path / "a.png").read_bytes()[1:4] == b"PNG"
    assert main(["compare", model, "--formats", "q4_0"]) == 0
    assert "q4_0" in capsys.readouterr().out


def test_json_from_the_other_commands(capsys, monkeypatch):
    monkeypatch.setattr(timing, "SECONDS", 0)
    assert json_from(capsys, "info")["formats"] == list(tq.FORMATS)
    found = json_from(capsys, "bench", "--formats", "q4_0", "--shape", 32, 32)
    assert [result["x"] for result in found["results"]] == ["float32", "float32", "int8"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["inspect", "missing\x1b[2J.gguf"], "missing\\x1b[2J.gguf: No such file"),
        (["quantize", "in.gguf", "out.gguf", "--format", "int4"], "GGUF has no type for int4"),
        (["quantize", "in.gguf", "out.gguf", "--format", "q8_1"], "Use q8_0"),
        (["quantize", "in.gguf", "out.bin", "--format", "q4_0"], "must end in"),
        (["quantize", "in.gguf", "out.gguf", "--format", "q4_0", "--exclude", "wid"], "'wid'"),
        (["quantize", "in.gguf", "out.gguf", "--format", "q4_0", "--exclude", "*"], "no matrix"),
        (
            ["quantize", "nan.gguf", "out.gguf", "--format", "q4_0"],
            "'bad': quantize: x[0, 0] is nan",
        ),
        (["compare", "in.gguf", "--plot", "no/a.png"], "folder that exists"),
        (["compare", "in.gguf", "--method", "best"], "no method"),
    ],
)
def test_failures_get_one_plain_line(capsys, monkeypatch, tmp_path, model, arguments, message):
    monkeypatch.chdir(tmp_path)
    tq.save("nan.gguf", {"bad": np.full((1, 32), np.nan)})
    assert main(arguments) == 1
    printed, complaint = capsys.readouterr()
    assert (printed, complaint.count("\n"), is_plain(complaint)) == ("", 1, True)
    assert message in complaint
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.gguf", "nan.gguf"]


def test_a_usage_error_is_one_line(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["quantize", "in.gguf"])
    assert capsys.readouterr().err.count("\n") == 1


def test_a_terminal_gets_a_progress_bar_with_plain_names(model, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")  # rich then takes any stream for a terminal
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    assert main(["quantize", model, model, "--format", "q8_0", "--include", "*title*"]) == 0
    drawn = capsys.readouterr().err
    assert "\N{BOX DRAWINGS HEAVY HORIZONTAL}" in drawn
    assert "[bold red]x[/]" in drawn
    assert "\x07" not in drawn
