"""GGUF files, against the gguf package's reader and writer."""

import struct

import gguf
import numpy as np
import pytest

import tilequant as tq
from support import BF16, ELEMENTS, INTERLEAVED, assert_same, gaussian, quantized
from tilequant.files import gguf_tensors

Type, Value = gguf.GGMLQuantizationType, gguf.GGUFValueType
# gguf miscounts the bytes of Q8_1, and does not decode these, which are numbered as in ggml.h.
NEWEST = {41: "q1_0", 42: "q2_0", 43: "float8_e4m3fn"}
GGML = [name for name in INTERLEAVED if name not in ("q2_0_t", "q8_1", *NEWEST.values())]


def type_of(name):
    return Type[name.removeprefix("ggml_").upper()]


def written(path, tensors, add_metadata=lambda writer: None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    add_metadata(writer)
    for name, tensor in tensors.items():
        array, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def blocks(w):
    return np.frombuffer(w.tobytes(), np.uint8).reshape(*w.shape[:-1], -1), type_of(w.format.name)


def typed_fields(path):
    fields = gguf.GGUFReader(path).fields
    return {key: (f.types, f.contents()) for key, f in fields.items() if key[:5] != "GGUF."}


def test_the_type_numbers_are_ggmls():
    plain = {"float": "F", "bfloat": "BF", "int": "I"}
    assert NEWEST.items() <= gguf_tensors.TYPES.items()
    for number, name in gguf_tensors.TYPES.items() - NEWEST.items():
        family = name.rstrip("0123456789")
        assert type_of(name.replace(family, plain.get(family, family))) == number


@pytest.mark.parametrize("name", GGML)
def test_reading_and_writing_each_type(tmp_path, name):
    w = quantized(name, 2, 3, 512)
    data, kind = blocks(w)
    again = tq.load(written(tmp_path / "theirs.gguf", {"w": (data, kind)}))["w"]
    assert again.fact == w.fact
    assert_same(again.dequantize(), gguf.dequantize(data, kind))
    tq.save(tmp_path / "ours.gguf", {"odd": np.ones(3, np.int8), "w": w})
    stored = gguf.GGUFReader(tmp_path / "ours.gguf").tensors[1]
    assert (stored.tensor_type, list(stored.shape)) == (kind, [512, 3, 2])
    assert_same(stored.data, data)


def written_by_number(path, number, data, shape, scales=None):
    """For a type that gguf's writer may not know. `data` is a multiple of 32 bytes."""
    listed = [(b"up.weight", shape, number, 0)]
    if scales is not None:
        listed.append((b"up.scale", scales.shape, 0, data.nbytes))
    header = b"GGUF" + struct.pack("<IQQ", 3, len(listed), 0)
    for name, axes, kind, offset in listed:
        layout = f"<Q{len(name)}sI{len(axes)}QIQ"
        header += struct.pack(layout, len(name), name, len(axes), *axes[::-1], kind, offset)
    pieces = header, data.tobytes(), b"" if scales is None else scales.tobytes()
    path.write_bytes(b"".join(piece + bytes(-len(piece) % 32) for piece in pieces))
    return path


def assert_saved_again_alike(source):
    """Through a tensor in memory and through safetensors, as well as from file to file."""
    again, between = source.with_stem("again"), source.with_suffix(".safetensors")
    tq.save(between, dict(tq.load(source)))
    for tensors in tq.load(source), dict(tq.load(between)):
        tq.save(again, tensors)
        assert again.read_bytes() == source.read_bytes()


@pytest.mark.parametrize("number", [41, 42])
def test_types_that_gguf_lacks(tmp_path, number):
    w = quantized(NEWEST[number], 16, 256)
    source = written_by_number(tmp_path / "a.gguf", number, np.frombuffer(w.tobytes()), w.shape)
    loaded = tq.load(source)["up.weight"]
    assert (loaded.fact, loaded.tobytes()) == (w.fact, w.tobytes())
    assert_saved_again_alike(source)


EVERY_FP8 = np.arange(256, dtype=np.uint8).view(ELEMENTS["e4m3"])


def test_plain_fp8_is_an_array(tmp_path):
    source = written_by_number(tmp_path / "a.gguf", 43, EVERY_FP8, (4, 64))
    loaded = tq.load(source)["up.weight"]
    assert loaded.dtype == EVERY_FP8.dtype
    assert_same(loaded, EVERY_FP8.reshape(4, 64))
    assert_saved_again_alike(source)


@pytest.mark.parametrize(("shape", "scales"), [((4, 64), [0.3]), ((2, 2, 64), [0.3, 7])])
def test_fp8_takes_its_scale_tensor(tmp_path, shape, scales):
    source = written_by_number(tmp_path / "a.gguf", 43, EVERY_FP8, shape, np.float32(scales))
    (loaded,) = tq.load(source).values()
    expected = EVERY_FP8.astype("f").reshape(len(scales), -1) * np.float32(scales)[:, None]
    assert loaded.format.name == "fp8_e4m3"
    assert_same(loaded.dequantize(), expected.reshape(shape))
    assert_saved_again_alike(source)


def test_fp8_with_a_scale_for_each_row_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"one scale for each matrix.*\.safetensors"):
        tq.save(tmp_path / "a.gguf", {"w": quantized("fp8_e4m3", 2, 32)})
    assert not list(tmp_path.iterdir())


