"""Whatever `save` accepts, `load` opens. What it refuses leaves the old file as it was."""

import json
import os
import sys
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

import tilequant as tq
from support import assert_same, quantized, run_python
from tilequant.files import gguf_file, gguf_metadata, safetensors_file

each_suffix = pytest.mark.parametrize("suffix", [".gguf", ".safetensors"])
ONE = np.ones(1, "f")

# Names that a reader gives a meaning to, and two spellings of the same bytes.
NAMES = [
    "w", "w.weight", "w.scale", "w.scales", "w.tilequant", "w_blocks", "w_scales", "", "é",
    "\udcc3\udca9", "\ud800", "__metadata__", "data_offsets", "n" * 63, "n" * 64,
]  # fmt: skip
names = st.sampled_from(NAMES) | st.text(max_size=3)
keys = names | st.sampled_from(
    ["general.alignment", "split.count", "tilequant.metadata", "tilequant.transposed"]
)
values = st.recursive(
    st.sampled_from([None, True, 0, 1, 64, -1, 1 << 40, 1 << 70, 0.5, 1e300, b"ab", np.int8(2)])
    | names,
    lambda items: st.lists(items, max_size=5) | st.dictionaries(st.sampled_from([1, "1"]), items),
    max_leaves=6,
)
shapes = st.sampled_from([(), (3,), (2, 16), (0, 4), (0, 1 << 30), (1,) * 5, (1,) * 33])
arrays = st.builds(np.ones, shapes, st.sampled_from(["f4", "f2", "i1", "u1", "?", ">f4"]))
packed = st.builds(
    lambda format, stack, view: view(quantized(format, *stack, 64)),
    st.sampled_from(["q4_0", "nvfp4", "int4"]),
    st.sampled_from([(), (2,), (0,), (2, 1), (1,) * 31]),
    st.sampled_from([lambda w: w, lambda w: w, lambda w: w.T]),
)


@each_suffix
def test_it_loads_or_is_refused(tmp_path, monkeypatch, suffix):
    for module in gguf_file, safetensors_file:
        monkeypatch.setattr(module, "MOST_TENSORS", 6)
    monkeypatch.setattr(gguf_file, "MOST_KEYS", 2)
    monkeypatch.setattr(gguf_metadata, "MOST_ITEMS", 4)
    path, outcomes = tmp_path / f"m{suffix}", []
    tq.save(path, {"old": ONE})

    @settings(max_examples=300, derandomize=True, deadline=None, database=None)
    @given(
        st.dictionaries(names, arrays | packed, max_size=3),
        st.dictionaries(keys, values, max_size=3),
    )
    def check(tensors, metadata):
        before = path.read_bytes()
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            try:
                tq.save(path, tensors, metadata=metadata)
            except ValueError:
                outcomes.append("refused")
                assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])
                return
            outcomes.append("saved")
            is_doubted, model = bool(warned), tq.load(path)
            loaded = {} if is_doubted else dict(model)
        if loaded.keys() == tensors.keys():  # or else arrays were parts of a layer
            for name, tensor in tensors.items():
                assert_same(loaded[name], tensor)

    check()
    assert min(map(outcomes.count, ("saved", "refused"))) > 30


def nested(depth):
    value = [1]
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("file", "make", "message"),
    [
        ("a.gguf", lambda: {"blob": bytes(5_000_000)}, "past the limit"),
        ("a.gguf", lambda: dict.fromkeys(map(str, range(70_000)), ""), "70000 metadata keys"),
        ("a.gguf", lambda: {"deep": nested(9)}, "nested arrays"),
        ("a.gguf", lambda: {"deep": nested(5000)}, "nested too deeply"),
        ("a.gguf", lambda: {"general.alignment": 1 << 40}, "bytes of alignment"),
        ("a.safetensors", lambda: {"deep": nested(50_000)}, "nested too deeply"),
        ("a.safetensors", lambda: {"table": {1: "a", "1": "b"}}, "two values"),
    ],
)
def test_metadata_past_the_readers_limits(tmp_path, file, make, message):
    tq.save(path := tmp_path / file, {"old": ONE})
    with pytest.raises(ValueError, match=message):
        tq.save(path, {"new": ONE}, metadata=make())
    assert (list(tq.load(path)), list(tmp_path.iterdir())) == (["old"], [path])


def test_a_header_whose_length_spells_a_pickles_signature(tmp_path):
    text = "a" * (0x8A0280 - len('{"__metadata__":{"k":""}}'))
    tq.save(path := tmp_path / "a.safetensors", {}, metadata={"k": text})
    assert path.read_bytes().startswith(b"\x80\x02\x8a")
    assert tq.load(path).metadata == {"k": text}


def test_arrays_named_as_a_layers_parts(tmp_path):
    blocks = dict.fromkeys(["w_blocks", "w_scales"], np.ones(3, "u1"))
    with pytest.raises(ValueError, match=r"would not open.*'w\.weight' both"):
        tq.save(tmp_path / "a.safetensors", blocks | {"w.weight": ONE})
    with pytest.warns(UserWarning, match=r"parts of 'w\.weight'"):
        tq.save(tmp_path / "a.safetensors", blocks)


@pytest.mark.parametrize("file", ["m-00001-of-00002.gguf", "m-00003-of-00002.safetensors"])
def test_a_dict_under_a_shards_name_that_could_never_load(tmp_path, file):
    with pytest.raises(ValueError, match=r"several shards|part 3 of only 2"):
        tq.save(tmp_path / file, {"a": ONE})
    assert not any(tmp_path.iterdir())


