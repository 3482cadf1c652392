"""Compiles tasks for this processor, keeps their machine code on disk, and loads it.

A task is `task(params, index)`: piece `index` of the work that `params`, a named tuple of integers,
describes. Its machine code needs neither the interpreter nor its lock.
"""

import ctypes
import functools
import struct
import sys
from collections.abc import Callable
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numba

from tilequant_kernels.codec.stand_ins import with_stand_ins
from tilequant_kernels.cpu.intrinsics.isa import ISAS, Isa
from tilequant_kernels.cpu.intrinsics.njit import Task, optimized
from tilequant_kernels.jit import compiler_thread, linked, numba_compat
from tilequant_kernels.jit.cache import cached, digest
from tilequant_kernels.jit.params import Address, flatten

_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20  # from Linux's auxvec.h, and its hwcap.h for arm64
_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18  # and xstate.rst

# Indexed by an object's address, in words, this gives the word that follows its header.
_FIRST_FIELDS = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_uint64))


@functools.cache
def _target() -> tuple[str, str, str]:
    """The triple, processor and features to compile for."""
    triple, processor, features = compiler_thread.call(numba_compat.host_target)
    is_arm = triple.startswith(("aarch64", "arm64"))
    if is_arm and numba.config.CPU_FEATURES is None and _has_arm_dot_product():
        features = f"{features},+neon,+dotprod".lstrip(",")
    return triple, processor, features


def _has_arm_dot_product() -> bool:
    """Ask the system, because LLVM's list of the host's features leaves this one out."""
    if sys.platform == "linux":
        return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(_AT_HWCAP)) & _HWCAP_ASIMDDP)
    return sys.platform == "darwin"  # every Arm Mac has it


def processor_name() -> str:
    return _target()[1]


@functools.cache
def host_isa() -> Isa:
    features = _target()[2].split(",")
    present = (isa for isa in ISAS.values() if all(f"+{n}" in features for n in isa.needs))
    return next(isa for isa in present if isa.matrix is None or _may_use_tile_registers())


def _may_use_tile_registers() -> bool:
    """Linux saves AMX's registers only for a process that has asked."""
    request = _SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*map(ctypes.c_long, request))


def _machine() -> Any:
    triple, processor, features = _target()
    # Tuned for AMD's Zen, LLVM hoists so many broadcasts out of loops that the accumulators spill
    # to the stack, and it can take twice as long to compile.
    processor = "x86-64" if processor.startswith("znver") else processor
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()  # for inline assembly
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(processor, features, opt=3, jit=True)


@functools.cache
def _engine() -> Any:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    # Never freed: the pool's threads run its code until the process ends.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return engine


def address_of(array: Any) -> Address:
    """`array.ctypes.data`, many times faster. In NumPy's C API it follows the object header."""
    return _FIRST_FIELDS[id(array) >> 3]


def pack_params(params: tuple) -> bytes:
    """The bytes of a task's parameters, as it reads them."""
    numbers = flatten(params)
    return struct.pack(f"{len(numbers)}q", *numbers)


_loaded: dict[tuple, Address] = {}


def compiled(make: Callable[..., Task], example: tuple, *options: Any) -> Address:
    """The C entry point of the task `make(*options)`, for parameters shaped like `example`."""
    key = (make, *options)
    if key not in _loaded:
        compiler_thread.call(_load_once, make, example, options)
    return _loaded[key]


def _load_once(make: Callable[..., Task], example: tuple, options: tuple) -> None:
    with numba_compat.compiler_lock:  # which guards the engine too
        if (key := (make, *options)) not in _loaded:
            _loaded[key] = _load(make, example, options)


def _load(make: Callable[..., Task], example: tuple, options: tuple) -> Address:
    shared_options = with_stand_ins(options, keeps_scale=False)
    key, own_key = (
        (make.__module__, make.__name__, one, _target()) for one in (shared_options, options)
    )
    name, own_name = (f"{make.__name__}_{digest(one)}" for one in (key, own_key))
    versions = numba.__version__, llvmlite.__version__

    def build() -> bytes:
        machine = _machine()
        with linked.collecting():  # which numbers the symbols
            return machine.emit_object(optimized(make(*shared_options), example, name, machine))

    code = cached((key, versions), build)
    if linked.SYMBOL.search(code.decode("latin-1")):
        with linked.collecting():
            make(*options)  # which points the symbols at this codebook's tables
    # Each codebook has its own copy of the code, since the tables' addresses are written into it.
    renamed = code.replace(name.encode(), own_name.encode())
    _engine().add_object_file(llvm.ObjectFileRef.from_data(renamed))
    _engine().finalize_object()
    return _engine().get_function_address(own_name)
