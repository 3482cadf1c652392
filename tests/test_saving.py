"""`save`: our safetensors layout, streaming, and never losing the old file."""

import json
import pickle
import signal
import sys
import weakref
from collections.abc import Mapping

import ml_dtypes
import numpy as np
import pytest
from safetensors import deserialize
from safetensors.numpy import load_file, save_file

import tilequant as tq
from support import (
    CHECKPOINTS,
    EVERY_FORMAT,
    STRIDES,
    assert_same,
    columns_for,
    contents,
    gaussian,
    quantized,
    run_python,
    start_python,
)

each_container = pytest.mark.parametrize("file", ["a.gguf", "a.safetensors"])


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_every_format_round_trips(tmp_path, name):
    shapes = (2, 5, 75), (75,), (0, 75), (3, 0), (300, 1000)
    tensors = {str(at): quantized(name, *at[:-1], columns_for(name, at[-1])) for at in shapes}
    tq.save(path := tmp_path / "a.safetensors", {**tensors, "view": tensors["(2, 5, 75)"].mT})
    assert len(deserialize(path.read_bytes())) >= 12  # its own library accepts it
    model = tq.load(path)
    for key, w in tensors.items():
        assert (model[key].fact, contents(model[key])) == (w.fact, contents(w))
    assert_same(model["view"].dequantize(), tensors["(2, 5, 75)"].dequantize().mT)
    assert path.stat().st_size < 1.06 * sum(w.nbytes for w in model.values()) + 5000


def test_the_layout_is_as_documented(tmp_path):
    format = tq.Format("u3", 16, "f16", zero_point=True)
    w = tq.from_parts(format, [[1, 2, 7]], [[0.5]], zeros=[[4]])
    tq.save(tmp_path / "a.safetensors", {"w": w})
    arrays = load_file(tmp_path / "a.safetensors")
    assert arrays["w"].tolist() == [[[0b11_010_001, 0b1]]]
    assert (arrays["w.scales"].tolist(), arrays["w.zeros"].tolist()) == ([[0.5]], [[4]])
    described = json.loads(arrays["w.tilequant"].tobytes())
    assert (described["version"], described["shape"]) == (2, [1, 3])

    later = json.dumps(described | {"version": 3}).encode()
    save_file(arrays | {"w.tilequant": np.frombuffer(later, np.uint8)}, tmp_path / "b.safetensors")
    with pytest.raises(ValueError, match=r"version 3, not 1 to 2\. Upgrade"):
        tq.load(tmp_path / "b.safetensors")["w"]


CODES, SCALES = np.arange(2 * 32).reshape(2, 32), np.float32([[0.5], [2]])
E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
# Users hold such files, so these are never written again.
STORED = {
    "interleaved": ("q4_0", (CODES % 16 - 8) * SCALES),
    "signed-transposed": ("int4", ((CODES % 16 - 8) * SCALES).T),
    "two-levels": ("nvfp4", E2M1[CODES % 16] * SCALES * [[3], [5]]),
    "powers": ("mxfp4", E2M1[CODES % 16] * SCALES),
    "zero-point": ("u3-zero", (CODES % 8 - [[1], [5]]) * SCALES),
    "offset": ("u4-offset", CODES % 16 * SCALES + [[-1], [3]]),
    "codebook": ("u1-codebook", (CODES % 2 * 2 - 1) * SCALES),
    "tile": ("fp8_block", CODES % 8 * 2.0**-9 * 4),
    "reordered": ("int4", np.roll((CODES % 16 - 8) * SCALES, 3, 1)),
}


@pytest.mark.parametrize("version", [1, 2])
def test_every_version_still_opens(version):
    model = tq.load(CHECKPOINTS / f"version-{version}.safetensors")
    assert model.keys() == STORED.keys()
    assert model.metadata == {"text": "é", "numbers": [1, 2.5]}
    for key, (name, values) in STORED.items():
        assert model[key].format == EVERY_FORMAT[name]
        assert_same(model[key].dequantize(), values)


