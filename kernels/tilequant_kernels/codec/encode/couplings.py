"""What error feedback needs of a Hessian: how one column's error moves the others' targets.

With `hessian = L @ L.T` and `L` lower triangular, a row's loss `e @ hessian @ e` is the sum of
squares of `e @ L`. Each term depends only on the columns from its own on. So columns are rounded
from the last to the first, each to the value that best cancels the errors so far, as in GPTQ.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tilequant_kernels.layout.counting import ceil_div

# Added to each column, as a share of its energy and of the median one. The mean would be swamped
# by a few outliers, which real activations have.
DAMPING = 0.005
PANEL = 32  # columns


class Couplings:
    """Made from a symmetric Hessian, for any format. `linalg` raises unless that is semidefinite.

    `linalg` and `fetched` let another array library do the cubic work, on its own device.

    importance  the diagonal, which is at most 1
    order       the columns, the least active first. All that follows is in this order.
    energies    [2, columns]: the diagonal, and the same with its damping
    feedback    [panels, columns, PANEL]: the columns of `L`, each over its diagonal entry, less one
    descent     likewise, of the damped Hessian
    """

    def __init__(
        self, hessian: Any, linalg: Any = np.linalg, fetched: Callable[..., Any] = np.asarray
    ) -> None:
        largest, at = hessian.diagonal().max(), np.arange(len(hessian))
        self.importance = np.array(fetched(hessian.diagonal() / largest), np.float32)
        # The most active columns are rounded first, while many are left to take up their error.
        self.order = np.argsort(self.importance, kind="stable")
        ordered, energies = hessian[self.order[:, None], self.order], self.importance[self.order]
        ordered /= largest
        ordered[at, at] += DAMPING * (ordered[at, at] + float(np.median(energies[energies > 0])))
        self.energies = np.array([energies, fetched(ordered[at, at])], np.float32)
        self.feedback = _panels(linalg.cholesky(ordered), fetched)
        self.descent = _panels(ordered, fetched)


def _panels(matrix: Any, fetched: Callable[..., Any]) -> np.ndarray:
    """`matrix` is overwritten."""
    count, at = len(matrix), np.arange(len(matrix))
    matrix /= matrix[at, at]
    matrix[at, at] = 0
    panels = np.zeros((ceil_div(count, PANEL), count, PANEL), np.float32)
    for panel, start in zip(panels, range(0, count, PANEL), strict=True):
        panel[:, : count - start] = fetched(matrix[:, start : start + PANEL])
    return panels