def test_plain_arrays_are_read_only_views(tmp_path):
    dtypes = "f2", "f4", "f8", BF16, "i1", "i2", "i4", "i8"
    arrays = {str(dtype): np.arange(6).reshape(2, 3).astype(dtype) for dtype in dtypes}
    arrays |= {"scalar": np.array(2.5), "empty": np.ones((0, 4), "f4")}
    tq.save(tmp_path / "a.gguf", arrays)
    for name, array in tq.load(tmp_path / "a.gguf").items():
        assert array.dtype == arrays[name].dtype
        assert not (array.flags.writeable or array.flags.owndata)
        assert_same(array, arrays[name])


def test_metadata_keeps_its_values_and_types(tmp_path):
    def add(writer):
        writer.add_custom_alignment(64)
        for kind in Value:
            if kind not in (Value.STRING, Value.ARRAY):
                writer.add_key_value(kind.name, 1, kind)
                writer.add_key_value(f"{kind.name}s", [1, 0], Value.ARRAY, kind)
        writer.add_float32("epsilon", 1e-5)
        writer.add_token_list(["a", "", "é\n", "[bold]"])

    source = written(tmp_path / "a.gguf", {"a": gaussian(3), "b": gaussian(5)}, add)
    model = tq.load(source)
    assert (model.metadata["epsilon"], model.metadata["UINT8s"]) == (1e-5, [1, 0])
    tq.save(tmp_path / "b.gguf", model)
    assert typed_fields(tmp_path / "b.gguf") == typed_fields(source)
    assert (tmp_path / "b.gguf").read_bytes() == source.read_bytes()


def test_pythons_values_get_the_types_that_llama_cpp_reads(tmp_path):
    metadata = {
        "count": 3, "negative": -3, "long": 1 << 40, "real": 0.1, "flag": True, "text": "",
        "ids": [1, 2], "scores": [1, 0.5], "wide": np.float64(0.1), "small": np.uint8([1, 2]),
    }  # fmt: skip
    tq.save(tmp_path / "a.gguf", {}, metadata=metadata)
    kinds = [types[-1].name for types, _ in typed_fields(tmp_path / "a.gguf").values()]
    expected = "UINT32 INT32 INT64 FLOAT32 BOOL STRING INT32 FLOAT32 FLOAT64 UINT8"
    assert " ".join(kinds) == expected
    odd = {"none": [], "nested": [[1], ["a"]], "half a letter": ["\udcc3"]}
    tq.save(tmp_path / "a.gguf", {}, metadata=metadata | odd)
    assert tq.load(tmp_path / "a.gguf").metadata == metadata | odd | {"small": [1, 2]}