@pytest.mark.parametrize("suffix", [".gguf", ".safetensors"])
def test_a_whole_model_is_not_saved_over_one_of_its_shards(tmp_path, suffix):
    tq.save(path := tmp_path / f"m{suffix}", {"w": np.ones(2, "f")})
    with pytest.raises(ValueError, match="several shards"):
        tq.save(tmp_path / f"m-00001-of-00002{suffix}", tq.load(path))


@pytest.mark.parametrize("stale", [{"w": "gone"}, {"renamed": "model.safetensors"}])
def test_a_whole_model_comes_before_an_index_beside_it(tmp_path, stale):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": stale}))
    tq.save(tmp_path / "model.safetensors", {"w": np.ones(2)})
    assert list(tq.load(tmp_path)) == ["w"]


@pytest.fixture
def unnumbered_shards(tmp_path):
    places = {"a": "model.safetensors", "b": "model_extra.safetensors"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    for name, file in places.items():
        tq.save(tmp_path / file, {name: np.ones(2)})
    return tmp_path


def test_an_index_that_lists_model_safetensors_opens_every_file(unnumbered_shards):
    assert list(tq.load(unnumbered_shards)) == ["a", "b"]


@pytest.mark.parametrize("file", ["model.safetensors", "model_extra.safetensors"])
def test_a_whole_model_is_not_saved_over_an_unnumbered_shard(unnumbered_shards, monkeypatch, file):
    monkeypatch.chdir(unnumbered_shards)
    with pytest.raises(ValueError, match="several shards"):
        tq.save(file, tq.load(unnumbered_shards))
    assert list(tq.load(unnumbered_shards)) == ["a", "b"]


def test_a_broken_config_stops_a_folder_but_not_a_named_file(tmp_path):
    tq.save(path := tmp_path / "w.safetensors", {"w": np.ones(2)})
    (tmp_path / "config.json").write_text("// another program's")
    with pytest.warns(UserWarning, match=r"config\.json.* ignored"):
        assert list(tq.load(path)) == ["w"]
    with pytest.raises(ValueError, match=r"config\.json"):
        tq.load(tmp_path)


@each_container
def test_refusals_name_the_tensor_and_the_target(tmp_path, file):
    with pytest.raises(TypeError, match=r"'hidden'.*masked"):
        tq.save(tmp_path / file, {"hidden": np.ma.ones(2)})
    tq.save(path := tmp_path / ("\N{SNAKE}" * 60 + file), {"w": np.ones(2, "f")})
    with pytest.raises(NotADirectoryError) as raised:
        tq.save(path / file, {})
    assert raised.value.filename == str(path / file)


def test_a_pickled_checkpoint_keeps_its_edited_metadata(tmp_path):
    tq.save(path := tmp_path / "a.gguf", {})
    (model := tq.load(path)).metadata["name"] = "edited"
    assert pickle.loads(pickle.dumps(model)).metadata == {"name": "edited"}


def test_plain_arrays_of_every_type_stay_aligned(tmp_path):
    small = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu
    arrays = {str(at): np.ones(3, t) for at, t in enumerate([*"?bBhHiIqQefdF", *small])}
    tq.save(tmp_path / "a.safetensors", arrays)
    for name, array in tq.load(tmp_path / "a.safetensors").items():
        assert (array.dtype, array.flags.aligned) == (arrays[name].dtype, True)
        assert array.tobytes() == arrays[name].tobytes()


@each_container
def test_strides_and_byte_order(tmp_path, file, monkeypatch):
    monkeypatch.setattr("tilequant.files.containers._CHUNK_VALUES", 5)
    arrays = {name: view(gaussian(7, 12)) for name, view in STRIDES.items()}
    tq.save(tmp_path / file, arrays)
    for name, array in tq.load(tmp_path / file).items():
        assert_same(array, arrays[name])


class Lazy(Mapping):
    """Makes each tensor when asked, and checks that the earlier ones are gone."""

    def __init__(self):
        self.alive = weakref.WeakSet()

    def __getitem__(self, name):
        assert not self.alive
        self.alive.add(w := quantized("q4_0", 4, 32, seed=int(name)))
        return w

    def __iter__(self):
        return iter("123")

    def __len__(self):
        return 3


@each_container
def test_a_lazy_mapping_is_held_one_tensor_at_a_time(tmp_path, file):
    tq.save(tmp_path / file, Lazy())
    assert contents(tq.load(tmp_path / file)["2"]) == contents(quantized("q4_0", 4, 32, seed=2))


@each_container
def test_saving_over_the_file_being_read(tmp_path, file):
    w, path = quantized("q8_0", 9, 64), tmp_path / file
    tq.save(path, {"w": w, "a": gaussian(9)}, metadata={"n": 1})
    path.chmod(0o640)
    model = tq.load(path)
    tq.save(path, {"first": gaussian(999), **model}, metadata=model.metadata)
    for opened in model, tq.load(path), pickle.loads(pickle.dumps(model)):
        assert (contents(opened["w"]), opened.metadata) == (contents(w), {"n": 1})
        assert_same(opened["a"], gaussian(9))
    assert (path.stat().st_mode & 0o777, list(tmp_path.iterdir())) == (0o640, [path])


INTERRUPTED = """
import os, resource, signal, numpy as np, tilequant as tq
model = tq.load({path!r})
signal.signal(signal.SIGXFSZ, signal.{handling})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
try:
    tq.save({path!r}, {{**model, "large": np.ones(100_000)}})
except OSError as error:
    print(error.filename, model["a"].sum())
"""


@each_container
@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_full_disk_or_a_kill_leaves_the_old_file(tmp_path, file):
    tq.save(path := tmp_path / file, {"a": np.ones(3)})
    before = path.read_bytes()
    assert run_python(INTERRUPTED.format(path=str(path), handling="SIG_IGN")) == f"{path} 3.0"
    assert list(tmp_path.iterdir()) == [path]
    killed = start_python(INTERRUPTED.format(path=str(path), handling="SIG_DFL"))
    killed.communicate()
    assert (killed.returncode, path.read_bytes()) == (-signal.SIGXFSZ, before)
    assert list(tq.load(tmp_path)) == ["a"]


@pytest.mark.parametrize(
    ("file", "make", "error", "message"),
    [
        ("a.bin", dict, ValueError, "must end in"),
        ("no/a.gguf", dict, FileNotFoundError, r"no/a\.gguf"),
        ("a.gguf", list, TypeError, "must be a mapping"),
        ("a.gguf", lambda: {1: np.ones(1)}, TypeError, "must be text"),
        ("a.safetensors", lambda: {"a": "text"}, ValueError, "'a': safetensors has no type"),
        ("a.safetensors", lambda: {"__metadata__": np.ones(1)}, ValueError, "is taken"),
        ("a.safetensors", lambda: {"a.tilequant": np.ones(1)}, ValueError, "would be read as"),
        (
            "a.safetensors",
            lambda: {"w": quantized("int4", 32), "w.scales": np.ones(1)},
            ValueError,
            "is taken",
        ),
        (
            "a.safetensors",
            lambda: {"w": quantized("q4_0", 32), "w.order": np.ones(1)},
            ValueError,
            "is taken",
        ),
    ],
)
def test_refusals_write_nothing(tmp_path, file, make, error, message):
    with pytest.raises(error, match=message):
        tq.save(tmp_path / file, make())
    assert not any(tmp_path.iterdir())


def test_torchs_order_of_arguments_is_named(tmp_path):
    with pytest.raises(TypeError, match="the path comes first"):
        tq.save({"w": np.ones(2)}, tmp_path / "a.gguf")


def test_a_link_is_replaced_and_what_it_points_to_is_left(tmp_path):
    tq.save(blob := tmp_path / "blob.gguf", {"old": np.ones(1)})
    (link := tmp_path / "link.gguf").symlink_to(blob)
    tq.save(link, {"new": np.ones(1)})
    assert (list(tq.load(blob)), list(tq.load(link))) == (["old"], ["new"])


def test_nan_in_metadata(tmp_path):
    tq.save(tmp_path / "a.safetensors", {}, metadata={"loss": float("nan")})
    assert np.isnan(tq.load(tmp_path).metadata["loss"])
