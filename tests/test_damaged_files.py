"""Files that are damaged, incomplete or something else get an error that names them."""

import contextlib
import json
import random
import struct

import numpy as np
import pytest

import tilequant as tq
from support import gaussian, quantized, run_python

METADATA = {"name": "tiny", "count": 3, "tokens": ["a", "bc"], "nested": [[1], [2.0]]}


@pytest.fixture(params=["a.gguf", "a.safetensors"])
def path(request, tmp_path):
    tensors = {"w": quantized("q4_0", 2, 32), "fp4": quantized("nvfp4", 2, 64), "a": gaussian(8)}
    tq.save(tmp_path / request.param, tensors, metadata=METADATA)
    return tmp_path / request.param


def test_every_truncation_is_noticed(path):
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=f"{path.name}: it is (truncated|empty|neither)"):
            tq.load(path)


def mutated(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 5])):
        at = chance.randrange(len(data))
        edges = [struct.pack("<Q", n) for n in (0, 1, 2**31, 2**63, 2**64 - 1)]
        words = b"-1", b"1e9", b"null", b"true", b"[]", b"{}", b'""', b"9" * 12, b"0", b"7"
        patch = chance.choice([chance.randbytes(1)] * 6 + [*edges, *words])
        data[at : at + chance.choice([len(patch)] * 7 + [0])] = patch
    return data


@pytest.mark.filterwarnings("ignore:load.*may change the weights")
def test_fuzzed_files_load_or_are_refused(path, rounds=3000):
    whole, chance, opened = path.read_bytes(), random.Random(0), 0
    for _ in range(rounds):
        path.unlink()
        path.write_bytes(mutated(whole, chance))
        try:
            model = tq.load(path)
        except ValueError as error:
            assert path.name in str(error) and str(error).isprintable()
            continue
        opened += 1
        for name in model:
            with contextlib.suppress(ValueError):
                model[name]
    assert 0.05 * rounds < opened < 0.9 * rounds


