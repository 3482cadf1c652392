"""The portable kernels' vocabulary on a real GPU. `simulated_ops.py` has the same names."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda
from numba.cuda import types
from numba.cuda.extending import intrinsic

from tilequant_kernels.codec.decoders import ptx_scalar_decoders
from tilequant_kernels.codec.decoders.ops import Decoder, InlinePtx, Ops
from tilequant_kernels.jit.linked import link
from tilequant_kernels.layout.target import Device

from .ptx import device, on_each_half, ptx, registers

__all__ = [
    "BASIC_OPS",
    "atomic_add",
    "atomic_and",
    "atomic_max",
    "atomic_or",
    "device",
    "double_from_bits",
    "exchange",
    "exchange_float",
    "exp2",
    "fma",
    "larger",
    "load",
    "load_floats",
    "ops_for",
    "pdl_waiter",
    "prefetch_if",
    "reciprocal",
    "registers",
    "sine_and_cosine",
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


def pdl_waiter(gpu: Device) -> Callable[[], None]:
    """Make `pdl_wait()`, for programmatic dependent launch (PDL). Before sm_90 it does nothing.

    It lets the next kernel start early, then waits until the previous one's writes are visible.
    """
    return ptx("griddepcontrol.launch_dependents; griddepcontrol.wait;" * (gpu.capability >= 90))


def _storer(space: int) -> Callable[..., None]:
    @intrinsic
    def store(typing_context: Any, value: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            builder.store(values[0], builder.inttoptr(values[1], values[0].type.as_pointer(space)))

        return types.void(value, types.int64), emit

    return store


store, store_shared = _storer(_GLOBAL), _storer(_SHARED)
atomic_add = ptx("atom.global.add.u32 $0, [$1], $2;", "r", "lr")  # gives the old value
atomic_and = ptx("red.global.and.b32 [$0], $1;", "", "lr")
atomic_or = ptx("red.global.or.b32 [$0], $1;", "", "lr")
atomic_max = ptx("red.global.max.u32 [$0], $1;", "", "lr")
_EXCHANGE = "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;"  # with lane `mine ^ mask`
exchange, exchange_float = ptx(_EXCHANGE, "r", "rr"), ptx(_EXCHANGE, "f", "fr")
double_from_bits = ptx("mov.b64 $0, $1;", "d", "l", pure=True)
# These are within two units in the last place, and flush subnormals to zero.
exp2 = ptx("ex2.approx.ftz.f32 $0, $1;", "f", "f", pure=True)
reciprocal = ptx("rcp.approx.ftz.f32 $0, $1;", "f", "f", pure=True)  # exact for a power of two
# Within 5e-7, for angles from -pi to pi.
sine_and_cosine = ptx(
    "{.reg .f32 t; mov.b32 t, $2; sin.approx.f32 $0, t; cos.approx.f32 $1, t;}",
    "ff",
    "f",
    pure=True,
)
load_floats = ptx("ld.global.v4.f32 {$0, $1, $2, $3}, [$4];", "ffff", "l")
# To L2. It is only a hint, so it may come before `pdl_wait`.
prefetch_if = ptx("{.reg .pred p; setp.ne.u32 p, $1, 0; @p prefetch.global.L2 [$0];}", "", "lr")
store_four = ptx("st.global.v4.b32 [$0], {$1, $2, $3, $4};", "", "lrrrr")
fma = ptx("fma.rn.f32 $0, $1, $2, $3;", "f", "fff", pure=True)
larger = ptx("max.f32 $0, $1, $2;", "f", "ff", pure=True)  # of a pair. It is NaN only if both are.
to_half = ptx("cvt.rn.f16.f32 $0, $1;", "h", "f", pure=True)

_of_lane = ptx("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "f", "fr")
_from_half = ptx("cvt.f32.f16 $0, $1;", "f", "h", pure=True)
_from_bits = ptx("mov.b32 $0, $1;", "f", "r", pure=True)
_to_bits = ptx("mov.b32 $0, $1;", "r", "f", pure=True)


def linked(values: np.ndarray) -> Decoder:
    """Make a look-up in float32 or uint32. With a constant index it is an operand, and no load."""
    address = f".reg .u64 at; mov.u64 at, {link(values, 'const')}; mad.wide.u32 at, $1, 4, at;"
    kind = "f" if values.dtype == np.float32 else "r"
    return ptx(f"{{{address} ld.const.b32 $0, [at];}}", kind, "r", pure=True)


def _table(values: np.ndarray) -> Decoder:
    """Every lane of a warp must look up together."""
    if len(values) > 32:
        return linked(values)
    # Constant memory serves a warp one address at a time. So each lane loads one entry, and a
    # look-up is a shuffle from the lane that holds it.
    by_lane = linked(np.resize(values, 32))
    return device(lambda code: _of_lane(by_lane(cuda.laneid), code))


BASIC_OPS = Ops(
    jit=device,
    to_float=device(lambda integer: np.float32(np.int32(integer))),
    from_bits=_from_bits,
    from_half=_from_half,
    maximum=device(lambda a, b: np.int64(max(np.int32(a), np.int32(b)))),
    table=_table,
    linked=linked,
    to_bits=device(lambda value: np.int32(_to_bits(value))),
    truncate=device(lambda value: np.int32(value)),
    above=device(lambda a, b, c, d: c if a > b else d),
)
INLINE_PTX = InlinePtx(device, ptx, on_each_half, _from_half)


@functools.cache
def ops_for(gpu: Device) -> Ops:
    """The operations that every card has, and this card's conversions of small floats."""
    single, pair = ptx_scalar_decoders(gpu, INLINE_PTX)
    return BASIC_OPS._replace(converters=single, pair_converters=pair)
