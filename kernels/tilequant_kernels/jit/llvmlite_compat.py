"""Every use of llvmlite's private or undocumented names."""

from typing import Any

from llvmlite import ir

from . import native_threads
from .private_names import attribute, find

_LIBRARY = "llvmlite"

_MDValue = find(_LIBRARY, "llvmlite.ir.MDValue")
_llvm_lock = find(_LIBRARY, "llvmlite.binding.ffi.lib._lock")
attribute(_LIBRARY, _llvm_lock, "_lock")


def stack_slot(builder: Any, kind: Any, count: int | None = None, align: int | None = None) -> Any:
    """A pointer to stack space for one `kind`, or `count` of them, of which the first is zero.

    It is reserved in the entry block, so a loop reuses it and LLVM can keep it in registers.
    """
    with builder.goto_entry_block():
        pointer = builder.alloca(kind, None if count is None else ir.IntType(64)(count))
        builder.store(kind(None), pointer)
    pointer.align = align or attribute(_LIBRARY, pointer, "align")
    return pointer


def mark_as_pure(call: Any) -> None:
    """Tell LLVM that a call, or inline assembly, neither reads nor writes memory."""
    attribute(_LIBRARY, call, "attributes").add("readnone")


def unroll_loop(builder: Any, header: Any) -> None:
    """Ask LLVM to unroll fully the loop that begins at the block `header`.

    LLVM reads the hint from the loop's back edges. Numba has yet to emit those, so the builder's
    branch methods are wrapped to add it. NVVM needs the hint on the header's test too, because it
    rotates that test into the back edge.
    """
    module, branch, cbranch = builder.module, builder.branch, builder.cbranch
    hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.full")])
    # A loop's metadata must list itself first, which `add_metadata` cannot express.
    loop = _MDValue(module, [hint], name=str(len(attribute(_LIBRARY, module, "metadata"))))
    loop.operands = (loop, *attribute(_LIBRARY, loop, "operands"))

    def marked_branch(target: Any) -> Any:
        jump = branch(target)
        if target is header:
            jump.set_metadata("llvm.loop", loop)
        return jump

    def marked_test(*arguments: Any) -> Any:
        is_in_header, jump = builder.block is header, cbranch(*arguments)
        if is_in_header and module.triple.startswith("nvptx"):
            jump.set_metadata("llvm.loop", loop)
        return jump

    builder.branch, builder.cbranch = marked_branch, marked_test


def _free_llvm_lock() -> None:
    """llvmlite holds it during each call into LLVM, which another thread may have been making."""
    _llvm_lock._lock = native_threads.RLock()


native_threads.in_forked_children(_free_llvm_lock)
