"""The portable kernels' vocabulary on a real GPU. `simulated_ops.py` has the same names."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda
from numba.cuda import types
from numba.cuda.extending import intrinsic

from tilequant_kernels.codec.decoders import Decoder, Ops
from tilequant_kernels.layout.fields import ConvertedE2M1, Field, Fp8, Quant
from tilequant_kernels.layout.numbers import E4M3, E5M2, UE8M0
from tilequant_kernels.layout.target import cuda_device

from .ptx import device, on_each_half, ptx, registers

__all__ = [
    "atomic_max",
    "device",
    "exchange",
    "fma",
    "load",
    "ops_for",
    "pdl_waiter",
    "registers",
    "store",
    "store_four",
    "to_half",
]

_GLOBAL, _SHARED = 1, 3  # NVVM's address spaces


def _loader(space: int) -> Callable[..., Any]:
    """Make `load(np.uint16, address)`."""

    @intrinsic
    def load(typing_context: Any, kind: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            element = context.get_value_type(signature.return_type)
            return builder.load(builder.inttoptr(values[1], element.as_pointer(space)), typ=element)

        return kind.instance_type(kind, types.int64), emit

    return load


load, load_shared = _loader(_GLOBAL), _loader(_SHARED)


def pdl_waiter(capability: int) -> Callable[[], None]:
    """Make `pdl_wait()`, which lets the next kernel start, and waits for the last one to end."""
    return ptx("griddepcontrol.launch_dependents; griddepcontrol.wait;" * (capability >= 90))


@intrinsic
def store(typing_context: Any, value: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[0], builder.inttoptr(values[1], values[0].type.as_pointer(_GLOBAL)))

    return types.void(value, types.int64), emit


atomic_max = ptx("red.global.max.u32 [$0], $1;", "", "lr")
exchange = ptx("shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", "r", "rr")  # with lane `mine ^ mask`
store_four = ptx("st.global.v4.b32 [$0], {$1, $2, $3, $4};", "", "lrrrr")
fma = ptx("fma.rn.f32 $0, $1, $2, $3;", "f", "fff", pure=True)
to_half = ptx("cvt.rn.f16.f32 $0, $1;", "h", "f", pure=True)

_of_lane = ptx("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "f", "fr")
_from_half = ptx("cvt.f32.f16 $0, $1;", "f", "h", pure=True)
_from_bits = ptx("mov.b32 $0, $1;", "f", "r", pure=True)
_to_bits = ptx("mov.b32 $0, $1;", "r", "f", pure=True)

_from_halves = on_each_half("cvt.f32.f16", "ff")
# The portable decoder's steps, which NVVM would spell in three more instructions.
_from_ue8m0 = ptx(
    "{.reg .b32 t; shl.b32 t, $1, 23; max.u32 t, t, 0x400000; fma.rn.f32 $0, t, 0f00000000, t;}",
    "f",
    "r",
    pure=True,
)


def _table(values: np.ndarray) -> Decoder:
    """Every lane of a warp must look up together."""
    if len(values) > 32:
        return device(lambda code: cuda.const.array_like(values)[code])
    # Constant memory serves one address at a time, so each lane holds an entry and lends it.
    by_lane = np.resize(values, 32)
    return device(lambda code: _of_lane(cuda.const.array_like(by_lane)[cuda.laneid], code))


def _converters(text: str) -> tuple[Decoder, Decoder]:
    """Of one code, and of a pair."""
    convert = ptx(text, "r", "h", pure=True)
    one = device(lambda code: _from_half(convert(code)))
    return one, device(lambda codes: _from_halves(convert(codes)))


@functools.cache
def ops_for(capability: int) -> Ops:
    gpu = cuda_device(capability, 1)
    converters: dict[Field, Decoder] = {Fp8(UE8M0): device(lambda code: _from_ue8m0(code))}
    pair_converters: dict[Field, Decoder] = {}
    for number in (E4M3, E5M2):
        if number not in gpu.emulated:
            text = f"cvt.rn.f16x2.{number.name.lower()}x2 $0, $1;"
            one, pair_converters[Fp8(number)] = _converters(text)
            converters[Quant(number)] = converters[Fp8(number)] = one
    if gpu.converts_e2m1_pairs:
        text = "{.reg .b8 low, high; mov.b16 {low, high}, $1; cvt.rn.f16x2.e2m1x2 $0, low;}"
        converters[ConvertedE2M1()] = _converters(text)[0]
    return Ops(
        jit=device,
        to_float=device(lambda integer: np.float32(np.int32(integer))),
        from_bits=_from_bits,
        from_half=_from_half,
        maximum=device(lambda a, b: np.int64(max(np.int32(a), np.int32(b)))),
        table=_table,
        to_bits=device(lambda value: np.int32(_to_bits(value))),
        truncate=device(lambda value: np.int32(value)),
        above=device(lambda a, b, c, d: c if a > b else d),
        converters=converters,
        pair_converters=pair_converters,
    )