def safetensors_bytes(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def gguf_bytes(tensors=0, keys=0, rest=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + rest


def gguf_tensor(name, shape, kind=0, offset=0):
    return struct.pack(f"<Q1sI{len(shape)}QIQ", 1, name, len(shape), *shape, kind, offset)


def array_key(*fields):
    return gguf_bytes(0, 1, struct.pack("<Q1sI", 1, b"k", 9) + b"".join(fields))


def f32(shape, first, last):
    return {"dtype": "F32", "shape": shape, "data_offsets": [first, last]}


CAUSES = {
    "git-lfs pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "never unpickled": b"PK\x03\x04" + bytes(40),
    "web page": b"<!DOCTYPE html><html>",
    "neither GGUF nor safetensors": b"\x80\x04cos\nsystem\n",
    "GGUF version 1": b"GGUF" + struct.pack("<III", 1, 0, 0),
    "tensors, past the limit": gguf_bytes(tensors=1 << 40),
    "keys, past the limit": gguf_bytes(keys=1 << 40),
    "arrays, past the limit": array_key(struct.pack("<IQ", 8, 1 << 40)),
    "nested arrays, past the limit": array_key(*[struct.pack("<IQ", 9, 1)] * 20),
    "unknown type 77": array_key(struct.pack("<IQ", 77, 1)),
    "'a' twice": gguf_bytes(2, 0, gguf_tensor(b"a", [1]) * 2 + bytes(99)),
    "'a' and 'b' overlap": gguf_bytes(
        2, 0, gguf_tensor(b"a", [1]) + gguf_tensor(b"b", [1]) + bytes(99)
    ),
    "not whole blocks": gguf_bytes(1, 0, gguf_tensor(b"a", [33], kind=2) + bytes(99)),
    "empty tensor 'a', past": gguf_bytes(1, 0, gguf_tensor(b"a", [0, 1 << 50], kind=2) + bytes(99)),
    "header, past the limit": struct.pack("<Q", 1 << 40) + b"{",
    "not valid JSON": safetensors_bytes(b'{"a":' + b"[" * 100_000),
    "has two values": safetensors_bytes(b'{"a": 1, "a": 2}'),
    "F32 of shape \\(2,\\), in 4 bytes": safetensors_bytes({"a": f32([2], 0, 4)}, bytes(4)),
    "for a shape": safetensors_bytes({"a": f32([-1, -1], 0, 4)}, bytes(4)),
    "described as": safetensors_bytes({"a": f32([1], -4, 0)}, bytes(4)),
    "belong to no tensor": safetensors_bytes({"a": f32([1], 0, 4)}, bytes(9)),
}


@pytest.mark.parametrize("cause", CAUSES)
def test_the_cause_is_named(tmp_path, cause):
    (tmp_path / "model.safetensors").write_bytes(CAUSES[cause])
    with pytest.raises(ValueError, match=rf"model\.safetensors: .*{cause}"):
        tq.load(tmp_path)


def test_an_unknown_dtype_fails_by_name(tmp_path):
    header = {"fp4": {"dtype": "F4", "shape": [8], "data_offsets": [4, 8]}, "a": f32([], 0, 4)}
    (tmp_path / "a.safetensors").write_bytes(safetensors_bytes(header, bytes(8)))
    model = tq.load(tmp_path)
    assert model["a"] == 0
    with pytest.raises(ValueError, match="'fp4': its type, F4"):
        model["fp4"]


@pytest.fixture
def sharded(tmp_path):
    (folder := tmp_path / "model").mkdir()
    places = {name: f"model-0000{at + 1}-of-00002.safetensors" for at, name in enumerate("ab")}
    for name, shard in places.items():
        tq.save(tmp_path / f"{name}.safetensors", {name: np.ones(1)})
        (folder / shard).symlink_to(tmp_path / f"{name}.safetensors")  # as Hugging Face's cache

    def with_index(**changes):
        index = folder / "model.safetensors.index.json"
        index.write_text(json.dumps({"weight_map": places | changes}))
        return folder

    return with_index


def test_shards_open_with_or_without_their_index(sharded):
    folder = sharded()
    assert list(tq.load(folder)) == ["a", "b"]
    (folder / "model.safetensors.index.json").unlink()
    assert list(tq.load(folder)) == ["a", "b"]
    (folder / "model-00002-of-00002.safetensors").unlink()
    for _ in range(2):
        with pytest.raises(FileNotFoundError, match="model-00002-of-00002"):
            tq.load(folder)
        sharded()


@pytest.mark.parametrize(("numbers", "total"), [((0, 1, 2), "00002"), ((1, 2), "000002")])
def test_shards_named_as_gpt_oss_and_deepseek_name_them(tmp_path, numbers, total):
    paths = [tmp_path / f"model-{number:05}-of-{total}.safetensors" for number in numbers]
    for path in paths:
        tq.save(path, {path.name: np.ones(1)})
    for given in tmp_path, *paths:
        assert list(tq.load(given)) == [path.name for path in paths]


def test_a_shard_follows_the_index_beside_it(sharded):
    tq.save(extra := sharded(c="extra.safetensors") / "extra.safetensors", {"c": np.ones(1)})
    assert sorted(tq.load(extra.with_name("model-00002-of-00002.safetensors"))) == ["a", "b", "c"]


def test_an_index_must_be_true_and_stay_in_its_folder(sharded, tmp_path):
    for place in "../b.safetensors", str(tmp_path / "b.safetensors"), "..\\b.safetensors", "", "..":
        with pytest.raises(ValueError, match=r"index\.json: .* not the name of a file in its"):
            tq.load(sharded(b=place))
    with pytest.raises(ValueError, match="lacks 'c'"):
        tq.load(sharded(c="model-00001-of-00002.safetensors"))


def test_folders_without_exactly_one_model(tmp_path):
    with pytest.raises(FileNotFoundError, match="nothing"):
        tq.load(tmp_path / "nothing")
    (tmp_path / "pytorch_model.bin").write_bytes(b"PK")
    with pytest.raises(ValueError, match="pickles are never opened"):
        tq.load(tmp_path)
    for name in "a.gguf", "b.gguf":
        tq.save(tmp_path / name, {})
    tq.save(tmp_path / "c.GGUF", {})
    with pytest.raises(ValueError, match=r"one of 'a\.gguf', 'b\.gguf', 'c\.GGUF'"):
        tq.load(tmp_path)


def test_loading_imports_no_torch(path):
    program = f"import sys, tilequant as tq; [*tq.load({str(path)!r}).values()]"
    assert run_python(f"{program}; print('torch' in sys.modules)") == "False"
