"""Prints a digest of the PTX or assembly of a sample of every kernel family. It needs no GPU.

    python tests/fingerprints.py [PATTERN] [FOLDER] > before.txt

Run it before and after a change that should only move or rename code, and compare the lines.
`PATTERN` is a regular expression that picks kernels by label. `FOLDER` receives the listings.
"""

import hashlib
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np

import tilequant as tq
from tilequant.ops.dispatch import strategies
from tilequant_kernels.cpu import resample as cpu_resample
from tilequant_kernels.cpu.gemm import conv, loops, pack_x
from tilequant_kernels.cpu.gemm.params import NO_GEMM_PARAMS
from tilequant_kernels.cpu.intrinsics.isa import ISAS, Dot
from tilequant_kernels.cpu.intrinsics.njit import optimized
from tilequant_kernels.cpu.quantize import blocks
from tilequant_kernels.cpu.quantize import encode as cpu_encode
from tilequant_kernels.cpu.storage import pack, repack
from tilequant_kernels.cuda import resample as cuda_resample
from tilequant_kernels.cuda.gemm import planning
from tilequant_kernels.cuda.gemm.grouped import gather_x, sort_rows
from tilequant_kernels.cuda.gemm.launch import kernel_of
from tilequant_kernels.cuda.gemm.sm90 import quantize_x
from tilequant_kernels.cuda.intrinsics.portable import FLOAT16, FLOAT32
from tilequant_kernels.cuda.quantize import encode as cuda_encode
from tilequant_kernels.cuda.runtime import build, strided_copy
from tilequant_kernels.cuda.storage import pack as cuda_transfer
from tilequant_kernels.cuda.storage import writers
from tilequant_kernels.layout.target import cuda_device
from tilequant_kernels.planning.conv_windows import Convolution
from tilequant_kernels.planning.problem import Grouping, Problem
from tilequant_kernels.planning.resample import NO_RESAMPLING

Listings = Iterator[tuple[str, Callable[[], str]]]

FORMATS = {
    **tq.FORMATS,
    "u3-zero": tq.Format("u3", 48, "bf16", zero_point=True),
    "u5-book": tq.Format("u5", 32, "f32", codebook=np.sinh(np.linspace(2, -2, 32))),
}
WINDOW = Convolution((8, 1, 14, 14), (1, 1, 3, 3), (1,) * 4, (0, 0, 1, 1), (1,) * 4, 256)


def routed(tokens):
    routes = Grouping("routes", (tokens, 4), (1, 0), (0, 0))
    return Problem(4 * tokens, 2880, 2880, matrices=32, grouping=routes)


PROBLEMS = {
    **{f"m{m}": Problem(m, 14336, 4096) for m in (1, 16, 64, 4096)},
    **{f"routed{tokens}": routed(tokens) for tokens in (1, 64, 512)},
    "transposed": Problem(512, 4096, 4096, transposed=True),
    "conv": Problem(1568, 256, 2304, convolution=WINDOW),
}
# Capability, format, problem, the dtype of x, and perhaps a strategy or a type to quantize x to.
CUDA_GEMMS = """
90 int4 m1 float16; 90 q4_0 m16 bfloat16; 90 q8_0 m1 bfloat16; 90 q5_k m1 float16
90 iq4_nl m1 float16; 90 nf4 m16 bfloat16; 90 mxfp4 m1 bfloat16; 90 nvfp4 m16 float16
90 mxfp4 m1 float16 reinterpreted; 90 fp8_e4m3 m1 bfloat16; 80 mxfp6_e2m3 m1 float16
90 u5-book m1 float16; 120 mxfp4 m1 float16; 80 int4 m4096 float16; 90 q4_k m64 float16
90 q8_0 m4096 bfloat16; 90 int4 m4096 float16 int8; 90 mxfp4 m4096 float16 fp8
90 fp8_block m4096 float16 fp8; 90 int2 m4096 float16 fp8; 90 nvfp4 transposed float16
90 u3-zero transposed bfloat16; 90 int4 routed1 float16; 80 int4 routed64 float16
90 int4 routed512 float16; 90 int4 conv float16; 75 q4_k m64 float32; 90 mxfp8 routed64 float32
90 int8 conv float32; 120 nvfp4 transposed float32
"""
# Instruction set, format, and the type of x in the micro-kernel.
CPU_GEMMS = """
avx2 q4_0 int8; avx2 q8_0 int8; avx2 nvfp4 float32; avx2 nf4 float32; avx2 mxfp8 float32
avx2 u5-book float32; avx512vnni mxfp4 int8; avx512vnni q2_k float32; avx512vnni int8 float32
amx q4_k int8; generic iq4_nl int8; generic mxfp4 float32
"""


def cases(table):
    return [case.split() for case in re.split("[;\n]", table.strip())]


def ptx_of(make, capability, *options):
    return build.to_ptx(make(cuda_device(capability, 132), *options), capability)


def cuda_gemm(capability, name, problem, dtype, variant=None):
    gpu, scheme = cuda_device(int(capability), 132), FORMATS[name].scheme
    field = strategies(scheme.field, gpu).get(variant, scheme.field.read_on(gpu)).placed()
    x_type = variant if variant in ("int8", "fp8") else None
    typed = PROBLEMS[problem]._replace(dtype=dtype)
    make, options = kernel_of(planning.plan_product(gpu, scheme, field, typed, x_type=x_type))
    return ptx_of(make, gpu.capability, *options)


