"""The PTX instructions that the tensor-core kernels use, by name."""

import functools
from typing import NamedTuple

import numpy as np
from numba import cuda

from tilequant_kernels.codec.decoders.ops import Instruction, pair_bits
from tilequant_kernels.layout.numbers import BF16, F16, FloatFormat

from .isa import TENSOR_MAP, pieces
from .ptx import device, on_each_half, ptx, vector

Floats = tuple[np.float32, ...]


def _if(guard: int, text: str) -> str:
    return f"{{.reg .pred p; setp.ne.u32 p, ${guard}, 0; {text.replace('@', '@p ')}}}"


# Bits.
and_xor = ptx("lop3.b32 $0, $1, $2, $3, 0x6A;", "r", "rrr", pure=True)  # (a & b) ^ c
bit_select = ptx("lop3.b32 $0, $1, $2, $3, 0xE4;", "r", "rrr", pure=True)  # a where c, else b
permute_bytes = ptx("prmt.b32 $0, $1, $2, $3;", "r", "rrr", pure=True)
dot_bytes = ptx("dp4a.u32.u32 $0, $1, $2, $3;", "r", "rrr", pure=True)  # a . b + c
# Lane 0's value, in every lane. ptxas then knows it to be uniform, as loops around a wgmma need.
warp_uniform = ptx("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "r", "r")


class Half2(NamedTuple):
    """Arithmetic on pairs of 16-bit floats. sm_80 has only `fma` for bfloat16, so all use that."""

    number: FloatFormat
    name: str  # as PTX spells the type
    fma: Instruction
    pack: Instruction  # (low, high), from float32
    mma: Instruction  # (a, b, sums), m16n8k16
    unpack: Instruction  # to float32

    def pair(self, value: float) -> int:
        """The bits of `value` in both halves."""
        return pair_bits(value, self.number)


@functools.cache
def half2_of(dtype: str) -> Half2:
    number, name = (F16, "f16") if dtype == "float16" else (BF16, "bf16")
    operands = f"{vector(0, 4)}, {vector(4, 4)}, {vector(8, 2)}, {vector(10, 4)}"
    mma = f"mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32 {operands};"
    return Half2(
        number,
        name,
        fma=ptx(f"fma.rn.{name}x2 $0, $1, $2, $3;", "r", "rrr", pure=True),
        pack=ptx(f"cvt.rn.{name}x2.f32 $0, $2, $1;", "r", "ff", pure=True),
        mma=ptx(mma, "ffff", "rrrrrrffff", pure=True),
        unpack=on_each_half(f"cvt.f32.{name}", "ff"),
    )


# From (a, b) to (a, a) and (b, b). ptxas folds this into the operands of half2 arithmetic.
doubled_halves = ptx(
    "{.reg .b16 a, b; mov.b32 {a, b}, $2; mov.b32 $0, {a, a}; mov.b32 $1, {b, b};}",
    "rr",
    "r",
    pure=True,
)

# sm_89: four bytes of E4M3, from two pairs of float16 or from four float32.
_TO_E4M3 = "{{.reg .b16 a, b; {0} a, {1}; {0} b, {2}; mov.b32 $0, {{a, b}};}}"
to_e4m3 = ptx(_TO_E4M3.format("cvt.rn.satfinite.e4m3x2.f16x2", "$1", "$2"), "r", "rr", pure=True)
floats_to_e4m3 = ptx(
    _TO_E4M3.format("cvt.rn.satfinite.e4m3x2.f32", "$2, $1", "$4, $3"), "r", "ffff", pure=True
)
larger_halves = ptx("max.u16x2 $0, $1, $2;", "r", "rr", pure=True)  # sm_90
warp_maximum = ptx("redux.sync.max.u32 $0, $1, -1;", "r", "r")
any_lane = ptx(_if(1, "vote.sync.any.pred p, p, -1; selp.u32 $0, 1, 0, p;"), "r", "r")
exchange_double = ptx(
    "{.reg .b32 a, b; mov.b64 {a, b}, $1; shfl.sync.bfly.b32 a, a, $2, 31, -1;"
    "shfl.sync.bfly.b32 b, b, $2, 31, -1; mov.b64 $0, {a, b};}",
    "d",
    "dr",
)
# Of 8 by 8 halves, in which lane `4g + t` has row `g`, columns `2t` and `2t + 1`.
transposed = ptx("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", "r", "r")

# Memory.
STREAMED = "global.nc.L1::no_allocate"  # each weight is read once, so leave L1 to `x`


def words_loader(space: str, words: int, lanes: int) -> Instruction:
    """Make `load(address, lane, is_wanted)` for one lane's words, stored as `pieces` describes.

    Unwanted words are undefined. Numba has no empty tuple, so zero words come as one.
    """
    if not words:
        return device(lambda address, lane, is_wanted: (np.uint32(0),))
    kind, text = "r" if space == "shared" else "l", ""
    for first, width in pieces(words):
        operand, size = words + (4, 2, 1).index(width), f".v{width}" * (width > 1)
        text += f"@ld.{space}{size}.b32 {vector(first, width)}, [${operand}+{4 * lanes * first}];"
    load = ptx(_if(words + 3, text), "r" * words, 3 * kind + "r", as_tuple=True)
    return device(
        lambda at, lane, wanted: load(at + 16 * lane, at + 8 * lane, at + 4 * lane, wanted)
    )


def float_loader(dtype: str) -> Instruction:
    """Make `load(address, is_wanted)`, which gives a float32. An unwanted one is undefined."""
    name = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64"}[dtype]
    bits = name[-2:]
    widen = {"f32": "mov.b32", "f64": "cvt.rn.f32.f64"}.get(name, f"cvt.f32.{name}")
    return ptx(_if(2, f".reg .b{bits} t; @ld.global.b{bits} t, [$1]; {widen} $0, t;"), "f", "lr")


load_four = ptx(f"ld.global.nc.v4.f32 {vector(0, 4)}, [$4];", "ffff", "l", pure=True)
_ZEROS = "".join(f"mov.b32 ${word}, 0;" for word in range(4))
load_words_or_zeros = ptx(_if(5, f"{_ZEROS} @ld.global.v4.b32 {vector(0, 4)}, [$4];"), "rrrr", "lr")
store_words_if = ptx(_if(5, f"@st.global.v4.b32 [$0], {vector(1, 4)};"), "", "lrrrrr")
load_two = ptx(f"ld.global.v2.f32 {vector(0, 2)}, [$2];", "ff", "l")
copy_sixteen_bytes = ptx(
    "{.reg .v4 .b32 t; ld.global.v4.b32 t, [$1]; st.global.v4.b32 [$0], t;}", "", "ll"
)
load_shared_long = ptx("ld.shared.b64 $0, [$1];", "l", "r")
store_shared_long = ptx("st.shared.b64 [$0], $1;", "", "rl")
store_shared_float = ptx("st.shared.f32 [$0], $1;", "", "rf")
store_shared_word = ptx("st.shared.b32 [$0], $1;", "", "rr")
store_word_if = ptx(_if(2, "@st.global.b32 [$0], $1;"), "", "lrr")
store_two_if = ptx(_if(3, "@st.global.v2.f32 [$0], {$1, $2};"), "", "lffr")
store_float_if = ptx(_if(2, "@st.global.f32 [$0], $1;"), "", "lfr")
store_half_if = ptx(_if(2, "@st.global.b16 [$0], $1;"), "", "lhr")
load_word_from_l2 = ptx("ld.global.cg.b32 $0, [$1];", "r", "l")
prefetch_to_l1_if = ptx(_if(1, "@prefetch.global.L1 [$0];"), "", "lr")
load_shared_four = ptx(f"ld.shared.v4.f32 {vector(0, 4)}, [$4];", "ffff", "r")
store_shared_four = ptx(f"st.shared.v4.f32 [$0], {vector(1, 4)};", "", "rffff")
load_shared_words = ptx(f"ld.shared.v4.b32 {vector(0, 4)}, [$4];", "rrrr", "r")
store_shared_words = ptx(f"st.shared.v4.b32 [$0], {vector(1, 4)};", "", "rrrrr")
_shared_offset = ptx(
    "{.reg .u64 t; cvta.to.shared.u64 t, $1; cvt.u32.u64 $0, t;}", "r", "l", pure=True
)
load_matrices = ptx(f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {vector(0, 4)}, [$4];", "rrrr", "r")
# (target, source, exists, is_wanted): 16 bytes, or zeros if they do not exist. Caching in L1 (.ca)
# is up to 1.6 times faster than not (.cg) at 16 rows.
_COPY = ".reg .pred q; setp.eq.u32 q, $2, 0; @cp.async.ca.shared.global [$0], [$1], 16, q;"
copy_async_if = ptx(_if(3, _COPY), "", "rlrr")
copy_past_l1_if = ptx(_if(3, _COPY.replace(".ca.", ".cg.")), "", "rlrr")
commit_copies = ptx("cp.async.commit_group;")


# Between the thread blocks of one kernel, through L2. A thread that sees a released flag also sees
# what its writer stored before. A warp waits for all its flags, so that ptxas sees no divergence.
store_four_in_l2 = ptx(f"st.global.cg.v4.f32 [$0], {vector(1, 4)};", "", "lffff")
load_four_from_l2 = ptx(f"ld.global.cg.v4.f32 {vector(0, 4)}, [$4];", "ffff", "l")
release_flag = ptx("st.release.gpu.global.b64 [$0], $1;", "", "ll")
acquire_and_clear_flag = ptx(
    "{.reg .pred p; .reg .b64 t; AGAIN: ld.acquire.gpu.global.b64 t, [$0];"
    "setp.ne.b64 p, t, $1; vote.sync.any.pred p, p, -1; @p bra.uni AGAIN; st.global.b64 [$0], 0;}",
    "",
    "ll",
)


@device
def shared_start() -> int:
    """Of the thread block's dynamic shared memory."""
    return _shared_offset(cuda.shared.array(0, np.uint8, alignment=16).ctypes.data)


def copies_waiter(in_flight: int) -> Instruction:
    return ptx(f"cp.async.wait_group {in_flight}; bar.warp.sync -1;")


# sm_90: dependent launch, mbarriers, the Tensor Memory Accelerator (TMA), and clusters.
let_next_kernel_start = ptx("griddepcontrol.launch_dependents;")
wait_for_previous_kernel = ptx("griddepcontrol.wait;")

barrier_init = ptx("mbarrier.init.shared.b64 [$0], $1;", "", "rr")
publish_barriers = ptx("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;")
barrier_arrive_if = ptx(_if(1, "@mbarrier.arrive.shared.b64 _, [$0];"), "", "rr")
barrier_expect = ptx("mbarrier.arrive.expect_tx.shared.b64 _, [$0], $1;", "", "rr")
_WAIT = "{{.reg .pred p; AGAIN: mbarrier.try_wait.parity{}.shared.b64 p, [$0], {}; @!p bra AGAIN;}}"
barrier_wait = ptx(_WAIT.format("", "$1"), "", "rr")

# After `elect`, ptxas knows that one lane issues the TMA copies. With `lane == 0` it would wrap
# each copy in a loop over the active lanes.
is_elected = ptx("{.reg .pred p; elect.sync _|p, -1; selp.u32 $0, 1, 0, p;}", "r")
_BULK = "shared::cluster.global.mbarrier::complete_tx::bytes"
tma_copy_bytes = ptx(f"cp.async.bulk.{_BULK} [$0], [$1], $2, [$3];", "", "rlrr")
tma_copy_box = ptx(f"cp.async.bulk.tensor.2d.{_BULK} [$0], [$1, {{$2, $3}}], [$4];", "", "rlrrr")
tensor_map = ptx(f"{{.reg .u64 t; mov.u64 t, {TENSOR_MAP}; cvta.param.u64 $0, t;}}", "l", pure=True)
prefetch_tensor_map = ptx("prefetch.tensormap [$0];", "", "l")

# Relaxed, because an arrival with release semantics would first fence all of memory.
sync_cluster = ptx("barrier.cluster.arrive.relaxed; barrier.cluster.wait;")
# Stores four floats in the shared memory of a block of the cluster, and counts their bytes on its
# barrier. It takes (offset, barrier, that block's rank, this block's rank, four floats).
send_four = ptx(
    "{.reg .pred p; .reg .u32 t, b; setp.eq.u32 p, $2, $3;"
    f"@p st.shared.v4.f32 [$0], {vector(4, 4)};"
    "mapa.shared::cluster.u32 t, $0, $2; mapa.shared::cluster.u32 b, $1, $2;"
    "@!p st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
    f" [t], {vector(4, 4)}, [b];}}",
    "",
    "rrrrffff",
)
wait_for_neighbours = ptx(_WAIT.format(".acquire.cluster", 0), "", "r")

# sm_90a: warpgroup MMA.
wgmma_fence = ptx("wgmma.fence.sync.aligned;")
_TAKE_TURN, _GIVE_TURN = "bar.sync ${}, 256;", "bar.arrive ${}, 256;"  # between two warpgroups
sync_consumers = ptx("bar.sync 1, $0;", "", "r")  # given how many threads those are
take_turn, give_turn = ptx(_TAKE_TURN.format(0), "", "r"), ptx(_GIVE_TURN.format(0), "", "r")


def wgmma(half2: Half2, block_m: int) -> Instruction:
    """Make `sums = multiply(sums, a, descriptor of b)`, m64 by `block_m` by k16."""
    count = block_m // 2
    operands = f"{vector(0, count)}, {vector(2 * count, 4)}, ${2 * count + 4}"
    shape = f"m64n{block_m}k16.f32.{half2.name}.{half2.name}"
    text = f"wgmma.mma_async.sync.aligned.{shape} {operands}, 1, 1, 1, 0;"
    return ptx(text, "f" * count, "rrrrl", tied=True)


def byte_wgmma(weights: str, block_m: int) -> Instruction:
    """Make `sums = multiply(16 registers of a, descriptor of b, my barrier, the other's barrier)`.

    It waits for its warpgroup's turn on the tensor cores, issues one K block, gives the turn to the
    other warpgroup, and waits for the sums.
    """
    count, is_int8 = block_m // 2, weights == "s8"
    types, signs = ("s32.s8.s8", "") if is_int8 else (f"f32.{weights}.e4m3", ", 1, 1")
    steps = (
        f"add.s64 b, ${count + 16}, {2 * step};"
        f"wgmma.mma_async.sync.aligned.m64n{block_m}k32.{types} {vector(0, count)}, "
        f"{vector(count + 4 * step, 4)}, b, {int(step > 0)}{signs};"
        for step in range(4)
    )
    text = (
        f"{{.reg .b64 b; {_TAKE_TURN.format(count + 17)} wgmma.fence.sync.aligned; {''.join(steps)}"
        f"wgmma.commit_group.sync.aligned; {_GIVE_TURN.format(count + 18)}"
        "wgmma.wait_group.sync.aligned 0;}"
    )
    return ptx(text, ("r" if is_int8 else "f") * count, "r" * 16 + "lrr")


def register_setter(direction: str, count: int) -> Instruction:
    """A warpgroup gives up registers ("dec"), or takes those given up ("inc")."""
    return ptx(f"setmaxnreg.{direction}.sync.aligned.u32 {count};")


def wgmma_waiter(in_flight: int) -> Instruction:
    return ptx(f"wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned {in_flight};")


def pinner(letters: str) -> Instruction:
    """Make `values = pin(values)`: an empty statement that the compiler cannot move code across.

    The values are computed before it and used after it, and nothing is known of where they came
    from.
    """
    return ptx("", letters, tied=True)
