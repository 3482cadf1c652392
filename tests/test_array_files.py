"""`tilequant inspect` and `tilequant compare` on .npy and .npz files."""

import json
import os

import numpy as np
import pytest

import tilequant as tq
from small_numbers import COMPILED
from support import relative_error, weights
from tilequant.cli import main
from tilequant.commands import compare, timing
from tilequant.commands.array_files import load_any


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.setattr(timing, "SECONDS", 0)
    monkeypatch.setattr(compare, "rest_after_blas", lambda: None)

    def run(*arguments, status=0):
        assert main([*map(str, arguments), "--json"]) == status
        printed, errors = capsys.readouterr()
        return errors.splitlines()[-1] if status else json.loads(printed)

    return run


def test_a_npy_file_is_mapped_and_listed(run, tmp_path):
    np.save(path := tmp_path / "index.npy", weights(3, 5, 64))
    assert isinstance(load_any(str(path))["index"], np.memmap)
    (tensor,) = run("inspect", path)["tensors"]
    assert (tensor["name"], tensor["format"], tensor["shape"]) == ("index", "float32", [3, 5, 64])
    assert tensor["nbytes"] == 3 * 5 * 64 * 4


def test_compare_samples_the_whole_of_a_long_array(run, tmp_path, monkeypatch):
    monkeypatch.setattr(compare, "SAMPLE_VALUES", 512 * 128)
    x = np.vstack([np.ones((2048, 128), np.float32), 50 * weights(2048, 128)])
    np.save(path := tmp_path / "sorted.npy", x)
    (found,) = run("compare", path, "--formats", "tq.Format('q4s', 32, 'f16')")["formats"]
    w = tq.quantize(x, tq.Format("q4s", 32, "f16"))
    assert found["error"] == pytest.approx(relative_error(w.dequantize(), x), rel=0.1)


@pytest.mark.parametrize("stored", [np.asarray, np.asfortranarray, lambda x: x.astype(">f8")])
def test_compare_takes_an_array_of_any_name_and_custom_formats(run, tmp_path, stored):
    x, formats = weights(40, 128), [tq.FORMATS["q4_0"], COMPILED["q3s"]]
    np.save(path := tmp_path / "normalized.npy", stored(x))
    found = run("compare", path, "--formats", *formats)["formats"]
    for result, w in zip(found, (tq.quantize(x, one) for one in formats), strict=True):
        assert (result["format"], result["nbytes"]) == (w.format.name, w.nbytes)
        assert result["error"] == pytest.approx(relative_error(w.dequantize(), x))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_archive_gives_its_float_matrices(run, tmp_path, save):
    arrays = {"a": weights(8, 64), "scaled": weights(4, 32), "ids": np.eye(32, dtype=int), "t": 0.5}
    save(path := tmp_path / "data.npz", **arrays)
    listed = {one["name"]: one["shape"] for one in run("inspect", path)["tensors"]}
    assert listed == {name: list(np.shape(array)) for name, array in arrays.items()}
    assert run("compare", path, "--formats", "q4_0")["sampled"] == ["a", "scaled"]
    assert run("compare", path, "--formats", "q4_0", "--exclude", "a")["sampled"] == ["scaled"]


def test_a_stochastic_comparison_repeats(run, tmp_path):
    np.save(path := tmp_path / "x.npy", x := weights(8, 128))
    (result,) = run("compare", path, "--formats", "int4", "--method", "stochastic")["formats"]
    w = tq.quantize(x, "int4", method="stochastic", rng=0)
    assert result["error"] == pytest.approx(relative_error(w.dequantize(), x))


def test_objects_are_never_unpickled(run, tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    objects = np.array([[Marker()]])
    np.save(tmp_path / "x.npy", objects)
    np.savez(tmp_path / "x.npz", objects=objects, floats=weights(4, 32))
    assert "objects" in run("inspect", tmp_path / "x.npy", status=1)
    assert run("inspect", tmp_path / "x.npz")["tensors"][0]["format"] == "unreadable"
    assert run("compare", tmp_path / "x.npz", "--formats", "q4_0")["sampled"] == ["floats"]
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize("kept", [0, 4, 20, 200])
@pytest.mark.parametrize(("name", "save"), [("x.npy", np.save), ("x.npz", np.savez)])
def test_a_file_that_is_cut_short_gets_one_line(run, tmp_path, name, save, kept):
    save(path := tmp_path / name, weights(4, 32))
    path.write_bytes(path.read_bytes()[:kept])
    assert run("inspect", path, status=1).startswith(f"tilequant: {path}: ")


@pytest.mark.parametrize(
    ("format", "message"),
    [
        ("q4_0", "floats with two axes or more"),
        ("int3", "Format('q3f', 128, 'f16') makes it"),
        ("Format('q9s', 32, 'f16')", "not a value type"),
        ("Format('q3s', 32)", "missing 1 required"),
        ("Format(q3s, 32, f16)", "Give literals"),
        ("Format('q3s', 32, 'f16'", "Give literals"),
    ],
)
def test_compare_says_what_it_cannot_take(run, tmp_path, format, message):
    np.save(path := tmp_path / "x.npy", weights(64))
    assert message in run("compare", path, "--formats", format, status=1)
