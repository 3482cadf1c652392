"""Writes a tiny checkpoint of each layout with the library that owns it, beside its decoding.

The tests need only the results. These were made with:

    pip install torch==2.13.0 transformers==5.27.1 compressed-tensors==0.21.0 datasets \
        bitsandbytes==0.50.2 "mlx[cpu]==0.32.5" torchao==0.18.0 accelerate nvidia-ml-py
    pip install --no-deps gptqmodel==7.7.0 autoawq==0.2.9 nvidia-modelopt==0.49.0 \
        comfy-kitchen==0.2.44 auto-round==0.16.1 mlx-lm==0.32.2

and then whatever the last six ask for on import. The weights are our own random numbers.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from safetensors.torch import save_file

FOLDER = Path(__file__).parent / "vectors"


def weights(*shape, dtype=torch.float16):
    random = np.random.default_rng(shape)
    sizes = random.uniform(0.02, 0.2, (*shape[:-1], 1))
    return torch.as_tensor(random.standard_t(6, shape) * sizes).to(dtype)


def linear_of(w):
    layer = torch.nn.Linear(*w.shape[::-1], bias=False, dtype=w.dtype)
    layer.weight.data = w
    return layer


def write(name, tensors, decoded, settings=None, key="quantization_config", metadata=None):
    (folder := FOLDER / name).mkdir(parents=True, exist_ok=True)
    for file, content in ("model", tensors), ("decoded", decoded):
        dense = {name: tensor.detach().contiguous() for name, tensor in content.items()}
        save_file(dense, folder / f"{file}.safetensors", metadata or {"format": "pt"})
    if settings:
        (folder / "config.json").write_text(json.dumps({key: settings}, indent=1) + "\n")
    return folder


def prefixed(tensors):
    return {f"layer.{name}": tensor for name, tensor in tensors.items()}


def affine(w, bits, group_of):
    """Scales and zeros [N, groups] that span each group, and the weights rounded to them."""
    groups = [w[:, group_of == group].float() for group in range(group_of.max() + 1)]
    low = torch.stack([group.amin(1).clamp(max=0) for group in groups], 1)
    high = torch.stack([group.amax(1).clamp(min=0) for group in groups], 1)
    scales = ((high - low) / (2**bits - 1)).half().float()
    zeros = (-low / scales).round()
    codes = ((w / scales[:, group_of]).round() + zeros[:, group_of]).clamp(0, 2**bits - 1)
    return scales, zeros, (codes - zeros[:, group_of]) * scales[:, group_of]


def gptq():
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import QuantizeConfig
    from gptqmodel.utils import model as versions

    cases = [(4, 1, True), (4, 2, False), (2, 1, False), (3, 1, True), (3, 2, False), (8, 1, True)]
    for bits, version, is_shuffled in cases:
        w, group_of = weights(32, 160), torch.arange(160) // 64
        w[[0, 9, 31]] = w[[0, 9, 31]].abs()  # their zeros are 0, which version 1 must wrap
        if is_shuffled:
            group_of = group_of[torch.randperm(160)]
        scales, zeros, rounded = affine(w, bits, group_of)
        layer = TorchLinear(bits, 64, False, is_shuffled, 160, 32)
        layer.pack_original(linear_of(rounded), scales, zeros, group_of.int())
        config = QuantizeConfig(bits=bits, group_size=64, sym=False, desc_act=is_shuffled)
        if version == 1:
            versions.convert_gptq_v2_to_v1_format_module(layer, config)
        stored = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
        if version == 1:  # as its loader does
            versions.convert_gptq_v1_to_v2_format_module(layer, bits, torch.int32)
        layer.post_init()
        settings = {
            "quant_method": "gptq",
            "bits": bits,
            "group_size": 64,
            "desc_act": is_shuffled,
            "sym": False,
            "checkpoint_format": "gptq" if version == 1 else "gptq_v2",
            "meta": {"quantizer": ["gptqmodel:7.7.0"]},
        }
        decoded = {"layer.weight": layer.dequantize_weight().T}
        write(f"gptq-v{version}-{bits}bit", prefixed(stored), decoded, settings)


def awq():
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    scales, zeros, rounded = affine(weights(64, 128), 4, torch.arange(128) // 64)
    layer = WQLinear_GEMM.from_linear(linear_of(rounded), 4, 64, scales=scales.T, zeros=zeros.T)
    decoded = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, 64).T
    settings = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm"}
    write("awq", prefixed(layer.state_dict()), {"layer.weight": decoded}, settings)


def compressed_tensors():
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    def own(**settings):
        return quantization.QuantizationScheme(targets=["Linear"], weights=settings)

    def preset(name):
        return quantization.preset_name_to_scheme(name, ["Linear"])

    cases = {
        "w4": preset("W4A16"),
        "w4-zeros": preset("W4A16_ASYM"),
        "w3": own(num_bits=3, group_size=32),
        "w8-rows": own(num_bits=8, strategy="channel", symmetric=False),
        "int8": preset("W8A8"),
        "fp8-rows": preset("FP8_DYNAMIC"),
        "fp8-tensor": own(num_bits=8, type="float", strategy="tensor"),
        "fp8-tiles": preset("FP8_BLOCK"),
        "nvfp4": preset("NVFP4A16"),
        "mxfp4": preset("MXFP4A16"),
        "mxfp6": preset("MXFP6A16"),
        "mxfp8": preset("MXFP8A16"),
    }
    for name, scheme in cases.items():
        w, settings = weights(20, 256, dtype=torch.bfloat16), scheme.weights
        model = torch.nn.ModuleDict({"layer": (layer := linear_of(w))})
        config = quantization.QuantizationConfig(config_groups={"group_0": scheme})
        quantization.apply_quantization_config(model, config)
        rows, columns = (*layer.weight_scale.shape, 1)[:2]
        blocks = w.float().view(rows, len(w) // rows, columns, -1)
        overall = generate_gparam(w.min(), w.max()) if name == "nvfp4" else None
        found = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), settings, overall)
        for part, value in zip(
            ("scale", "zero_point", "global_scale"), (*found, overall), strict=True
        ):
            if (held := getattr(layer, f"weight_{part}", None)) is not None:
                held.data = value.to(held.dtype).reshape(held.shape)
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        stored = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        described = compressor.quantization_config.model_dump(mode="json", exclude_none=True)
        compressor.decompress_model(model)
        write(f"compressed-{name}", stored, {"layer.weight": model.layer.weight}, described)


def fp8_tiles():
    from compressed_tensors.entrypoints.convert import FP8BlockDequantizer

    # Both axes end in a partial tile.
    stored = {
        "layer.weight": (weights(130, 144) * 100).to(torch.float8_e4m3fn),
        "layer.weight_scale_inv": torch.tensor([[0.011, 0.37], [1.9, 0.0023]]),
    }
    decoded = FP8BlockDequantizer(targets=["layer"]).process(dict(stored))
    write("fp8-tiles", stored, decoded, {"quant_method": "fp8", "weight_block_size": [128, 128]})


def modelopt():
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    codes, scales, overall = NVFP4QTensor.quantize(weights(20, 96, dtype=torch.float32), 16)
    decoded = codes.dequantize(scale=scales, double_scale=overall, block_sizes={-1: 16})
    stored = {"weight": codes._quantized_data, "weight_scale": scales, "weight_scale_2": overall}
    write("modelopt-nvfp4", prefixed(stored), {"layer.weight": decoded})


def gpt_oss():
    from torchao.prototype.mx_formats.mx_tensor import to_mx
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    scales, codes = to_mx(weights(3, 10, 96, dtype=torch.bfloat16), torch.float4_e2m1fn_x2, 32)
    blocks, scales = codes.view(torch.uint8).view(3, 10, 3, 16), scales.view(torch.uint8)
    stored = {"experts.down_proj_blocks": blocks, "experts.down_proj_scales": scales}
    decoded = {"experts.down_proj.weight": convert_moe_packed_tensors(blocks, scales).mT}
    write("gpt-oss", stored, decoded, {"quant_method": "mxfp4"})


def bitsandbytes():
    from bitsandbytes import functional

    # With K = 96, blocks cross the ends of rows. The double one has two outer blocks.
    cases = {"nf4": (20, 128), "nf4-double": (180, 96), "fp4": (8, 48)}
    for name, shape in cases.items():
        options = {"quant_type": name[:3], "compress_statistics": "double" in name}
        w = weights(*shape, dtype=torch.float32)
        codes, state = functional.quantize_4bit(w, blocksize=64, **options)
        stored = {f"weight.{part}": value for part, value in state.as_dict(packed=True).items()}
        # Its CPU kernel decodes blocks that cross rows wrongly, so it is given one long row.
        state.shape = torch.Size([1, w.numel()])
        decoded = {"layer.weight": functional.dequantize_4bit(codes, state).reshape(shape)}
        write(f"bitsandbytes-{name}", prefixed({"weight": codes, **stored}), decoded)


def mlx():
    import mlx.core as mx

    def as_torch(array):
        if array.dtype == mx.bfloat16:
            return torch.as_tensor(np.array(array.astype(mx.float32))).bfloat16()
        return torch.as_tensor(np.array(array))

    layers = {
        "default": ((12, 128), mx.float16, {"group_size": 64, "bits": 4}),
        "experts": ((2, 6, 64), mx.bfloat16, {"group_size": 32, "bits": 8}),
        **{f"b{n}": ((4, 128), mx.float32, {"group_size": 32, "bits": n}) for n in (2, 3, 5, 6)},
        "mxfp4": ((4, 64), mx.bfloat16, {"group_size": 32, "bits": 4, "mode": "mxfp4"}),
        "nvfp4": ((4, 64), mx.bfloat16, {"group_size": 16, "bits": 4, "mode": "nvfp4"}),
        "mxfp8": ((4, 64), mx.bfloat16, {"group_size": 32, "bits": 8, "mode": "mxfp8"}),
    }
    stored, decoded, settings = {}, {}, {}
    for name, (shape, dtype, options) in layers.items():
        parts = mx.quantize(mx.array(weights(*shape).numpy()).astype(dtype), **options)
        for part, array in zip(("weight", "scales", "biases"), parts, strict=False):
            stored[f"{name}.{part}"] = as_torch(array)
        # In half precision MLX rounds the product too, before it adds the bias.
        wide = [part.astype(mx.float32) if part.dtype == dtype else part for part in parts]
        decoded[f"{name}.weight"] = as_torch(mx.dequantize(*wide, **options))
        settings |= options if name == "default" else {name: options}
    write("mlx", stored, decoded, settings, key="quantization")


def comfy():
    """comfy-kitchen's tensors. The marks, and the older names, follow ComfyUI's source."""
    from comfy_kitchen.tensor import QuantizedTensor

    def layer(name, shape, layout, **options):
        w = QuantizedTensor.from_float(weights(*shape, dtype=torch.float32), layout, **options)
        return w.state_dict(f"{name}.weight"), {f"{name}.weight": w.dequantize().half()}

    # Its scales fill two of cuBLAS's tiles in each direction, the second only in part.
    stored, decoded = layer("layer", (144, 80), "TensorCoreNVFP4Layout")
    marks = json.dumps({"format_version": "1.0", "layers": {"layer": {"format": "nvfp4"}}})
    write("comfy-nvfp4", stored, decoded, metadata={"_quantization_metadata": marks})

    stored, decoded = layer("layer", (8, 32), "TensorCoreFP8Layout", scale="recalculate")
    stored["layer.scale_weight"] = stored.pop("layer.weight_scale")
    write("comfy-scaled-fp8", stored, decoded)

    cases = {
        "nvfp4": ((16, 32), "TensorCoreNVFP4Layout", {}),
        "mxfp8": ((32, 64), "TensorCoreMXFP8Layout", {}),
        "float8_e4m3fn": ((4, 32), "TensorCoreFP8Layout", {"scale": "recalculate"}),
        "int8_tensorwise": ((4, 32), "TensorWiseINT8Layout", {"per_channel": True}),
    }
    stored, decoded = {}, {}
    for name, (shape, layout, options) in cases.items():
        parts, values = layer(name, shape, layout, **options)
        mark = torch.tensor(list(json.dumps({"format": name}).encode()), dtype=torch.uint8)
        stored |= parts | {f"{name}.comfy_quant": mark}
        decoded |= values
    write("comfy-mixed", stored, decoded)


def gptqmodel_fp8():
    from gptqmodel.nn_modules.qlinear.fp8 import TorchFP8Linear
    from gptqmodel.quantization.config import FP8Config

    for method, tile in ("row", None), ("block", [16, 32]):
        options = {"weight_scale_method": method, "weight_block_size": tile}
        layer = TorchFP8Linear(8, -1, True, False, 64, 32, **options)
        layer.pack_original(linear_of(weights(32, 64)), None, None)
        decoded = {"layer.weight": layer.dequantize_weight(dtype=torch.float32).T.half()}
        settings = FP8Config(offload_to_disk=False, **options).to_dict()
        del settings["meta"]
        write(f"gptqmodel-fp8-{method}", prefixed(layer.state_dict()), decoded, settings)


def transformers_fp8():
    from torchao.prototype.mx_formats.mx_tensor import to_mx
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=(16, 32))
    quantizer = SimpleNamespace(quantization_config=config)
    decode, name = Fp8Dequantize(quantizer)._dequantize_one, "experts.down_proj"
    stored = Fp8Quantize(quantizer).convert({name: [weights(2, 32, 64)]})
    decoded = {name: decode(stored[name], stored[f"{name}_scale_inv"], torch.float16)}
    write("fp8-experts", stored, decoded, config.to_dict())

    # DeepSeek-V4's experts. No writer is published, so torchao's codes get its names and types.
    scales, codes = to_mx(weights(10, 96, dtype=torch.bfloat16), torch.float4_e2m1fn_x2, 32)
    stored = {"w1.weight": codes.view(torch.int8), "w1.scale": scales}
    settings = FineGrainedFP8Config(scale_fmt="ue8m0", expert_dtype="fp4").to_dict()
    write("deepseek-v4", stored, {"w1.weight": decode(*stored.values())}, settings)


def auto_round():
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    w = weights(32, 64) + 0.05 * (-1) ** torch.arange(64)  # it cannot store a zero point of 0
    scales, zeros, rounded = affine(w, 4, torch.arange(64) // 32)
    layers = {}
    for packing, module in (
        ("auto_round:auto_gptq", qlinear_torch_zp),
        ("auto_round", qlinear_torch),
    ):
        layers[packing] = module.QuantLinear(4, 32, 64, 32, False)
        layers[packing].device = "cpu"
        layers[packing].pack(linear_of(rounded), scales, zeros.int(), device="cpu")
    layers["auto_round:auto_awq"] = WQLinear_GEMM.from_linear(
        linear_of(rounded), 4, 32, scales=scales.T, zeros=zeros.T, device="cpu"
    )
    for packing, layer in layers.items():
        settings = {
            "quant_method": "auto-round",
            "packing_format": packing,
            "bits": 4,
            "group_size": 128,
            "sym": False,
            "data_type": "int",
            "extra_config": {"layer": {"group_size": 32}},
        }
        decoded = {"layer.weight": layer(torch.eye(64, dtype=torch.float16)[None])[0].T}
        name = packing.replace(":auto", "").replace("_", "-")
        write(name, prefixed(layer.state_dict()), decoded, settings)


def modelopt_exports():
    from modelopt.torch import quantization
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.export.quant_utils import from_quantized_weight, get_quant_config
    from modelopt.torch.export.unified_export_hf import _export_quantized_weight
    from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor

    def tiles(w, codes, scales):
        coded = FP8QTensor(w.shape, w.dtype, codes)
        return coded.dequantize(scale=scales.squeeze(), block_sizes={-1: 128, -2: 128})

    def mxfp4(w, codes, scales):
        return MXFP4QTensor(w.shape, w.dtype, codes).dequantize(scale=scales, block_sizes={-1: 32})

    def int8(w, codes, scales):
        return from_quantized_weight(codes, scales, "int8_wo", w.dtype)

    cases = {
        "fp8-tiles": (quantization.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG, (130, 144), tiles),
        "mxfp4": (quantization.MXFP4_DEFAULT_CFG, (8, 64), mxfp4),
        "int8": (quantization.INT8_WEIGHT_ONLY_CFG, (8, 64), int8),
    }
    for name, (recipe, shape, decode) in cases.items():
        w = weights(*shape, dtype=torch.float32)
        model = quantization.quantize(torch.nn.ModuleDict({"layer": linear_of(w)}), recipe)
        settings = convert_hf_quant_config_format(get_quant_config(model))
        _export_quantized_weight(model.layer, w.dtype)
        stored = {"weight": model.layer.weight, "weight_scale": model.layer.weight_scale}
        decoded = {"layer.weight": decode(w, *stored.values()).half()}
        write(f"modelopt-{name}", prefixed(stored), decoded, settings)


def mlx_experts():
    import mlx.core as mx
    from mlx_lm.models.switch_layers import SwitchLinear

    dense, options = SwitchLinear(32, 4, 2, bias=False), {"group_size": 16, "bits": 4}
    dense.weight = mx.array(weights(2, 4, 32, dtype=torch.float32).numpy())
    layer = dense.to_quantized(**options, mode="nvfp4", global_scale=True)
    experts = [
        mx.dequantize(
            codes, scales, **options, mode="nvfp4", global_scale=overall, dtype=mx.float32
        )
        for codes, scales, overall in zip(
            layer.weight, layer.scales, layer.global_scale, strict=True
        )
    ]
    stored = {name: torch.as_tensor(np.array(part)) for name, part in layer.parameters().items()}
    decoded = {"layer.weight": torch.as_tensor(np.array(experts)).half()}
    options["mode"] = "nvfp4"
    settings = options | {"layer": options | {"global_scale": True}}
    write("mlx-nvfp4-experts", prefixed(stored), decoded, settings, key="quantization")


MAKERS = (
    gptq, awq, compressed_tensors, fp8_tiles, modelopt, gpt_oss, bitsandbytes, mlx, comfy,
    gptqmodel_fp8, transformers_fp8, auto_round, modelopt_exports, mlx_experts,
)  # fmt: skip

if __name__ == "__main__":
    torch.manual_seed(0)
    for make in MAKERS:
        if make.__name__ in sys.argv[1:] or not sys.argv[1:]:
            make()