def cuda_listings() -> Listings:
    for case in cases(CUDA_GEMMS):
        yield "gemm " + " ".join(case), partial(cuda_gemm, *case)
    for name in ("nvfp4", "q5_1", "nf4"):
        scheme, recipe = FORMATS[name].scheme, FORMATS[name].recipe
        options = scheme, recipe, FLOAT16, False, False
        yield f"encode {name}", partial(ptx_of, cuda_encode.encode_blocks, 90, *options)
    scheme = FORMATS["nvfp4"].scheme
    others = {
        "measure": (cuda_encode.measure_blocks, 256, FLOAT32),
        "pack": (cuda_transfer.write_band, scheme),
        "unpack": (cuda_transfer.read_band, scheme),
        "dequantize": (cuda_transfer.read_values, scheme, FLOAT16),
        "gather rows": (cuda_transfer.pick_rows, scheme),
        "row factors": (writers.row_factors_kernel, scheme),
        "sort": (sort_rows.sort_rows_kernel, 8, 64),
        "gather x": (gather_x.gather_x_kernel, 80),
        "x to int8": (quantize_x.quantize_rows, "float16", "int8"),
        "x to fp8": (quantize_x.quantize_rows, "bfloat16", "fp8"),
        "copy": (strided_copy.copy_elements,),
        "resample": (cuda_resample.resample_values,),
    }
    for label, (make, *options) in others.items():
        yield label, partial(ptx_of, make, 90, *options)


def assembly_of(isa, make, example, *options):
    llvm.initialize_native_asmparser()
    features = ",".join(f"+{name}" for name in isa.needs)
    machine = llvm.Target.from_default_triple().create_target_machine("x86-64", features, opt=3)
    return machine.emit_assembly(optimized(make(*options), example, "task", machine))


def cpu_listings() -> Listings:
    for target, name, x_type in cases(CPU_GEMMS):
        isa, scheme = ISAS[target], FORMATS[name].scheme
        field = scheme.field.read_on(tq.devices()[0]).placed()
        make = loops.multiply_int8 if x_type == "int8" else loops.multiply_float
        mr = isa.mr_choices(scheme, x_type == "int8")
        job = isa, make, NO_GEMM_PARAMS, scheme, field, isa, mr.staged, mr.fused
        yield f"gemm {target} {name} {x_type}", partial(assembly_of, *job)
    isa, format = ISAS["avx2"], FORMATS["q4_k"]
    scheme, nvfp4 = format.scheme, FORMATS["nvfp4"]
    dot = Dot.of(isa, scheme)
    x_blocks = pack_x.XBlock.of(scheme, dot), pack_x.XBlock.of(scheme, None)
    operands = nvfp4.scheme, nvfp4.scheme.field, isa, isa.float32.staged
    others = {
        "transposed": (loops.multiply_transposed, NO_GEMM_PARAMS, *operands, ()),
        "k-grouped": (loops.multiply_k_grouped, NO_GEMM_PARAMS, *operands, ()),
        "conv": (conv.convolve, conv.NO_CONV_PARAMS, *operands),
        "x to int8": (pack_x.pack_x_panels, NO_GEMM_PARAMS, x_blocks[0], 4, dot, 1.0, False),
        "pack x": (pack_x.pack_x_panels, NO_GEMM_PARAMS, x_blocks[1], 6, None, 1.0, True),
        "pack": (repack.repack_panels, repack.NO_REPACK_PARAMS, isa.nr),
        "unpack": (pack.read_codes, pack.NO_PACK_PARAMS, 7, isa),
        "dequantize": (pack.read_values, pack.NO_PACK_PARAMS, FORMATS["q6_k"].scheme, isa),
        "resample": (cpu_resample.resample_pixels, NO_RESAMPLING),
    }
    for one in (format, nvfp4):
        options = one.scheme, one.recipe, False, False, isa
        others[f"encode {one}"] = cpu_encode.encode_blocks, blocks.NO_ENCODE_PARAMS, *options
    for label, job in others.items():
        yield label, partial(assembly_of, isa, *job)


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def without_names(text):
    """Symbols vary with Python's names: number the functions, and name constants by content."""
    text = re.sub(r"(?m)^\s*(//|\.(file|common|loc)\b).*\n|[ \t]+(//|#) .*$", "", text)
    seen, constant = {}, r"(?m)^\.const .* ([\w$]+)(\[.*)\n"
    text = re.sub(r"\w*_ZN\w+", lambda name: seen.setdefault(name[0], f"f{len(seen)}"), text)
    tables = {name: digest(values) for name, values in re.findall(constant, text)}
    return re.sub(r"[\w$]+", lambda word: tables.get(word[0], word[0]), re.sub(constant, "", text))


def main(pattern="", folder=None):
    for backend, listings in [("cuda", cuda_listings()), ("cpu", cpu_listings())]:
        for label, compile_listing in listings:
            if re.search(pattern, label := f"{backend} {label}"):
                text = without_names(compile_listing())
                print(digest(text), label, flush=True)
                if folder:
                    Path(folder, label.replace(" ", "_")).write_text(text)


if __name__ == "__main__":
    main(*sys.argv[1:])
