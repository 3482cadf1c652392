"""What calibration keeps of a matrix's inputs, and the matrix and Hessian that it aims at."""

import functools

import torch
from torch import Tensor

from tilequant_kernels.codec.encode.couplings import Couplings

# Inputs to come will differ from the samples, so their correlations are trusted only so far.
SHRINKAGE = 0.1
CORRECTION = 0.5  # the share of the earlier layers' error that a matrix tries to undo
# The most that a sample's norm counts for, over the median one. A text's first token can be a
# thousand times larger than the others, and yet is normalised like them by the next layer.
LOUDEST = 2**0.5


class Statistics:
    """Sums over a matrix's rounded inputs `x`: `x.T @ x`, and the drift, `(exact - x).T @ x`."""

    def __init__(self) -> None:
        self._samples, self._sums = 0, dict[str, Tensor]()

    def add(self, x: Tensor, exact: Tensor | None = None) -> None:
        x = x.reshape(-1, x.shape[-1]).float()
        norms = torch.linalg.vector_norm(x, dim=1, keepdim=True)
        limit = LOUDEST * norms.where(norms > 0, torch.nan).nanmedian()
        shares = torch.where(norms > limit, limit / norms, 1)
        self._samples, capped = self._samples + len(x), x * shares
        self._add("hessian", capped, capped)
        if exact is not None and exact.numel() == x.numel():
            self._add("drift", (exact.reshape(x.shape).float() - x).mul_(shares), capped)

    def _add(self, name: str, left: Tensor, x: Tensor) -> None:
        if name not in self._sums:
            self._sums[name] = x.new_zeros(x.shape[1], x.shape[1])
        self._sums[name].addmm_(left.T, x)

    def is_finite(self) -> bool:
        return all(one.isfinite().all() for one in self._sums.values())

    @functools.cached_property
    def _hessian(self) -> Tensor | None:
        """With few samples it nears its diagonal, which gives a weighed search."""
        if (hessian := self._sums.get("hessian")) is None or not hessian.diagonal().any():
            return None
        energies = hessian.diagonal()
        energies += (SHRINKAGE + len(hessian) / self._samples / 2) * (
            energies + 2 * energies[energies > 0].median()
        )
        return hessian

    def couplings(self) -> Couplings | None:
        """None if there were no samples. They are found on the samples' device."""
        if self._hessian is None:
            return None
        return Couplings(self._hessian, torch.linalg, lambda part: part.contiguous().cpu().numpy())

    @functools.cached_property
    def _factor(self) -> Tensor:
        return torch.linalg.cholesky(self._hessian)

    def corrected(self, rows: Tensor) -> Tensor:
        """Nearer to those that would give the exact outputs from the rounded inputs."""
        if (drift := self._sums.get("drift")) is None or self._hessian is None:
            return rows
        change = torch.cholesky_solve((rows.float() @ drift).T, self._factor)
        return rows + CORRECTION * change.T
