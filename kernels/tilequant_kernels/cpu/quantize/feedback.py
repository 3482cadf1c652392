"""Chooses codes for the least `e @ hessian @ e`, where `e` is a row's error. Scales stay as found.

With `hessian = R @ R.T` and `R` upper triangular, that is the sum of squares of `e @ R`. Each
term depends only on the columns up to its own. So columns are rounded in turn, each to the value
that best cancels the errors before it, as in GPTQ. Coordinate descent then revisits them all.
"""

import numpy as np

from tilequant_kernels.codec.encode.request import RUN
from tilequant_kernels.codec.scheme import Role, Scheme
from tilequant_kernels.storage.base import Band, padded

from .sweep import Grid, sweep

# Added to each column, as a share of its energy and of the median one. The mean would be swamped
# by a few outliers, which real activations have.
DAMPING = 0.005
DESCENTS = 2  # each gains about half as much as the one before, from 5%
_NEGLIGIBLE = 2.0**-30


class Feedback:
    """Made from a symmetric float64 Hessian. Raises `LinAlgError` unless that is semidefinite."""

    def __init__(self, scheme: Scheme, hessian: np.ndarray) -> None:
        self._scheme, energies = scheme, hessian.diagonal()
        # The most active columns go first, while there are many left to take up their error.
        self._order = np.argsort(-energies, kind="stable")
        ordered = hessian[np.ix_(self._order, self._order)] / energies.max()
        self._hessian, energies = ordered.astype(np.float32), ordered.diagonal().copy()
        damping = DAMPING * (energies + np.median(energies[energies > 0]))
        np.fill_diagonal(ordered, energies + damping)
        factor = np.linalg.cholesky(ordered[::-1, ::-1])[::-1, ::-1]
        self._feedback = np.ascontiguousarray((factor / factor.diagonal()).T, np.float32)
        self._descent = (ordered / ordered.diagonal()[:, None]).astype(np.float32)

    @np.errstate(all="ignore")  # a row that overflows has no lower loss, and is left as it was
    def __call__(self, values: np.ndarray, band: Band) -> Band:
        """A row keeps its codes in `band` unless it does better without the damping too."""
        scheme, rows = self._scheme, len(values)
        # Each row is brought near one, so that squares neither overflow nor vanish.
        exponents = -np.frexp(abs(values).max(axis=1, keepdims=True))[1]
        weights, *lines = (
            self._transposed(np.ldexp(one, exponents)) for one in (values, *_grid(scheme, band))
        )
        grid = Grid(*lines)
        # A block of zeros may have the least scale there is, and should stay zeros.
        grid.steps[(weights == 0) & (abs(grid.steps) < _NEGLIGIBLE)] = 0

        def decoded(codes: np.ndarray) -> np.ndarray:
            return scheme.levels.take(codes) * grid.steps + grid.shifts

        def loss(codes: np.ndarray) -> np.ndarray:
            errors = decoded(codes) - weights
            return (errors * (self._hessian @ errors)).sum(axis=0, dtype=np.float64)[:rows]

        codes = sweep(scheme, grid, weights, weights, self._feedback)
        for _ in range(DESCENTS):
            rounded = decoded(codes)
            targets = rounded - self._descent @ (rounded - weights)
            codes = sweep(scheme, grid, targets, rounded, self._descent)
        is_better = loss(codes) < loss(self._transposed(band.codes))
        peaks = abs(decoded(codes)[:, :rows]).max(axis=0)
        is_better &= np.isfinite(np.ldexp(peaks, -exponents[:, 0]))
        restored = codes[np.argsort(self._order), :rows].T
        return band._replace(codes=np.where(is_better[:, None], restored, band.codes))

    def _transposed(self, matrix: np.ndarray) -> np.ndarray:
        return padded(matrix.T[self._order], 1, RUN)


def _grid(scheme: Scheme, band: Band) -> Grid:
    """In the band's own shape."""
    columns = band.codes.shape[1]

    def product(role: Role, absent: float) -> np.ndarray:
        numbers = [
            scales.decode(codes).repeat(scales.block or columns, axis=1)[:, :columns]
            for scales, codes in zip(scheme.scale_tensors, band.scale_tensors, strict=True)
            if scales.role == role
        ]
        return np.prod(numbers, axis=0) if numbers else np.array(absent, np.float32)

    steps = product("scale", 1) * np.float32(scheme.unit)
    zeros, offsets = product("zero", scheme.zero_point), product("offset", 0)
    return Grid(steps, (scheme.implicit_zero - zeros) * steps + scheme.offset_sign * offsets)
