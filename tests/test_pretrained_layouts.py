"""`from_pretrained` on whole models, in each library's names, types and config.

A packer takes a generator and a shape (N, K). It gives one random layer's arrays by their
suffixes, and the float32 weights that they stand for. None of them calls tilequant.
"""

import json
import shutil
from functools import partial

import numpy as np
import pytest
from ml_dtypes import bfloat16, float4_e2m1fn, float6_e2m3fn, float8_e4m3fn, float8_e8m0fnu
from safetensors.numpy import load_file, save_file

import tilequant as tq
from checkpoint_support import VECTORS
from packed_files import words_of

transformers = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")

from tilequant.transformers import from_pretrained, pretrained  # noqa: E402
from tiny_transformers import error_of, output_of, tiny  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:load", "error:from_pretrained")
LLAMA, MIXTRAL, GPT2 = "LlamaForCausalLM", "MixtralForCausalLM", "GPT2LMHeadModel"


def spread(scales, shape, block):
    """A float32 for each weight, from one for each `block` of rows and columns."""
    wide = np.float32(scales).repeat(block[0], 0).repeat(block[1], 1)
    return wide[: shape[0], : shape[1]]


def scales_for(random, shape, block, largest_code, dtype):
    """Weights stay under 0.1, so that attention is not saturated."""
    grid = [-(-size // step) for size, step in zip(shape, block, strict=True)]
    return (random.uniform(0.05, 0.1, grid) / largest_code).astype(dtype)


def integers(random, shape, bits, group, dtype, has_zeros=True):
    codes = random.integers(0, 1 << bits, shape, np.uint8)
    scales = scales_for(random, shape, (1, group), 1 << bits, dtype)
    zeros = random.integers(0, 1 << bits, scales.shape, np.uint8)
    zeros = zeros if has_zeros else np.full_like(zeros, 1 << bits - 1)
    levels = codes - spread(zeros, shape, (1, group))
    return codes, scales, zeros, levels * spread(scales, shape, (1, group))


def awq(random, shape):
    codes, scales, zeros, weights = integers(random, shape, 4, 64, np.float16)
    rows = np.arange(shape[0]).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
    words = {"qweight": words_of(codes[rows].T, 4), "qzeros": words_of(zeros[rows].T, 4)}
    return words | {"scales": scales.T}, weights


def auto_round(random, shape):
    codes, scales, zeros, weights = integers(random, shape, 4, 64, np.float16, has_zeros=False)
    words = {"qweight": words_of(codes, 4).T, "qzeros": words_of(zeros.T - 1, 4)}
    return words | {"scales": scales.T}, weights


def pack_quantized(random, shape, has_zeros=False, is_scattered=False):
    codes, scales, zeros, weights = integers(random, shape, 4, 32, bfloat16, has_zeros)
    arrays = {"weight_scale": scales, "weight_shape": np.int64(shape)}
    if has_zeros:
        arrays["weight_zero_point"] = words_of(zeros.T, 4).T
    if is_scattered:
        order = random.permutation(shape[1])
        codes, weights = codes[:, order], weights[:, order]
        arrays["weight_g_idx"] = np.int32(order // 32)
    return arrays | {"weight_packed": words_of(codes, 4)}, weights


def json_bytes(fields):
    return np.frombuffer(json.dumps(fields).encode(), np.uint8)


def bitsandbytes(random, shape, kind="nf4", is_nested=False, storage=np.uint8):
    """The tables come from files that bitsandbytes wrote."""
    tables = load_file(VECTORS / f"bitsandbytes-{kind}{'-double' * is_nested}/model.safetensors")
    arrays = {k.removeprefix("layer."): tables[k] for k in tables if k.endswith("quant_map")}
    codes = random.integers(0, 16, shape, np.uint8).ravel()
    state = {"quant_type": kind, "blocksize": 64, "dtype": "bfloat16", "shape": shape}
    arrays["weight.absmax"] = absmax = np.float32(random.uniform(0.05, 0.1, codes.size // 64))
    if is_nested:
        inner = random.integers(0, 256, absmax.shape, np.uint8)
        outer = np.float32(random.uniform(0.01, 0.02, -(-inner.size // 256)))
        absmax = arrays["weight.nested_quant_map"][inner] * outer.repeat(256)[: inner.size] + 0.0625
        arrays |= {"weight.absmax": inner, "weight.nested_absmax": outer}
        state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": 0.0625}
    arrays["weight"] = (codes[::2] << 4 | codes[1::2]).view(storage)[:, None]
    arrays[f"weight.quant_state.bitsandbytes__{kind}"] = json_bytes(state)
    return arrays, (arrays["weight.quant_map"][codes] * absmax.repeat(64)).reshape(shape)


def mlx_affine(random, shape, bits=4):
    codes, scales, _, _ = integers(random, shape, bits, 64, np.float16)
    biases = np.float16(-scales * random.uniform(0.4, 0.6, scales.shape) * 2**bits)
    weights = codes * spread(scales, shape, (1, 64)) + spread(biases, shape, (1, 64))
    words = words_of(codes, bits).view(np.uint32)
    return {"weight": words, "scales": scales, "biases": biases}, weights


def microscaled(random, shape, names, bits=4, types=(np.uint8, np.uint8)):
    """MXFP4, MXFP6 or MXFP8. The `names` and `types` are those of its codes and its scales."""
    element = {4: float4_e2m1fn, 6: float6_e2m3fn, 8: float8_e4m3fn}[bits]
    values = random.uniform(-6, 6, shape).astype(element)
    exponents = random.integers(119, 122, (shape[0], shape[1] // 32), np.uint8)
    arrays = words_of(values.view(np.uint8), bits).view(types[0]), exponents.view(types[1])
    weights = np.float32(values) * spread(2.0 ** (exponents - 127.0), shape, (1, 32))
    return dict(zip(names, arrays, strict=True)), weights


def nvfp4(random, shape, owner):
    """Each layer has its own tensor scale: a power of two, so that its reciprocal is exact."""
    values = random.uniform(-6, 6, shape).astype(float4_e2m1fn)
    overall = np.float32(1 if owner == "mlx" else 2.0 ** -random.integers(8, 12))
    scales = scales_for(random, shape, (1, 16), 4 * overall, float8_e4m3fn)
    words, one = words_of(values.view(np.uint8), 4).view(np.uint8), np.float32(1)
    arrays = {
        "mlx": {"weight": words.view(np.uint32), "scales": scales.view(np.uint8)},
        "modelopt": {"weight": words, "weight_scale_2": overall, "input_scale": one},
        "compressed-tensors": {
            "weight_packed": words,
            "weight_global_scale": np.float32([1 / overall]),
            "input_global_scale": np.float32([1]),
        },
    }[owner]
    arrays |= {} if owner == "mlx" else {"weight_scale": scales}
    return arrays, np.float32(values) * spread(scales, shape, (1, 16)) * overall


def scaled_bytes(random, shape, name, block=(1, 128), types=(float8_e4m3fn, np.float32), **more):
    """No row is longer than 128, so the default `block` is a row."""
    codes = random.uniform(-127, 127, shape).astype(types[0])
    scales = scales_for(random, shape, block, 127, types[1])
    stored = scales.reshape(()) if block == WHOLE else scales
    return {"weight": codes, name: stored, **more}, np.float32(codes) * spread(scales, shape, block)


def quantized(method, **settings):
    return {"quantization_config": {"quant_method": method, **settings}}


def bitsandbytes_config(**changes):
    settings = {"load_in_4bit": True, "load_in_8bit": False, "llm_int8_threshold": 6.0}
    settings |= {"bnb_4bit_quant_type": "nf4", "bnb_4bit_quant_storage": "uint8"}
    settings |= {"bnb_4bit_compute_dtype": "bfloat16", "bnb_4bit_use_double_quant": False}
    settings |= changes
    settings |= {f"_{key}": settings[key] for key in ("load_in_4bit", "load_in_8bit")}
    return quantized("bitsandbytes", llm_int8_skip_modules=None, **settings)


def compressed(format, bits, type, group=None, **changes):
    weights = {"num_bits": bits, "type": type, "symmetric": True, "group_size": group}
    weights |= {"strategy": "group" if group else "channel", "observer": "minmax", **changes}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None}}
    settings = {"format": format, "config_groups": groups, "quantization_status": "compressed"}
    return quantized("compressed-tensors", ignore=["lm_head"], **settings)


def mlx_config(bits, group, **more):
    """mlx-lm writes its settings twice, and no `quant_method`."""
    settings = {"group_size": group, "bits": bits, **more}
    return {"quantization": settings, "quantization_config": settings}


def modelopt(algorithm):
    producer = {"name": "modelopt", "version": "0.49.0"}
    return quantized("modelopt", quant_algo=algorithm, ignore=["lm_head"], producer=producer)


WHOLE = 1024, 1024
W4, PACKED = partial(compressed, "pack-quantized", 4, "int", 32), ("weight_packed", "weight_scale")
# Each layout's packer, and what it adds to config.json.
LAYOUTS = {
    "awq": (awq, quantized("awq", bits=4, group_size=64, version="gemm", zero_point=True)),
    "auto-round": (
        auto_round,
        quantized("auto-round", bits=4, group_size=64, packing_format="auto_round:auto_gptq"),
    ),
    "bitsandbytes-nf4": (bitsandbytes, bitsandbytes_config()),
    "bitsandbytes-nf4-double": (
        partial(bitsandbytes, is_nested=True, storage=bfloat16),
        bitsandbytes_config(bnb_4bit_use_double_quant=True, bnb_4bit_quant_storage="bfloat16"),
    ),
    "bitsandbytes-fp4": (
        partial(bitsandbytes, kind="fp4"),
        bitsandbytes_config(bnb_4bit_quant_type="fp4"),
    ),
    "mlx": (mlx_affine, mlx_config(4, 64, mode="affine")),
    "mlx-older": (mlx_affine, {"quantization": {"group_size": 64, "bits": 4}}),
    "mlx-mxfp4": (
        partial(microscaled, names=("weight", "scales"), types=(np.uint32, np.uint8)),
        mlx_config(4, 32, mode="mxfp4"),
    ),
    "mlx-nvfp4": (partial(nvfp4, owner="mlx"), mlx_config(4, 16, mode="nvfp4")),
    "compressed-w4": (pack_quantized, W4()),
    "compressed-w4-older": (pack_quantized, {"compression_config": W4()["quantization_config"]}),
    "compressed-w4-zeros": (partial(pack_quantized, has_zeros=True), W4(symmetric=False)),
    "compressed-w4-scattered": (partial(pack_quantized, is_scattered=True), W4(actorder="group")),
    "compressed-int8": (
        partial(scaled_bytes, name="weight_scale", types=(np.int8, bfloat16)),
        compressed("int-quantized", 8, "int"),
    ),
    "compressed-fp8": (
        partial(scaled_bytes, name="weight_scale", input_scale=np.float32([1])),
        compressed("float-quantized", 8, "float"),
    ),
    "compressed-nvfp4": (
        partial(nvfp4, owner="compressed-tensors"),
        compressed("nvfp4-pack-quantized", 4, "float", 16, strategy="tensor_group"),
    ),
    "compressed-mxfp4": (
        partial(microscaled, names=PACKED),
        compressed("mxfp4-pack-quantized", 4, "float", 32),
    ),
    "compressed-mxfp6": (
        partial(microscaled, names=PACKED, bits=6),
        compressed("mxfp6-pack-quantized", 6, "float", 32),
    ),
    "compressed-mxfp8": (
        partial(
            microscaled, names=("weight", "weight_scale"), bits=8, types=(float8_e4m3fn, np.uint8)
        ),
        compressed("mxfp8-quantized", 8, "float", 32),
    ),
    "modelopt-nvfp4": (partial(nvfp4, owner="modelopt"), modelopt("NVFP4")),
    "modelopt-fp8": (
        partial(scaled_bytes, name="weight_scale", block=WHOLE, input_scale=np.float32(1)),
        modelopt("FP8"),
    ),
    "fp8-tiles": (
        partial(scaled_bytes, name="weight_scale_inv", block=(128, 128)),
        quantized("fp8", activation_scheme="dynamic", fmt="e4m3", weight_block_size=[128, 128]),
    ),
    "fbgemm-fp8": (
        partial(scaled_bytes, name="weight_scale"),
        quantized("fbgemm_fp8", activation_scale_ub=1200.0, modules_to_not_convert=["lm_head"]),
    ),
    "deepseek-v4": (
        partial(microscaled, names=("weight", "scale"), types=(np.int8, float8_e8m0fnu)),
        quantized("fp8", scale_fmt="ue8m0", expert_dtype="fp4", weight_block_size=[128, 128]),
    ),
    "comfy-fp8": (
        partial(
            scaled_bytes,
            name="weight_scale",
            block=WHOLE,
            comfy_quant=json_bytes({"format": "float8_e4m3fn"}),
        ),
        {},
    ),
}


def written(folder, pack, settings, name=LLAMA, own_packers=(), **changes):
    """Save a packed model. Gives transformers' own model of the same values, as floats."""
    tiny(name, **changes).save_pretrained(floats := folder / "floats")
    random, is_mlx = np.random.default_rng(0), "quantization" in settings
    values, arrays = load_file(floats / "model.safetensors"), {}
    for key, w in sorted(values.items()):
        layer, is_conv1d = key.removesuffix(".weight"), name == GPT2
        is_inner = any(word in key for word in ("attn", "mlp", "experts"))
        if w.ndim == 2 and (is_inner or is_mlx):  # only MLX packs embeddings, heads and routers
            packer = dict(own_packers).get(layer, pack)
            parts, weights = packer(random, w.T.shape if is_conv1d else w.shape)
            arrays |= {f"{layer}.{suffix}": part for suffix, part in parts.items()}
            values[key] = np.ascontiguousarray(weights.T if is_conv1d else weights)
        else:
            arrays[key] = (w + random.normal(0, 0.01, w.shape)).astype(bfloat16)
            values[key] = np.float32(arrays[key])
    save_file(values, floats / "model.safetensors", {"format": "pt"})
    arrays = {key: np.array(array, order="C") for key, array in arrays.items()}
    save_file(arrays, folder / "model.safetensors", {"format": "mlx" if is_mlx else "pt"})
    config = json.loads((floats / "config.json").read_text()) | {"dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config | settings))
    return getattr(transformers, name).from_pretrained(floats)


def packed_in(model):
    return {k: w.format for k, w in model.named_parameters() if isinstance(w, tq.QuantizedTensor)}


def assert_opens_as(folder, reference, floats=("embed_tokens", "lm_head")):
    """Every matrix must stay packed, but those whose names have one of the words `floats`."""
    model = from_pretrained(folder)
    matrices = {k for k, w in reference.named_parameters() if w.ndim > 1}
    assert packed_in(model).keys() == {k for k in matrices if not set(k.split(".")) & set(floats)}
    assert error_of(logits := output_of(model), output_of(reference)) < 1e-5

    model.save_pretrained(folder / "ours")
    again = from_pretrained(folder / "ours")
    assert packed_in(again) == packed_in(model)
    assert torch.equal(output_of(again), logits)
    for key, expected in reference.named_parameters():
        for one in model, again:
            assert torch.equal(one.get_parameter(key).detach() + 0, expected), key
    # Settings left by the first library would tell it to read our arrays as its own.
    config = json.loads((folder / "ours" / "config.json").read_text())
    assert config["quantization_config"]["quant_method"] == "tilequant"
    assert not config.keys() & {"quantization", "compression_config"}
    return model


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_llama_opens_packed_and_survives_saving(tmp_path, layout):
    reference = written(tmp_path, *LAYOUTS[layout], tie_word_embeddings=False)
    floats = () if layout.startswith("mlx") else ("embed_tokens", "lm_head")
    assert_opens_as(tmp_path, reference, floats)


def test_mlx_with_a_tied_embedding_and_a_layer_of_another_width(tmp_path):
    wider = "model.layers.0.self_attn.v_proj"
    settings = mlx_config(4, 64, **{wider: {"group_size": 64, "bits": 6}})
    packers = {wider: partial(mlx_affine, bits=6)}
    model = assert_opens_as(tmp_path, written(tmp_path, mlx_affine, settings, LLAMA, packers), ())
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize(
    "layout", ["awq", "bitsandbytes-nf4", "compressed-w4", "modelopt-nvfp4", "modelopt-fp8"]
)
def test_experts_that_are_stored_apart_are_stacked(tmp_path, layout):
    reference = written(tmp_path, *LAYOUTS[layout], MIXTRAL)
    assert_opens_as(tmp_path, reference, ("embed_tokens", "lm_head", "gate"))


@pytest.mark.parametrize("name", [MIXTRAL, "Qwen3MoeForCausalLM"])
def test_mlx_stacks_its_experts_under_other_names(tmp_path, name):
    sizes = {} if name == MIXTRAL else {"moe_intermediate_size": 128}
    reference = written(tmp_path, *LAYOUTS["mlx"], name, **sizes)
    arrays = load_file(file := tmp_path / "model.safetensors")
    for first in [key for key in arrays if ".experts.0." in key]:
        key = first.replace("experts.0", "switch_mlp")
        key = key.replace("w1", "gate_proj").replace("w2", "down_proj").replace("w3", "up_proj")
        parts = [arrays.pop(first.replace("experts.0", f"experts.{at}")) for at in range(4)]
        arrays[key] = np.stack(parts)
    save_file(arrays, file, {"format": "mlx"})
    assert_opens_as(tmp_path, reference, ())


def test_experts_with_orders_of_their_own_are_decoded_with_a_warning(tmp_path):
    reference = written(tmp_path, *LAYOUTS["compressed-w4-scattered"], MIXTRAL)
    with pytest.warns(UserWarning, match=r"experts\.down_proj.* had to be decoded"):
        model = from_pretrained(tmp_path)
    assert error_of(output_of(model), output_of(reference)) < 1e-5
    formats = packed_in(from_pretrained(tmp_path, format="q8_0"))
    assert formats["model.layers.0.mlp.experts.down_proj"].name == "q8_0"


def test_bitsandbytes_stores_conv1d_layers_transposed(tmp_path):
    reference = written(tmp_path, *LAYOUTS["bitsandbytes-nf4"], GPT2)
    assert_opens_as(tmp_path, reference, ("wte", "wpe"))


@pytest.mark.parametrize(
    ("file", "pack", "settings"),
    [
        ("quant_config.json", awq, {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}),
        ("quantize_config.json", auto_round, {"bits": 4, "group_size": 64, "desc_act": False}),
        (
            "hf_quant_config.json",
            LAYOUTS["modelopt-fp8"][0],
            {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}},
        ),
    ],
)
def test_settings_in_a_file_of_their_own(tmp_path, file, pack, settings):
    reference = written(tmp_path, pack, {})
    (tmp_path / file).write_text(json.dumps(settings))
    assert_opens_as(tmp_path, reference)


def test_such_a_file_is_fetched_though_config_json_does_not_mention_it(tmp_path, monkeypatch):
    reference = written(tmp_path, LAYOUTS["modelopt-fp8"][0], {})
    repository, commit = tmp_path / "models--some--llama", "0" * 40
    (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
    for file in "config.json", "model.safetensors":
        shutil.move(tmp_path / file, snapshot)
    fetch = pretrained.cached_file

    def download(name, file, **options):
        if file == "hf_quant_config.json":
            (snapshot / file).write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
        return fetch(name, file, **options)

    monkeypatch.setattr(pretrained, "cached_file", download)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    model = from_pretrained("some/llama", cache_dir=tmp_path, local_files_only=True)
    assert error_of(output_of(model), output_of(reference)) < 1e-5


def test_bitsandbytes_int8_is_refused_since_load_does_not_read_it(tmp_path):
    def llm_int8(random, shape):
        arrays, weights = scaled_bytes(random, shape, "SCB", types=(np.int8, np.float32))
        return arrays | {"SCB": 127 * arrays["SCB"][:, 0], "weight_format": np.uint8(0)}, weights

    written(tmp_path, llm_int8, bitsandbytes_config(load_in_4bit=False, load_in_8bit=True))
    with pytest.raises(ValueError, match=r"_proj\.weight.*codes.*'bitsandbytes'"):
        from_pretrained(tmp_path)
