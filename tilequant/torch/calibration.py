"""Quantizes a model block by block, for the least error on sample inputs.

Two streams of activations go through it: the *exact* one, and the *rounded* one, which has the
error of all that is packed so far. Each matrix is fitted to give the exact outputs from the rounded
inputs.
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tilequant.progress import progress
from tilequant.tensor import QuantizedTensor

from .planning import Step
from .replaying import Call, Enough, Watching, are_equal, recorded, stacks_in

# Inputs to come will differ from the samples, so their correlations are trusted only so far.
SHRINKAGE = 0.1
CORRECTION = 0.5  # the share of the earlier layers' error that a matrix tries to undo


class Streams(NamedTuple):
    """What each call of a block returned."""

    exact: Sequence[Any] = ()
    rounded: Sequence[Any] = ()


class Statistics:
    """Sums over a matrix's rounded inputs `x`: `x.T @ x`, and the drift, `(exact - x).T @ x`."""

    def __init__(self) -> None:
        self.samples, self._hessian, self._drift = 0, torch.zeros(()), torch.zeros(())

    def add(self, x: Tensor, exact: Tensor | None) -> None:
        x = x.reshape(-1, x.shape[-1]).float()
        self.samples, self._hessian = self.samples + len(x), self._hessian + x.T @ x
        if exact is not None and exact.numel() == x.numel():
            self._drift = self._drift + (exact.reshape(x.shape) - x).T @ x

    def is_finite(self) -> bool:
        return bool(self._hessian.isfinite().all() and self._drift.isfinite().all())

    def hessian(self, columns: int) -> Tensor:
        """With few samples it nears a multiple of the identity, which is a plain search."""
        if not self._hessian.any():
            return torch.eye(columns, dtype=torch.float64)
        hessian = self._hessian.double()
        energies = hessian.diagonal()
        energies += (SHRINKAGE + columns / self.samples / 2) * (
            energies + 2 * energies[energies > 0].median()
        )
        return hessian

    def corrected(self, rows: Tensor, hessian: Tensor) -> Tensor:
        if not self._drift.any():
            return rows
        change = torch.linalg.solve(hessian, (rows.float() @ self._drift).double(), left=False)
        return rows + CORRECTION * change.float()


class Block:
    """The matrices that one block multiplies by, while they are calibrated."""

    def __init__(
        self, model: nn.Module, block: nn.Module, calls: list[Call], steps: dict[str, Step]
    ) -> None:
        self._model, self._block, self._calls = model, block, calls
        own = {id(parameter) for parameter in block.parameters()}
        self._steps = {name: s for name, s in steps.items() if id(s.parameter_in(model)) in own}
        self._floats: dict[str, Tensor] = {}
        self.packed: dict[str, QuantizedTensor] = {}

    def run(self, given: Streams) -> Streams:
        """Fills `packed`. The block has its floats again afterwards."""
        uses: list[list[tuple[str, Tensor]]] = []

        def see(name: str, _: int, x: Tensor) -> None:
            is_shared = uses[-1] and are_equal(uses[-1][-1][1], x)
            uses[-1].append((name, uses[-1][-1][1] if is_shared else x.clone()))

        with self._watching(self._steps, see):
            exact = []
            for call in self._calls:
                uses.append([])
                exact.append(call.run(self._block, given.exact))
        try:
            stages, others = _stages_of(uses, self._steps)
            for stage in stages:
                inputs = [dict(one)[stage[0]] for one in uses]
                shared = self._gathered_once(stage[0], inputs, given.rounded)
                for name in stage:
                    self._quantize(name, {0: shared})
            for name, statistics in self._gathered(others, given.rounded).items():
                self._quantize(name, statistics)
            return Streams(exact, [call.run(self._block, given.rounded) for call in self._calls])
        finally:
            for name, floats in self._floats.items():
                self._steps[name].parameter_in(self._model).data = floats

    def _watching(self, names: Any, see: Callable[[str, int, Tensor], None]) -> Watching:
        steps = {name: self._steps[name] for name in names}
        weights = {n: (s.parameter_in(self._model), s.matrices[0].axis) for n, s in steps.items()}
        return Watching(weights, see)  # type: ignore[arg-type]

    def _gathered_once(self, name: str, exact: list[Tensor], earlier: Sequence[Any]) -> Statistics:
        statistics, inputs = Statistics(), iter(exact)

        def see(_: str, matrix: int, x: Tensor) -> None:
            statistics.add(x, next(inputs))
            raise Enough

        with self._watching([name], see):
            for call in self._calls:
                call.run(self._block, earlier)
        return statistics

    def _gathered(
        self, names: list[str], earlier: Sequence[Any]
    ) -> dict[str, dict[int, Statistics]]:
        found: dict[str, Any] = defaultdict(lambda: defaultdict(Statistics))
        with self._watching(names, lambda name, matrix, x: found[name][matrix].add(x, None)):
            for call in self._calls if names else ():
                call.run(self._block, earlier)
        return found

    def _quantize(self, name: str, statistics: dict[int, Statistics]) -> None:
        step = self._steps[name]
        parameter, (matrix, *_) = step.parameter_in(self._model), step.matrices
        rows = matrix.rows_of(parameter.data)
        each = [statistics[at] for at in range(len(rows) if rows.ndim == 3 else 1)]
        if not all(one.is_finite() for one in each):
            raise ValueError(
                f"quantize_: the inputs of {name} are not finite. Check the calibration and the "
                "weights before it, or use bfloat16 or float32. Earlier blocks may be packed."
            )
        hessians = [one.hessian(rows.shape[-1]) for one in each]
        if rows.ndim == 2:
            rows = each[0].corrected(rows, hessians[0])
        wanted, hessians = rows.movedim(-1, matrix.axis), [one.cpu() for one in hessians]
        with contextlib.suppress(ValueError):  # the plain attempt that follows reports why
            w = self.packed[name] = step.quantized(wanted, step.holder_in(self._model), hessians)
            self._floats[name] = parameter.data
            parameter.data = torch.empty_like(parameter.data).copy_(torch.from_numpy(np.asarray(w)))


