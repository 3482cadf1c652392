"""Chooses a band's codes for the least `e @ hessian @ e`, where `e` is a row's error.

Scales stay as found. A sweep of error feedback comes first, and coordinate descent then revisits
every column.
"""

from math import gcd

import numpy as np

from tilequant_kernels.codec.encode.couplings import Couplings
from tilequant_kernels.codec.scheme import Role, Scheme
from tilequant_kernels.cpu.runtime import pool, thread_count
from tilequant_kernels.cpu.runtime.loader import address_of, compiled, host_isa, pack_params
from tilequant_kernels.layout.counting import round_up
from tilequant_kernels.layout.numbers import F32
from tilequant_kernels.storage.base import Band, padded

from .sweep import SweepParams, lanes_of, sweep_rows


@np.errstate(all="ignore")
def with_feedback(scheme: Scheme, couplings: Couplings, values: np.ndarray, band: Band) -> Band:
    """A row keeps its codes in `band` unless it does better without the damping too."""
    (rows, columns), lanes = values.shape, lanes_of(host_isa())
    block = gcd(*(scales.block or 0 for scales in scheme.scale_tensors)) or columns
    steps, shifts = _grid(scheme, band, block)
    # Each row is brought near one, so that squares neither overflow nor vanish. One whose grid
    # reaches past float32 gets NaN, and so never a lower loss.
    peaks = np.maximum(values.max(axis=1, keepdims=True), -values.min(axis=1, keepdims=True))
    reach = abs(steps) * abs(scheme.levels[np.isfinite(scheme.levels)]).max() + abs(shifts)
    norms = np.ldexp(np.float32(1), -np.frexp(peaks)[1].clip(-126, 126))
    norms[~(reach <= F32.largest).all(axis=1)] = np.nan

    def by_lane(lines: np.ndarray) -> np.ndarray:
        groups = padded(lines * norms, lanes, 1).reshape(-1, lanes, lines.shape[1])
        return groups.swapaxes(1, 2).copy()

    room = round_up(rows, lanes), columns
    arrays = {
        "values": values,
        "norms": norms,
        "codes": np.array(band.codes, order="C"),
        "levels": scheme.levels.astype(np.float32),
        "places": np.argsort(couplings.order),
        "blocks": couplings.order // block,
        "steps": by_lane(steps),
        "shifts": by_lane(shifts),
        "energies": couplings.energies,
        "feedback": couplings.feedback,
        "descent": couplings.descent,
        "weights": np.zeros(room, np.float32),
        "errors": np.zeros(room, np.float32),
        "chosen": np.empty(room, np.uint8),
    }
    addresses = {name: address_of(array) for name, array in arrays.items()}
    params = SweepParams(rows, columns, steps.shape[1], **addresses)
    entry = compiled(sweep_rows, SweepParams(), scheme, host_isa())
    pool.run(entry, pack_params(params), room[0] // lanes, thread_count.count)
    return band._replace(codes=arrays["codes"])


def _grid(scheme: Scheme, band: Band, block: int) -> tuple[np.ndarray, np.ndarray]:
    """For each `block` of columns, the `step` and `shift` in `value = level * step + shift`."""
    starts = np.arange(0, band.codes.shape[1], block)

    def product(role: Role, absent: float) -> np.ndarray:
        numbers = [
            scales.decode(codes)[:, starts // scales.block if scales.block else starts * 0]
            for scales, codes in zip(scheme.scale_tensors, band.scale_tensors, strict=True)
            if scales.role == role
        ]
        return np.prod(numbers or [np.array([absent])], axis=0, dtype=np.float32)

    steps = product("scale", 1) * np.float32(scheme.unit)
    zeros, offsets = product("zero", scheme.zero_point), product("offset", 0)
    return steps, (scheme.implicit_zero - zeros) * steps + scheme.offset_sign * offsets
