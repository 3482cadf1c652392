"""Launches cubins with their arguments packed in place: Numba's own launch takes 30 to 100 µs."""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from tilequant_kernels.jit.params import Address, flatten
from tilequant_kernels.layout.target import Device

from . import build
from .driver import Context, beside_captures, checked, context_of
from .kernel import Kernel, Maker

# Programmatic dependent launch lets a product start on its weights while the kernel before it
# ends. That is safe because weights are finished, and waited for, before anyone can use them.
dependent_launch = True


@functools.lru_cache(maxsize=1024)  # allocators reuse addresses, and encoding takes microseconds
def tensor_map(address: Address, rows: int, columns: int, pitch: int, box_rows: int) -> bytes:
    """Describes 16-bit rows to the TMA, in swizzled boxes 64 wide. It reads zeros past the ends."""
    wide, narrow = cu.cuuint64_t, cu.cuuint32_t
    encoded = cu.cuTensorMapEncodeTiled(
        cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        2,
        address,
        [wide(columns), wide(rows)],
        [wide(pitch)],
        [narrow(64), narrow(box_rows)],
        [narrow(1), narrow(1)],
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(checked(encoded).getPtr(), build.TENSOR_MAP_BYTES)


class _Arguments(threading.local):
    """Each thread packs its own, so launches share no state. The driver copies them."""

    def __init__(self, count: int) -> None:
        self.buffer = ctypes.create_string_buffer(64 + build.TENSOR_MAP_BYTES + 8 * count)
        self.map_at = -ctypes.addressof(self.buffer) % 64
        self.params_at = self.map_at + build.TENSOR_MAP_BYTES
        params = ctypes.addressof(self.buffer) + self.params_at
        self.pointers = (ctypes.c_void_p * count)(*range(params, params + 8 * count, 8))
        self.address = ctypes.addressof(self.pointers)
        self.words = memoryview(self.buffer).cast("B")[self.params_at :][: 8 * count].cast("q")
        self.configs: dict[tuple, Any] = {}
        self.key: tuple = ()

    def set_tensor_map(self, described: bytes) -> None:
        self.buffer[self.map_at : self.params_at] = described  # type: ignore[call-overload]
        self.pointers[0] = ctypes.addressof(self.buffer) + self.map_at


class Launcher:
    """A kernel, loaded on one GPU."""

    tensor_map = staticmethod(tensor_map)

    def __init__(self, code: bytes, kernel: Kernel, context: Context) -> None:
        self._context = context
        with beside_captures():
            module = checked(cu.cuModuleLoadData(code))
            self._function = checked(cu.cuModuleGetFunction(module, build.ENTRY.encode()))
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(cu.cuFuncSetAttribute(self._function, limit, kernel.shared_bytes))
        self._kernel, count = kernel, len(flatten(kernel.example))
        self._pack, self._arguments = struct.Struct(f"{count}q").pack_into, _Arguments(count)

    @staticmethod
    @functools.cache
    def of(device: Device, make: Maker, options: tuple) -> "Launcher":
        code = build.cubin(make, device, *options)
        return Launcher(code, make(device, *options), context_of(device.name))

    def __call__(
        self,
        params: tuple,
        blocks: int,
        stream: int = 0,
        *,
        cluster: int = 1,
        tensor_map: bytes = b"",
        threads: int = 0,
        shared_bytes: int = 0,
    ) -> None:
        """`params` may come flattened, as a plain tuple. A `tensor_map` replaces its first field.

        `threads` and `shared_bytes` override the kernel's own.
        """
        if not blocks:
            return
        mine = self._arguments
        key = (blocks, stream, cluster, threads, shared_bytes, dependent_launch)
        self._pack(
            mine.buffer, mine.params_at, *(params if type(params) is tuple else flatten(params))
        )
        if tensor_map:
            mine.set_tensor_map(tensor_map)
        if (config := mine.configs.get(key)) is None:
            if len(mine.configs) > 1024:
                mine.configs.clear()
            config = mine.configs[key] = self._configure(*key)
        checked(cu.cuLaunchKernelEx(config, self._function, mine.address, 0))

    def prepared(
        self, params: tuple, blocks: int, cluster: int, describe_x: Callable[[int], bytes] | None
    ) -> Callable[[int, int, int], None]:
        """Make `launch(x, out, stream)`, for a flat job whose first and third fields they are.

        It does the least that a launch can: each thread's arguments stay packed between calls.
        """
        arguments, function, context = _Arguments(len(params)), self._function, self._context
        current_context, launch_kernel = cu.cuCtxGetCurrent, cu.cuLaunchKernelEx

        def launch(x: int, out: int, stream: int) -> None:
            if int(current_context()[1]) != context.number:
                with context:
                    return launch(x, out, stream)
            mine, key = arguments.__dict__, (stream, dependent_launch)
            if mine["key"] != key:
                self._pack(mine["buffer"], mine["params_at"], *params)
                mine["config"] = self._configure(blocks, stream, cluster, 0, 0, dependent_launch)
                mine["key"] = key
            words = mine["words"]
            if describe_x and words[0] != x:
                arguments.set_tensor_map(describe_x(x))
            words[0], words[2] = x, out
            if (status := launch_kernel(mine["config"], function, mine["address"], 0))[0]:
                checked(status)

        return launch

    def _configure(
        self,
        blocks: int,
        stream: int,
        cluster: int,
        threads: int,
        shared_bytes: int,
        may_overlap: bool,
    ) -> Any:
        config, attributes = cu.CUlaunchConfig(), []
        config.gridDimX, config.gridDimY = blocks // cluster, cluster
        config.blockDimX = threads or self._kernel.threads
        config.hStream = stream
        config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.sharedMemBytes = shared_bytes or self._kernel.shared_bytes
        if self._kernel.uses_pdl and may_overlap:
            attributes.append(_attribute("PROGRAMMATIC_STREAM_SERIALIZATION"))
            attributes[-1].value.programmaticStreamSerializationAllowed = 1
        if cluster > 1:
            attributes.append(_attribute("CLUSTER_DIMENSION"))
            extent = attributes[-1].value.clusterDim
            extent.x, extent.y, extent.z = 1, cluster, 1
        config.attrs, config.numAttrs = attributes, len(attributes)
        return config


def _attribute(name: str) -> Any:
    attribute = cu.CUlaunchAttribute()
    attribute.id = getattr(cu.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
    return attribute
