"""The tuned kernels compile for every architecture, with no GPU, to the instructions intended."""

import numpy as np
import pytest

import tilequant as tq
from gpu_support import ALL_FORMATS, BFLOAT16
from small_numbers import COMPILED
from support import quantized_like
from tilequant_kernels.cuda.intrinsics.isa import SIMULATED
from tilequant_kernels.layout.target import cuda_device
from tilequant_kernels.planning.conv_windows import Convolution
from tilequant_kernels.planning.problem import Grouping, Problem

pytest.importorskip("numba_cuda")
pytestmark = pytest.mark.skipif(SIMULATED, reason="the simulator compiles nothing")

F16, F32 = np.float16, np.float32
CASES = [
    ("sm_80", "int4", 1, F16, "mma.sync.aligned.m16n8k16"),
    ("sm_80", "q8_0", 16, BFLOAT16, "fma.rn.bf16x2"),
    ("sm_80", "fp8_e4m3", 100, F16, "mma.sync.aligned.m16n8k16"),
    ("sm_80", "q4_k", 8, BFLOAT16, "cp.async.ca"),
    ("sm_89", "fp8_e5m2", 1, BFLOAT16, "cvt.rn.f16x2.e5m2x2"),
    ("sm_89", "nvfp4", 16, F16, "cvt.rn.f16x2.e4m3x2"),
    ("sm_90a", "mxfp4", 1, BFLOAT16, "griddepcontrol.wait"),
    ("sm_90a", "u7 book", 1, F16, "mma.sync.aligned.m16n8k16"),
    ("sm_90a", "q4_0", 4096, F16, "wgmma.mma_async"),
    ("sm_90a", "int8", 64, BFLOAT16, "wgmma.mma_async"),
    ("sm_90a", "q5_k", 64, F16, "cp.async.bulk.tensor"),
    ("sm_90a", "iq1_s", 1, F16, "mma.sync.aligned.m16n8k16"),
    ("sm_90a", "iq2_xs", 4096, BFLOAT16, "wgmma.mma_async"),
    ("sm_90a", "iq4_xs", 4096, BFLOAT16, "wgmma.mma_async"),
    ("sm_100a", "mxfp4", 1, F16, "cvt.rn.f16x2.e2m1x2"),
    ("sm_100a", "nf4", 64, BFLOAT16, "linked_"),
    ("sm_86", "nf4", 64, F32, "ld.shared.v4"),
    ("sm_120a", "nvfp4", 16, BFLOAT16, "cvt.rn.f16x2.e2m1x2"),
    ("sm_120a", "mxfp6_e2m3", 1, F16, "mma.sync.aligned.m16n8k16"),
    ("sm_120a", "mxfp4", 1, F32, "cvt.rn.f16x2.e2m1x2"),
    ("sm_90a", "q4_k", 1, F32, "0x1c1f"),  # a shuffle within a quad
    ("sm_90a", "e7m0", 1, BFLOAT16, "mma.sync.aligned.m16n8k16"),
    ("sm_75", "int4", 1, F16, "fma.rn.f32"),
]


def compiled(make, capability, *options):
    from tilequant_kernels.cuda.runtime import build

    text = build.to_ptx(make(cuda_device(capability, 1), *options), capability)
    code, log = build.assemble(text, capability)
    assert code.startswith(b"\x7fELF")
    assert "Performance Loss" not in log  # wgmmas run one at a time, or registers not borrowed
    return text


@pytest.mark.parametrize(("target", "name", "m", "dtype", "instruction"), CASES)
def test_the_planned_kernel_compiles(target, name, m, dtype, instruction):
    from tilequant_kernels.cuda.gemm.launch import kernel_of

    format = (ALL_FORMATS | COMPILED)[name]
    w = quantized_like(np.zeros((1, 4096), F32), format)[[0] * 1024]
    plan = tq.explain(np.zeros((m, 4096), dtype), w.T, target=target)
    make, options = kernel_of(plan)
    text = compiled(make, plan.device.capability, *options)
    assert instruction in text
    if plan.kernel != "plain":
        assert ".local" not in text  # every loop unrolled, so every array is in registers
    if plan.kernel == "wgmma":  # these become calls, and a call serialises the wgmmas
        assert not any(division in text for division in ("div.s64", "div.u64", "div.rn"))


@pytest.mark.parametrize("rows", [(9, 16), (4096, 4001)])
def test_a_new_m_in_the_same_tiles_never_recompiles(monkeypatch, rows):
    from tilequant_kernels.cuda.gemm.launch import kernel_of
    from tilequant_kernels.cuda.runtime import build

    w = tq.quantize(np.zeros((4096, 1024), F32), "int4")

    def cubin_for(m):
        make, options = kernel_of(tq.explain(np.zeros((m, 1024), F16), w.T, target="sm_90"))
        return build.cubin(make, cuda_device(90, 1), *options)

    first = cubin_for(rows[0])
    monkeypatch.setattr(build, "to_ptx", lambda *_: pytest.fail("It compiled again."))
    assert cubin_for(rows[1]) == first