def test_an_unsupported_type_fails_by_name_and_is_copied_whole(tmp_path):
    exotic = np.resize(np.arange(256, dtype=np.uint8), (2, 292)), Type.Q8_K
    source = written(tmp_path / "a.gguf", {"exotic": exotic, "norm": gaussian(4)})
    model = tq.load(source)
    assert "exotic" in model
    assert_same(model["norm"], gaussian(4))
    with pytest.raises(ValueError, match=r"a\.gguf: tensor 'exotic'.*Q8_K"):
        model["exotic"]
    tq.save(tmp_path / "b.gguf", model)
    assert (tmp_path / "b.gguf").read_bytes() == source.read_bytes()

    source.write_bytes(
        source.read_bytes().replace(struct.pack("<QI", 2, 15), struct.pack("<QI", 2, 999))
    )
    with pytest.raises(ValueError, match="GGML type 999"):
        tq.load(source)["exotic"]


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_fp4_goes_in_by_moving_bits(tmp_path, name):
    w = tq.concatenate([tq.quantize(gaussian(1, 40, 2048) * size, name) for size in (1, 7, 0.1)])
    tq.save(tmp_path / "a.gguf", {"up.weight": w})
    stored, *scale = gguf.GGUFReader(tmp_path / "a.gguf").tensors
    assert [tensor.name for tensor in scale] == ["up.scale"] * (name == "nvfp4")
    theirs = gguf.dequantize(stored.data, stored.tensor_type)
    np.testing.assert_allclose(theirs * (scale[0].data[:, None, None] if scale else 1), w, 3e-7)
    (again,) = tq.load(tmp_path / "a.gguf").values()
    assert_same(again.dequantize(), w.dequantize())


@pytest.fixture
def parts(tmp_path):
    written(tmp_path / "m.gguf", {"a": gaussian(3), "b": gaussian(5)}, split_max_tensors=1)
    return sorted(tmp_path.iterdir())


def test_any_part_or_the_folder_opens_a_split_file(parts):
    for path in *parts, parts[0].parent:
        model = tq.load(path)
        assert (list(model), model.metadata) == (["a", "b"], {"general.architecture": "llama"})
        assert_same(model["b"], gaussian(5))


@pytest.mark.parametrize("lost", [0, 1])
def test_a_missing_part_is_named(parts, lost):
    parts[lost].unlink()
    for path in parts[1 - lost], parts[0].parent:
        with pytest.raises(FileNotFoundError, match=parts[lost].name):
            tq.load(path)


def test_a_renamed_part_is_not_taken_for_the_whole(parts):
    with pytest.raises(ValueError, match=r"alone\.gguf.*Keep all parts"):
        tq.load(parts[0].rename(parts[0].with_name("alone.gguf")))


def test_a_big_endian_file_is_refused(tmp_path):
    path = written(tmp_path / "a.gguf", {"a": gaussian(3)}, endianess=gguf.GGUFEndian.BIG)
    with pytest.raises(ValueError, match="byte order is big-endian"):
        tq.load(path)


