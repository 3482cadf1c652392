"""Launches cubins through the driver, with their parameters packed in place.

Numba's own launch takes 30 to 100 µs, which is longer than most of these kernels run.
"""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from tilequant_kernels.jit import linked
from tilequant_kernels.jit.params import Address, flatten, slots_of
from tilequant_kernels.layout.target import Device

from . import build
from .driver import Context, beside_captures, checked, context_of, upload_at_once
from .kernel import Kernel, LaunchShape, Maker, TmaSource

# Programmatic dependent launch (PDL) lets a product start on its weights while the kernel before
# it ends. That is safe because weights are finished, and waited for, before anyone can use them.
dependent_launch = True
_KEPT_CONFIGS = 1024


@functools.lru_cache(maxsize=1024)  # allocators reuse addresses, and encoding takes microseconds
def _tensor_map(address: Address, source: TmaSource) -> bytes:
    """Describes rows to the TMA, in swizzled boxes of 128 bytes. It reads zeros past the ends."""
    wide, narrow = cu.cuuint64_t, cu.cuuint32_t
    encoded = cu.cuTensorMapEncodeTiled(
        cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        2,
        address,
        [wide(source.columns), wide(source.rows)],
        [wide(2 * source.pitch)],
        [narrow(64), narrow(source.box_rows)],
        [narrow(1), narrow(1)],
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(checked(encoded).getPtr(), build.TENSOR_MAP_BYTES)


class _ParamBuffer:
    """Room for a tensor map and a kernel's int64 parameters. The driver copies them at launch."""

    def __init__(self, numbers: list[int]) -> None:
        count = len(numbers)
        self._bytes = ctypes.create_string_buffer(64 + build.TENSOR_MAP_BYTES + 8 * count)
        self._map_at = -ctypes.addressof(self._bytes) % 64
        words_at = self._map_at + build.TENSOR_MAP_BYTES
        first = ctypes.addressof(self._bytes) + words_at
        self._pointers = (ctypes.c_void_p * count)(*range(first, first + 8 * count, 8))
        self.pointers_address = ctypes.addressof(self._pointers)
        self.words = memoryview(self._bytes).cast("B")[words_at:][: 8 * count].cast("q")
        self.fill = functools.partial(struct.Struct(f"{count}q").pack_into, self._bytes, words_at)
        self.fill(*numbers)
        self.mapped: Address | None = None  # the array that the tensor map describes
        self.configs: dict[tuple, Any] = {}

    def map_first(self, address: Address, source: TmaSource) -> None:
        """Replace the first parameter with a tensor map of the array at `address`."""
        map_bytes = slice(self._map_at, self._map_at + build.TENSOR_MAP_BYTES)
        self._bytes[map_bytes] = _tensor_map(address, source)  # type: ignore[call-overload]
        self._pointers[0] = ctypes.addressof(self._bytes) + self._map_at
        self.mapped = address


class _PerThread(threading.local):
    """Each thread has its own buffer, so that launches share no state."""

    def __init__(self, numbers: list[int]) -> None:
        self.buffer = _ParamBuffer(numbers)


class Launcher:
    """A kernel, loaded on one GPU. That GPU's context must be current at each launch."""

    def __init__(
        self, code: bytes, kernel: Kernel, arrays: dict[str, bytes], context: Context
    ) -> None:
        with context, beside_captures():
            module = checked(cu.cuModuleLoadData(code))
            for symbol in {found[0] for found in linked.SYMBOL.finditer(code.decode("latin-1"))}:
                status, address, _ = cu.cuModuleGetGlobal(module, symbol.encode())
                upload_at_once(arrays[symbol], checked((status, address)))
            self._function = checked(cu.cuModuleGetFunction(module, build.ENTRY.encode()))
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(cu.cuFuncSetAttribute(self._function, limit, kernel.shared_bytes))
        self._kernel, self._mine = kernel, _PerThread(flatten(kernel.example))

    @staticmethod
    @functools.cache
    def of(device: Device, make: Maker, options: tuple) -> "Launcher":
        code = build.cubin(make, device, *options)
        with linked.collecting() as arrays:
            kernel = make(device, *options)
        return Launcher(code, kernel, arrays, context_of(device.name))

    def __call__(self, params: tuple, blocks: int, stream: int = 0) -> None:
        if blocks:
            buffer, key = self._mine.buffer, (stream, dependent_launch, blocks)
            buffer.fill(*flatten(params))
            config = buffer.configs.get(key) or self._configure(buffer, key, LaunchShape(blocks))
            checked(cu.cuLaunchKernelEx(config, self._function, buffer.pointers_address, 0))

    def prepare(
        self, params: tuple, late: tuple[str, ...], shape: LaunchShape, tma: TmaSource | None = None
    ) -> Callable[..., None]:
        mine, slots = _PerThread(flatten(params)), slots_of(params, late)
        function, launch_kernel = self._function, cu.cuLaunchKernelEx

        def launch(stream: int, *values: int) -> None:
            buffer, key = mine.buffer, (stream, dependent_launch)
            words = buffer.words
            for at, slot in enumerate(slots):
                words[slot] = values[at]
            if tma and words[0] != buffer.mapped:
                buffer.map_first(words[0], tma)
            config = buffer.configs.get(key) or self._configure(buffer, key, shape)
            if (status := launch_kernel(config, function, buffer.pointers_address, 0))[0]:
                checked(status)

        return launch

    def _configure(self, buffer: _ParamBuffer, key: tuple, shape: LaunchShape) -> Any:
        (stream, may_overlap, *_), config, attributes = key, cu.CUlaunchConfig(), []
        config.gridDimX, config.gridDimY = shape.blocks // shape.cluster, shape.cluster
        config.blockDimX = shape.threads or self._kernel.threads
        config.hStream = stream
        config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.sharedMemBytes = shape.shared_bytes or self._kernel.shared_bytes
        if self._kernel.uses_pdl and may_overlap:
            attributes.append(_attribute("PROGRAMMATIC_STREAM_SERIALIZATION"))
            attributes[-1].value.programmaticStreamSerializationAllowed = 1
        if shape.cluster > 1:
            attributes.append(_attribute("CLUSTER_DIMENSION"))
            extent = attributes[-1].value.clusterDim
            extent.x, extent.y, extent.z = 1, shape.cluster, 1
        config.attrs, config.numAttrs = attributes, len(attributes)
        if len(buffer.configs) >= _KEPT_CONFIGS:
            buffer.configs.clear()
        buffer.configs[key] = config
        return config


def _attribute(name: str) -> Any:
    attribute = cu.CUlaunchAttribute()
    attribute.id = getattr(cu.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
    return attribute