@pytest.mark.parametrize(
    ("name", "activations", "instruction"),
    [("int4", "int8", "k32.s32.s8.s8"), ("mxfp4", "fp8", "k32.f32.e4m3.e4m3")],
)
def test_the_8_bit_kernels_compile(name, activations, instruction):
    from tilequant_kernels.cuda.gemm import planning
    from tilequant_kernels.cuda.gemm.launch import kernel_of
    from tilequant_kernels.cuda.gemm.sm90 import quantize_x

    device, scheme = cuda_device(90, 132), tq.FORMATS[name].scheme
    problem, field = Problem(4096, 28672, 8192, "float16"), scheme.field.read_on(device).placed()
    plan = planning.plan_product(device, scheme, field, problem, x_type=activations)
    make, options = kernel_of(plan)
    assert instruction in compiled(make, 90, *options)
    assert ".local" not in compiled(quantize_x.quantize_rows, 90, "bfloat16", activations)


def test_the_kernels_for_stream_k_and_for_splitting_x_compile():
    from tilequant_kernels.cuda.gemm import planning
    from tilequant_kernels.cuda.gemm.launch import kernel_of
    from tilequant_kernels.cuda.gemm.sm80 import split_x

    device, scheme = cuda_device(90, 132), tq.FORMATS["nf4"].scheme
    problem = Problem(4096, 4096, 4096, "float16")
    every = planning.wgmma_tilings(device, scheme, problem)
    *_, tiling = (one for one in every if one.config.stream_k and one.shared_codebook)
    make, options = kernel_of(planning.planned(device, scheme, scheme.field, problem, tiling))
    assert "st.release.gpu" in compiled(make, 90, *options)
    assert ".local" not in compiled(split_x.split_rows, 80)


def test_a_second_codebook_gets_the_same_cubin(monkeypatch):
    from tilequant_kernels.cuda.intrinsics.portable import FLOAT16
    from tilequant_kernels.cuda.runtime import build
    from tilequant_kernels.cuda.storage import pack

    def cubin_for(power):
        scheme = tq.Format("u3", 64, "f16", codebook=np.linspace(0.1, 1.2, 8) ** power).scheme
        return build.cubin(pack.read_values, cuda_device(90, 1), scheme, FLOAT16)

    first = cubin_for(1)
    monkeypatch.setattr(build, "to_ptx", lambda *_: pytest.fail("It compiled again."))
    assert cubin_for(2) == first
    assert b"linked_const" in first


@pytest.mark.parametrize("capability", [80, 120])
def test_the_blocked_kernel_compiles(capability):
    from tilequant_kernels.cuda.gemm import planning
    from tilequant_kernels.cuda.gemm.launch import kernel_of
    from tilequant_kernels.cuda.gemm.sm80 import large_m

    device, scheme = cuda_device(capability, 108), tq.FORMATS["nvfp4"].scheme
    problem, field = Problem(4096, 4096, 4096, "float16"), scheme.field.read_on(device).placed()
    make, options = kernel_of(planning.plan_product(device, scheme, field, problem))
    assert make is large_m.large_m_kernel
    assert ("cvt.rn.f16x2.e2m1x2" in compiled(make, capability, *options)) == (capability == 120)


def routed(tokens):
    grouping = Grouping("routes", (tokens, 4), (1, 0), (0, 0))
    return Problem(4 * tokens, 2880, 2880, "bfloat16", matrices=32, grouping=grouping)


WINDOW = Convolution((8, 1, 14, 14), (1, 1, 3, 3), (1,) * 4, (0, 0, 1, 1), (1,) * 4, 256)


@pytest.mark.parametrize(
    ("capability", "problem", "instruction"),
    [
        (80, routed(1), "match.any"),
        (120, routed(64), "mma.sync"),
        (90, routed(512), "wgmma"),
        (90, Problem(512, 4096, 4096, "float16", transposed=True), "wgmma"),
        (89, Problem(1568, 256, 2304, "float16", convolution=WINDOW), "ldmatrix"),
    ],
)
def test_other_ways_of_addressing_compile(capability, problem, instruction):
    from tilequant_kernels.cuda.gemm import planning
    from tilequant_kernels.cuda.gemm.launch import kernel_of

    device, scheme = cuda_device(capability, 100), tq.FORMATS["mxfp4"].scheme
    plan = planning.plan_product(device, scheme, scheme.field.read_on(device).placed(), problem)
    make, options = kernel_of(plan)
    assert instruction in compiled(make, capability, *options)


def test_the_kernels_that_list_rows_compile():
    from tilequant_kernels.cuda.gemm.grouped import gather_x, sort_rows

    assert "atom.shared" in compiled(sort_rows.sort_rows_kernel, 80, 8, 64)
    assert "griddepcontrol" in compiled(gather_x.gather_x_kernel, 90, 80)


def test_the_kernels_for_float64_compile():
    from tilequant_kernels.cuda import doubles
    from tilequant_kernels.cuda.runtime import strided_copy

    assert "mul.rn.f64" in compiled(doubles.add_products, 75)
    assert "cvt.rn.f32.f64" not in compiled(strided_copy.copy_elements, 90, True)


