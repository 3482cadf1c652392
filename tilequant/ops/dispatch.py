"""The dispatcher: a pure function from a problem and a device's capabilities to a plan."""

from typing import Any, NamedTuple, cast

from tilequant.core.format import Format
from tilequant_kernels.cpu.gemm import planning as cpu_planning
from tilequant_kernels.cuda.gemm import planning as cuda_planning
from tilequant_kernels.cuda.gemm.configs import XType
from tilequant_kernels.layout.fields import ConvertedE2M1, Field, Placed, Quant
from tilequant_kernels.layout.numbers import FloatFormat
from tilequant_kernels.layout.target import Device
from tilequant_kernels.planning.plan import Plan
from tilequant_kernels.planning.problem import Problem
from tilequant_kernels.storage.base import RangeFlags, Storage

ACTIVATIONS = (None, "int8", "fp8")
_INT8_SUM = 2.0**23  # bounds the sum of 256 products of bytes, and their shift


class Options(NamedTuple):
    """The caller's `activations=` and `decode=`."""

    activations: str | None = None
    decode: str | None = None


_DEFAULTS, _ROUNDED = Options(), {name: Options(name) for name in ACTIVATIONS}


def checked_options(op: str, activations: Any, decode: Any) -> Options:
    if activations is None and decode is None:
        return _DEFAULTS
    if decode is None and type(activations) is str and activations in _ROUNDED:
        return _ROUNDED[activations]
    if not isinstance(activations, str | None) or activations not in ACTIVATIONS:
        raise ValueError(
            f"{op}: cannot round activations to {activations!r}. Use 'int8', 'fp8' or None."
        )
    if not isinstance(decode, str | None):
        raise TypeError(f"{op}: decode names a strategy, such as 'placed', but got {decode!r}.")
    return Options(activations, decode)


def plan(
    op: str, device: Device, format: Format, matrix: Storage, problem: Problem, options: Options
) -> Plan:
    """It reads only the matrix's description: its scheme and its range flags."""
    field = chosen_field(op, device, format, matrix.range_flags, options.decode)
    if device.backend == "cpu":
        problem = problem._replace(dtype="float32")  # its kernels read and write nothing else
        may_quantize = options.activations == "int8" and not matrix.range_flags.overflows(_INT8_SUM)
        return cpu_planning.plan_product(device, matrix.scheme, field, problem, may_quantize)
    flags, x_type = matrix.range_flags, cast(XType | None, options.activations)
    return cuda_planning.plan_product(device, matrix.scheme, field, problem, flags, x_type)


def strategies(stored: Field, device: Device) -> dict[str, Field]:
    """Every way that `device` can read a stored field, by name."""
    fields = [stored]
    if isinstance(stored, Quant) and isinstance(stored.format, FloatFormat):
        fields.append(Placed(stored.format))
    if stored.holds_e2m1 and device.converts_e2m1_pairs:
        fields.append(ConvertedE2M1())
    return {field.strategy: field for field in fields}


def chosen_field(
    op: str, device: Device, format: Format, range_flags: RangeFlags, decode: str | None
) -> Field:
    stored = format.scheme.field
    available = strategies(stored, device)
    if decode is not None and decode not in available:
        is_old = decode == "converted" and stored.holds_e2m1
        raise ValueError(
            f"{op}: {format} has no {decode!r} decoding on {device.backend} ({device.isa})"
            f"{', since that needs sm_100 or later' * is_old}. "
            f"Use {' or '.join(map(repr, available))}, or leave decode out."
        )
    field = stored.read_on(device) if decode is None else available[decode]
    if range_flags.nan_codes:
        return stored
    lifted = field.placed()
    return field if range_flags.overflows(lifted.lift) else lifted
