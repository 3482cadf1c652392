"""Quantize a model's blocks with auto-round or llm-compressor's GPTQ, and save them as floats.

    pip install auto-round==0.16.1 llmcompressor==0.15.0
    python benchmarks/calibration_peers.py CALIBRATION.txt FOLDER auto-round int4

Run it in an environment of its own, because the peers pin transformers. The file holds the
dequantized float32 weights of the blocks' linear layers, under their names in the state dict.
"""

import argparse
import json
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, Conv1D

LENGTH = 256
GROUPS = {"int4": 128, "int4g64": 64, "nvfp4": 16}
PACKAGES = {"auto-round": "auto-round", "llm-compressor": "llmcompressor"}
INT4 = torch.arange(-8.0, 8.0)
E2M1 = torch.tensor([-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6])
Settings = dict[str, Any]


def auto_round(
    model: torch.nn.Module, tokenizer: Any, rows: torch.Tensor, options: argparse.Namespace
) -> Settings:
    from auto_round import AutoRound

    # The "NVFP4" preset quantizes activations too, even when given act_bits=16 beside it.
    scheme = {
        "data_type": "nv_fp" if options.format == "nvfp4" else "int",
        "bits": 4,
        "sym": True,
        "group_size": GROUPS[options.format],
        "act_bits": 16,
    }
    settings = {
        "scheme": scheme,
        "iters": options.iterations,
        "batch_size": options.batch,
        "enable_alg_ext": options.alg_ext,
        "nsamples": len(rows),
        "seqlen": LENGTH,
    }
    tuner = AutoRound(
        model,
        tokenizer,
        dataset=list(rows.split(1)),
        device_map="cpu",
        low_cpu_mem_usage=False,
        **settings,
    )
    tuner.quantize()
    return settings | {"amp": tuner.amp}


def llm_compressor(
    model: torch.nn.Module, tokenizer: Any, rows: torch.Tensor, options: argparse.Namespace
) -> Settings:
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier

    nvfp4 = options.format == "nvfp4"
    scheme = preset_name_to_scheme("NVFP4A16" if nvfp4 else "W4A16", ["Linear"])
    scheme.weights.group_size = GROUPS[options.format]
    if not nvfp4:
        scheme.weights.scale_dtype = torch.float16
    # The default observer takes each group's range. These search for the scale, and do better.
    observer = "nvfp4_expanded_imatrix" if nvfp4 else "imatrix_mse"
    settings = {
        "actorder": "static",
        "dampening_frac": 0.01,
        "weight_observer": options.observer or observer,
    }
    recipe = GPTQModifier(config_groups={"blocks": scheme}, ignore=["lm_head"], **settings)
    samples = [{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in rows]
    loader = torch.utils.data.DataLoader(samples)
    oneshot(model=model, processor=tokenizer, dataset=loader, recipe=recipe)
    return settings


def replace_conv1d(model: torch.nn.Module) -> set[str]:
    """Make GPT-2's Conv1D layers Linear, which llm-compressor needs, and return their names."""
    layers = {name: one for name, one in model.named_modules() if isinstance(one, Conv1D)}
    for name, layer in layers.items():
        linear = torch.nn.Linear(*layer.weight.shape)
        linear.load_state_dict({"weight": layer.weight.T, "bias": layer.bias})
        model.set_submodule(name, linear)
    return set(layers)


def dequantized(name: str, layer: torch.nn.Module, format: str) -> tuple[torch.Tensor, int]:
    """Return a layer's levels times its scales in float32, and its size in bits.

    auto-round leaves that product rounded to bfloat16, an error that its files do not have.
    A layer that the peer skipped has no scales, or weights between the levels, and is refused.
    """
    weight = layer.weight.detach().float()
    scales = getattr(layer, "weight_scale", getattr(layer, "scale", None))
    if scales is None:
        raise RuntimeError(f"{name} has no scales: the peer skipped it.")
    scales = scales.detach().float().reshape(len(weight), -1)
    if format == "nvfp4":
        levels, stored, bits = E2M1, scales.to(torch.float8_e4m3fn), 8 * scales.numel() + 32
        scales = stored.float() / layer.weight_global_scale.detach()
    else:
        levels, scales, bits = INT4, scales.half().float(), 16 * scales.numel()
    scales = scales.repeat_interleave(GROUPS[format], 1)[:, : weight.shape[1]]
    exact = scales * levels[torch.bucketize(weight / scales, (levels[1:] + levels[:-1]) / 2)]
    if not torch.allclose(weight, exact, rtol=2**-7, atol=0):
        raise RuntimeError(f"{name} has weights that are not {format}'s levels times its scales.")
    return exact, bits + 4 * weight.numel()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("peer", choices=PACKAGES)
    parser.add_argument("format", choices=GROUPS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--iterations", type=int, default=200, help="auto-round's, per block")
    parser.add_argument("--batch", type=int, default=8, help="auto-round's rows per iteration")
    parser.add_argument("--alg-ext", action="store_true", help="auto-round's SignRoundV2")
    parser.add_argument("--observer", help="how llm-compressor chooses scales")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    text = options.text.read_text(encoding="utf-8")[: 10 * options.tokens]
    rows = torch.tensor(tokenizer(text, verbose=False).input_ids[: options.tokens]).view(-1, LENGTH)
    transposed = replace_conv1d(model)
    blocks = next(n for n, one in model.named_modules() if isinstance(one, torch.nn.ModuleList))
    modules = model.get_submodule(blocks).named_modules(prefix=blocks)
    names = [name for name, one in modules if isinstance(one, torch.nn.Linear)]

    quantize = auto_round if options.peer == "auto-round" else llm_compressor
    start = time.perf_counter()
    settings = quantize(model, tokenizer, rows, options)
    seconds = time.perf_counter() - start

    weights, bits = {}, 0
    for name in names:
        weight, size = dequantized(name, model.get_submodule(name), options.format)
        weights[f"{name}.weight"] = (weight.T if name in transposed else weight).contiguous()
        bits += size
    metadata = {
        "bits_per_weight": f"{bits / sum(one.numel() for one in weights.values()):.4f}",
        "seconds": f"{seconds:.0f}",
        "version": version(PACKAGES[options.peer]),
        "settings": json.dumps(
            settings | {"tokens": rows.numel(), "threads": torch.get_num_threads()}
        ),
    }
    options.folder.mkdir(parents=True, exist_ok=True)
    stem = f"{Path(options.model).name}.{options.peer}.{options.format}"
    save_file(weights, options.folder / f"{stem}.safetensors", metadata)
    print(f"{stem}: {len(weights)} layers, {metadata}")


if __name__ == "__main__":
    main()