def test_the_kernel_that_unpacks_files_compiles():
    from tilequant_kernels.cuda.storage import repack

    assert "st.global" in compiled(repack.unpack_rows, 75)


@pytest.mark.parametrize("name", ["nvfp4", "q5_1"])
def test_the_portable_kernels_compile(name):
    from tilequant_kernels.cuda.intrinsics.portable import FLOAT16
    from tilequant_kernels.cuda.quantize import encode
    from tilequant_kernels.cuda.storage import pack, writers

    format = tq.FORMATS[name]
    for make in (
        pack.write_band,
        pack.read_band,
        pack.pick_rows,
        writers.row_factors_kernel,
    ):
        assert "st.global" in compiled(make, 75, format.scheme)
    assert ".local" not in compiled(pack.read_values, 75, format.scheme, FLOAT16)
    text = compiled(encode.encode_blocks, 75, format.scheme, format.recipe, FLOAT16, False, False)
    assert ".local" not in text
    if name == "q5_1":  # which multiplies and adds, and divides nowhere but in its rule
        assert "fma." not in text  # it would round unlike the CPU


@pytest.mark.parametrize(
    ("capability", "m", "steps"),
    [
        (80, 1, ("silu", "paired", "float16", "float32")),
        (120, 512, ("gelu", "loaded")),
        (90, 512, ("gelu_tanh", "paired", "float16")),
    ],
)
def test_fused_products_compile(capability, m, steps):
    from tilequant_kernels.cuda.gemm import planning
    from tilequant_kernels.cuda.gemm.configs import Steps
    from tilequant_kernels.cuda.gemm.launch import kernel_of
    from tilequant_kernels.storage.base import RangeFlags

    device, scheme = cuda_device(capability, 100), tq.FORMATS["q4_0"].scheme
    problem, field = Problem(m, 4096, 4096, "float16"), scheme.field.read_on(device).placed()
    plan = planning.plan_product(device, scheme, field, problem)
    plan = planning.with_steps(plan, RangeFlags(), Steps(*steps))
    assert plan.steps == Steps(*steps)
    make, options = kernel_of(plan)
    assert ".local" not in compiled(make, capability, *options)


@pytest.mark.parametrize(
    ("capability", "tiles", "instruction"),
    [(80, (8, 1, False), "mma.sync"), (120, (8, 2, True), "mma.sync"), (75, (), "fma.rn.f32")],
)
def test_attention_compiles(capability, tiles, instruction):
    from tilequant_kernels.cuda.attention import append, simt, sm80, spans
    from tilequant_kernels.cuda.attention.planning import Config
    from tilequant_kernels.cuda.intrinsics.portable import FLOAT16, FLOAT64

    config, keys = Config(FLOAT16, FLOAT16, FLOAT64, 4, *tiles), tq.FORMATS["q8_0"]
    device, schemes = cuda_device(capability, 1), (keys.scheme, tq.FORMATS["q4_0"].scheme)
    operands = [part for one in schemes for part in (one, one.field.read_on(device).placed())]
    text = compiled(sm80.mma_kernel if tiles else simt.simt_kernel, capability, *operands, config)
    assert instruction in text
    assert ".local" not in text
    assert "st.global" in compiled(spans.merge_spans, capability, config)
    options = keys.scheme, keys.recipe, FLOAT16, FLOAT64
    assert "st.global" in compiled(append.append_rows, capability, *options)


def test_the_kernels_that_select_compile():
    from tilequant_kernels.cuda.intrinsics.portable import FLOAT16
    from tilequant_kernels.cuda.search import norms, rescore, select

    for make, capability in (
        (select.scan_span, 75),
        (select.merge_lists, 120),
        (select.pick_best, 90),
    ):
        text = compiled(make, capability)
        assert "atom." in text
        assert "ld.global.nc" not in text  # a list is read again after other threads write it
    assert "sqrt" in compiled(norms.find_terms, 90)
    scheme = tq.FORMATS["q4_0"].scheme
    assert ".local" not in compiled(rescore.rescore_tiles, 75, scheme, scheme.field, FLOAT16)


@pytest.mark.parametrize(("capability", "m"), [(75, 1), (80, 1), (90, 256)])
def test_a_search_keeps_maxima_in_the_product(capability, m):
    from tilequant_kernels.cuda.gemm import planning
    from tilequant_kernels.cuda.gemm.configs import Steps
    from tilequant_kernels.cuda.gemm.launch import kernel_of

    device, scheme = cuda_device(capability, 100), tq.FORMATS["int8"].scheme
    problem, steps = Problem(m, 100_000, 384, "float16"), Steps(metric="cosine")
    field = scheme.field.read_on(device).placed()
    make, options = kernel_of(planning.plan_product(device, scheme, field, problem, steps=steps))
    text = compiled(make, capability, *options)
    assert "max.f32" in text
    assert not any(slow in text for slow in (".local", "div.rn"))