def _stages_of(
    uses: list[list[tuple[str, Tensor]]], steps: dict[str, Step]
) -> tuple[list[list[str]], list[str]]:
    """The matrices that each call uses once, in order and grouped by their input. Then the others.

    Those are experts and the like, whose inputs in one stream do not pair with those in the other.
    """
    counts = [Counter(name for name, _ in one) for one in uses]
    stages: dict[int, list[str]] = defaultdict(list)
    for name, x in uses[0] if uses else ():
        if all(one[name] == 1 for one in counts) and "expert" not in name:
            stages[id(x)].append(name)
    staged = {name for stage in stages.values() for name in stage}
    others = [name for name in steps if name not in staged and any(name in one for one in counts)]
    return [*stages.values()], others


def calibrate(
    model: nn.Module, steps: list[Step], inputs: Any, pack: Callable[[Step, Any], None]
) -> list[Step]:
    """Packs the matrices that the inputs reach, and returns the other steps."""
    batches = _batches_of(inputs)
    waiting = {step.matrices[0].name: step for step in steps if _is_multiplied(step, model)}
    candidates = set(waiting)

    def is_wanted(module: nn.Module) -> bool:
        own = {id(parameter) for parameter in module.parameters()}
        return any(id(step.parameter_in(model)) in own for step in waiting.values())

    def finish(module: nn.Module, calls: list[Call], given: Streams) -> Streams:
        streams = (block := Block(model, module, calls, waiting)).run(given)
        for name, w in block.packed.items():
            pack(waiting.pop(name), w)
        return streams

    stacks = [*stacks_in(model)]
    with _inferring(model), progress(sum(map(len, stacks)) + 1) as begin:
        for stack in filter(is_wanted, stacks):
            blocks, streams = [*stack], Streams()
            for at, calls in enumerate(recorded(model, batches, blocks)):
                begin(f"Calibrating block {at + 1} of {len(blocks)}")
                streams, blocks[at] = finish(blocks[at], calls, streams), nn.Identity()
        if waiting:
            begin("Calibrating the layers outside the blocks")
            finish(model, batches, Streams())

    def noted(step: Step) -> Step:
        if not step.matrices or step.matrices[0].name not in waiting:
            return step
        return step._replace(note="; ".join(filter(None, [step.note, _UNSEEN])))

    done = candidates - waiting.keys()
    return [noted(step) for step in steps if not (step.matrices and step.matrices[0].name in done)]


_UNSEEN = "not calibrated: no input was seen to multiply it"


def _is_multiplied(step: Step, model: nn.Module) -> bool:
    """Feedback would only add to the error of a table's rows."""
    layers = [model.get_submodule(matrix.layer) for matrix in step.matrices]
    if not step.format or any(
        isinstance(one, nn.Embedding | nn.Conv1d | nn.Conv2d) for one in layers
    ):
        return False
    return step.matrices[0].axis is not None and step.parameter_in(model).ndim <= 3


def _batches_of(inputs: Any) -> list[Call]:
    """They are copied, since a loader may fill one buffer again and again."""
    if isinstance(inputs, Tensor | Mapping | str):
        raise TypeError("quantize_: calibration is a list of batches. Put a single one in [ ].")
    batches = []
    for given in inputs:
        batch = given[0] if isinstance(given, list | tuple) and len(given) == 1 else given
        if isinstance(batch, Tensor):
            batches.append(Call((batch.clone(),), {}))
        elif isinstance(batch, Mapping):
            named = {k: one.clone() if isinstance(one, Tensor) else one for k, one in batch.items()}
            batches.append(Call((), named))
        else:
            raise TypeError(
                "quantize_: each batch of calibration is a tensor or a dict of keywords, but got "
                f"{type(batch).__name__}. To drop labels, give (x for x, _ in loader)."
            )
    if not batches:
        raise ValueError("quantize_: calibration is empty. Give some of the model's inputs.")
    return batches


@contextlib.contextmanager
def _inferring(model: nn.Module) -> Iterator[None]:
    """No dropout, no gradients, and transformers' experts as a loop of plain products."""
    modes = {name: module.training for name, module in model.named_modules()}
    configs = [module.config for module in model.modules() if hasattr(module, "has_gate")]
    kinds = [config._experts_implementation for config in configs]
    try:
        for config in configs:
            config._experts_implementation = "eager"
        with torch.no_grad():
            model.eval()
            yield
    finally:
        for config, kind in zip(configs, kinds, strict=True):
            config._experts_implementation = kind
        for name, module in model.named_modules():
            module.training = modes.get(name, module.training)