def test_shards_are_saved_one_at_a_time(tmp_path):
    first, second = (tmp_path / f"m-0000{at}-of-00002.safetensors" for at in (1, 2))
    tq.save(first, {"a": ONE})
    with pytest.warns(UserWarning, match=f"missing: '{second.name}'"):
        assert list(tq.load(first)) == ["a"]
    with pytest.raises(FileNotFoundError, match=second.name):
        tq.load(tmp_path)
    tq.save(second, {"b": ONE})
    assert (list(tq.load(first)), tq.load(first).metadata) == (["a", "b"], {})

    save_file({"a": ONE}, first)  # a download, whose other part should be there
    second.unlink()
    with pytest.raises(FileNotFoundError, match=second.name):
        tq.load(first)


def test_a_shard_is_replaced_by_the_same_tensors_in_another_format(tmp_path):
    paths = {name: tmp_path / f"m-0000{at}-of-00002.safetensors" for at, name in enumerate("ab", 1)}
    for w in quantized("int4", 2, 64), quantized("q4_0", 2, 64), ONE:
        for name, path in paths.items():
            tq.save(path, {name: w})
        assert_same(tq.load(tmp_path)["a"], w)


@pytest.mark.parametrize(
    ("name", "rival"), [("w", "w.weight"), ("w.weight", "w"), ("w", "w.scale")]
)
def test_a_scale_that_another_tensor_would_take(tmp_path, name, rival):
    tensors = {rival: quantized("ggml_nvfp4", 2, 64), name: quantized("nvfp4", 2, 64)}
    with pytest.raises(ValueError, match=f"scale of '{name}'.* clashes with tensor '{rival}'"):
        tq.save(tmp_path / "a.gguf", tensors)


def test_a_format_with_the_name_of_a_plain_ggml_type(tmp_path):
    with pytest.raises(ValueError, match="GGUF has no type for int8"):
        tq.save(tmp_path / "a.gguf", {"w": quantized("int8", 2, 64)})


SHARDS = {
    "numbered": [f"model-0000{at}-of-00002.safetensors" for at in (1, 2)],
    "unnumbered": ["model.safetensors", "mtp.safetensors"],
}


def sharded(folder, kind, has_index=True):
    places = dict(zip("ab", SHARDS[kind], strict=True))
    for name, file in places.items():
        save_file({name: ONE}, folder / file)
    if has_index:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return [folder / file for file in places.values()]


@pytest.mark.parametrize("made", [("numbered", False), ("numbered", True), ("unnumbered", True)])
def test_a_shard_is_replaced_only_by_one_that_fits_the_others(tmp_path, made):
    first, second = sharded(tmp_path, *made)
    for names, message in ("ab", "in an earlier part too"), ("c", "(lacks|lose) 'a'"):
        with pytest.raises(ValueError, match=message):
            tq.save(first, dict.fromkeys(names, ONE))
    tq.save(first, {"a": 2 * ONE})
    for path in tmp_path, first, second:
        assert {name: array[0] for name, array in tq.load(path).items()} == {"a": 2, "b": 1}


def test_an_unnumbered_shard_opens_without_the_others_but_says_so(tmp_path):
    first, second = sharded(tmp_path, "unnumbered")
    first.unlink()
    with pytest.warns(UserWarning, match=r"missing 'model\.safetensors'"):
        assert list(tq.load(second)) == ["b"]


@pytest.mark.parametrize("text", ["", "{", "[]", '{"weight_map": {"a": "../a"}}'])
def test_a_broken_index_does_not_hide_a_whole_model(tmp_path, text):
    (tmp_path / "model.safetensors.index.json").write_text(text)
    tq.save(tmp_path / "model.safetensors", {"a": ONE})
    with pytest.warns(UserWarning, match=r"index\.json: .* Only model\.safetensors is loaded"):
        assert list(tq.load(tmp_path)) == ["a"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on open files")
def test_more_shards_than_descriptors(tmp_path):
    for at in range(1, 301):
        save_file({str(at): at * ONE}, tmp_path / f"model-{at:05}-of-00300.safetensors")
    program = f"""
import resource, tilequant as tq
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
arrays = list(tq.load({str(tmp_path)!r}).values())
print(sum(arrays)[0], any(array.flags.owndata for array in arrays))
"""
    assert run_python(program) == "45150.0 False"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_file_is_unmapped_with_its_last_array(tmp_path):
    def is_mapped():
        with open("/proc/self/maps") as maps:
            return str(tmp_path) in maps.read()

    tq.save(tmp_path / "a.gguf", {"a": ONE})
    array = tq.load(tmp_path)["a"]
    assert is_mapped() and array == 1
    del array
    assert not is_mapped()


@each_suffix
@pytest.mark.skipif(
    sys.platform == "win32" or os.geteuid() != 0, reason="only root gives files away"
)
def test_another_users_file_stays_theirs(tmp_path, suffix):
    tq.save(path := tmp_path / f"a{suffix}", {"old": ONE})
    os.chown(path, 1234, 5678)
    os.utime(path, (0, 0))
    path.chmod(0o2750)
    tq.save(path, {"new": ONE})
    status = path.stat()
    assert (status.st_uid, status.st_gid, status.st_mode & 0o7777) == (1234, 5678, 0o2750)
    assert status.st_mtime > 0