@pytest.mark.parametrize(
    ("make", "metadata", "message"),
    [
        (lambda: {"w": quantized("int4", 2, 128)}, {}, "'w': GGUF has no type for int4"),
        (lambda: {"w": np.ones(2, np.uint8)}, {}, "no type for uint8"),
        (lambda: {"w": quantized("q4_0", 2, 32).T}, {}, "transposed"),
        (lambda: {"w": quantized("mxfp4", 2, 40)}, {}, "multiple of 32"),
        (lambda: {"w": tq.from_parts("mxfp4", [[0] * 32], np.uint8([[255]]))}, {}, "no NaN"),
        (lambda: {"w": np.ones([1] * 5)}, {}, "5 axes"),
        (lambda: {"w" * 64: np.ones(1)}, {}, "64 bytes of name"),
        (dict, {"key": None}, "'key': GGUF holds text"),
        (dict, {"key": [1, "a"]}, "mixed"),
        (dict, {"key": 1e300}, "does not fit float32"),
        (dict, {"general.alignment": 24}, "power of two"),
    ],
)
def test_what_gguf_cannot_hold_is_refused(tmp_path, make, metadata, message):
    with pytest.raises(ValueError, match=message):
        tq.save(tmp_path / "a.gguf", make(), metadata=metadata)
    assert not any(tmp_path.iterdir())


def test_an_edited_list_is_never_coerced(tmp_path):
    path, names = tmp_path / "a.gguf", {"not \udc80 text": np.ones(1)}
    tq.save(path, names, metadata={"numbers": [1, 2], "words": ["a"]})
    metadata = tq.load(path).metadata
    metadata["numbers"].append(2.5)
    tq.save(path, tq.load(path), metadata=metadata)
    assert (tq.load(path).metadata["numbers"], list(tq.load(path))) == ([1, 2, 2.5], list(names))
    metadata["words"].append(3)
    for mixed in metadata, {"flags": [True, 300]}:
        with pytest.raises(ValueError, match="mixed"):
            tq.save(path, {}, metadata=mixed)


@pytest.mark.parametrize(
    ("weight", "suffix", "shape"),
    [
        ("float32", "scale", (2,)),  # Gemma 4's experts
        ("q8_0", "scale", (1,)),
        ("ggml_nvfp4", "scale", (3,)),
        ("float32", "pre_quant_scale", (64,)),
        ("q8_0", "rotation", (4, 4)),
    ],
)
def test_a_companion_that_is_not_applied_is_named(tmp_path, weight, suffix, shape):
    w = gaussian(2, 4, 64) if weight == "float32" else quantized(weight, 2, 4, 64)
    tq.save(path := tmp_path / "a.gguf", {"up.weight": w, f"up.{suffix}": gaussian(*shape)})
    with pytest.warns(UserWarning, match=f"'up.{suffix}' may change the weights"):
        assert_same(tq.load(path)["up.weight"], w)


@pytest.mark.filterwarnings("error")
def test_biases_and_scales_of_activations_are_no_cause_for_doubt(tmp_path):
    others = dict.fromkeys(["up.bias", "up.input_scale", "up.k_scale", "act.scale"], gaussian(1))
    tq.save(tmp_path / "a.gguf", {"up.weight": quantized("nvfp4", 2, 64), **others})
    assert list(tq.load(tmp_path)) == ["up.weight", *others]


def test_weights_that_are_stored_rotated_are_named(tmp_path):
    metadata = {"prism.hadamard.weight_names": ["up.weight"]}
    tq.save(tmp_path / "a.gguf", {"up.weight": gaussian(2, 32)}, metadata=metadata)
    with pytest.warns(UserWarning, match=r"'up\.weight'.*Hadamard"):
        tq.load(tmp_path)


@pytest.mark.parametrize(
    ("architecture", "name", "message"),
    [
        ("llama", "blk.0.attn_q_a.weight", "reads no tensor scale"),
        ("qwen2", "blk.0.attn_q.weight", "may ignore the tensor scales"),
        ("clip", "v.position_embd.weight", "expects floats"),
    ],
)
def test_saving_what_llama_cpp_may_not_run_gives_a_warning(tmp_path, architecture, name, message):
    metadata = {"general.architecture": architecture}
    with pytest.warns(UserWarning) as warned:
        tq.save(tmp_path / "a.gguf", {name: quantized("nvfp4", 2, 64)}, metadata=metadata)
    assert message in str(warned[0].message) and name in str(warned[0].message)
