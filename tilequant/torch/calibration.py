"""Quantizes a model block by block, for the least error on sample inputs.

Two streams of activations go through it: the *exact* one, and the *rounded* one, which has the
error of all that is packed so far. Each matrix is fitted to give the exact outputs from the rounded
inputs.
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tilequant.progress import progress
from tilequant.tensor import QuantizedTensor

from .matrices import TIED
from .planning import Step
from .replaying import (
    Call,
    Enough,
    Watching,
    are_equal,
    inferring,
    recorded,
    stacks_in,
    tensors_of,
    touring,
    visiting,
)
from .statistics import Statistics

_UNSEEN = "not calibrated: no input was seen to multiply it"

Gathered = dict[str, dict[int, Statistics]]  # by parameter, and then by matrix of a stack


class Streams(NamedTuple):
    """What each call of a block returned."""

    exact: Sequence[Any] = ()
    rounded: Sequence[Any] = ()


class Group:
    """Some of a model's matrices, while they are calibrated."""

    def __init__(self, model: nn.Module, steps: dict[str, Step]) -> None:
        self._model, self._steps = model, steps
        self.packed: dict[str, QuantizedTensor] = {}

    def _watching(self, names: Iterable[str], see: Any, memory: Any = None) -> Watching:
        steps = {name: self._steps[name] for name in names}
        weights = {n: (s.parameter_in(self._model), s.matrices[0].axis) for n, s in steps.items()}
        return Watching(weights, see, memory)  # type: ignore[arg-type]

    def gathering(self, names: Iterable[str]) -> tuple[Watching, Gathered]:
        """The statistics fill while the model runs under the watch."""
        found: Gathered = defaultdict(lambda: defaultdict(Statistics))
        return self._watching(names, lambda name, at, x: found[name][at].add(x)), found

    def quantize(self, names: Sequence[str], statistics: dict[int, Statistics]) -> None:
        """Adds to `packed` the matrices that had these inputs."""
        if not all(one.is_finite() for one in statistics.values()):
            raise ValueError(
                f"quantize_: the inputs of {names[0]} are not finite. Check the calibration and "
                "the weights before it, or use bfloat16 or float32. Earlier blocks may be packed."
            )
        shared = statistics[0].couplings()
        for name in names:
            step = self._steps[name]
            rows = (matrix := step.matrices[0]).rows_of(step.parameter_in(self._model).data)
            count = len(rows) if rows.ndim == 3 else 1
            hessians = (statistics[at].couplings() if at else shared for at in range(count))
            wanted = statistics[0].corrected(rows).movedim(-1, matrix.axis)
            with contextlib.suppress(ValueError):  # the plain attempt that follows reports why
                self.packed[name] = step.quantized(wanted, step.holder_in(self._model), hessians)

    def run(self, block: nn.Module, calls: list[Call], given: Streams) -> Streams:
        """Fills `packed` from a block that holds them all. It has its floats again afterwards."""
        uses: list[list[tuple[str, Tensor]]] = []

        def see(name: str, _: int, x: Tensor) -> None:
            is_shared = uses[-1] and are_equal(uses[-1][-1][1], x)
            uses[-1].append((name, uses[-1][-1][1] if is_shared else x.clone()))

        with self._watching(self._steps, see):
            exact = []
            for call in calls:
                uses.append([])
                exact.append(call.run(block, given.exact))
        stages, others = _stages_of(uses, set(filter(self._is_plain, self._steps)))
        memories: list[list[Tensor]] = [[] for _ in calls]

        def replay(names: list[str], see: Any) -> list[Any]:
            results = []
            for call, memory in zip(calls, memories, strict=True):
                with self._watching(names, see, memory):
                    results.append(call.run(block, given.rounded))
            return results

        with contextlib.ExitStack() as floats:
            for stage in stages:
                statistics = Statistics()
                replay(stage[:1], _adding(statistics, (dict(one)[stage[0]] for one in uses)))
                self.quantize(stage, {0: statistics})
                self._round(stage, floats)
            if others:
                memories = [None] * len(calls)  # type: ignore[list-item]
                watch, found = self.gathering(others)
                with watch:
                    replay([], None)
                for name in [*found]:
                    self.quantize([name], found.pop(name))
                self._round(others, floats)
            return Streams(exact, replay([], None))

    def _is_plain(self, name: str) -> bool:
        """Not an expert, nor a tied embedding, which a correction would spoil as a table."""
        step = self._steps[name]
        is_expert = "expert" in name or step.parameter_in(self._model).ndim > 2
        return not is_expert and step.matrices[0].sensitive != TIED

    def _round(self, names: list[str], floats: contextlib.ExitStack) -> None:
        """Gives parameters their packed values, until `floats` closes."""
        for name in self.packed.keys() & names:
            parameter = self._steps[name].parameter_in(self._model)
            floats.callback(setattr, parameter, "data", parameter.data)
            values = torch.from_numpy(self.packed[name].dequantize())
            parameter.data = torch.empty_like(parameter.data).copy_(values)


def _adding(statistics: Statistics, exact: Iterable[Tensor]) -> Callable[..., None]:
    inputs = iter(exact)

    def see(_: str, matrix: int, x: Tensor) -> None:
        statistics.add(x, next(inputs))
        raise Enough

    return see


def _stages_of(
    uses: list[list[tuple[str, Tensor]]], plain: set[str]
) -> tuple[list[list[str]], list[str]]:
    """The `plain` matrices that each call uses once, in order and grouped by their input.

    Then the others, whose inputs in one stream do not pair with those in the other.
    """
    counts = [Counter(name for name, _ in one) for one in uses]
    stages: dict[int, list[str]] = defaultdict(list)
    for name, x in uses[0] if uses else ():
        if name in plain and all(one[name] == 1 for one in counts):
            stages[id(x)].append(name)
    staged = {name for stage in stages.values() for name in stage}
    return [*stages.values()], sorted({name for one in counts for name in one} - staged)


def calibrate(
    model: nn.Module, steps: list[Step], batches: list[Call], pack: Callable[[Step, Any], None]
) -> list[Step]:
    """Gives `pack` each matrix that the batches reach, on the CPU, and returns the other steps.

    If the model or a batch is on a GPU, the work is done there.
    """
    waiting = {step.name: step for step in steps if step.format and is_multiplied(step, model)}
    candidates = set(waiting)
    tensors = *(one for batch in batches for one in batch.tensors), *model.parameters()
    device = next((torch.device(one.device) for one in tensors if one.is_cuda), torch.device("cpu"))
    batches = [batch.copied(device) for batch in batches] if device.type != "cpu" else batches
    del tensors  # or the floats would outlive their packing

    def steps_in(module: nn.Module) -> dict[str, Step]:
        own = {id(parameter) for parameter in module.parameters()}
        return {name: s for name, s in waiting.items() if id(s.parameter_in(model)) in own}

    def finish(group: Group) -> None:
        for name, w in group.packed.items():
            pack(waiting.pop(name), w)

    def run(block: nn.Module, calls: list[Call], given: Streams) -> Streams:
        with visiting(tensors_of(block), device):
            streams = (group := Group(model, steps_in(block))).run(block, calls, given)
        finish(group)
        return streams

    stacks = [stack for stack in stacks_in(model) if steps_in(stack)]
    inside = {name for stack in stacks for name in steps_in(stack)}
    outer = Group(model, {name: step for name, step in waiting.items() if name not in inside})
    with inferring(model), progress(sum(map(len, stacks)) + 1) as begin:
        (watch, found), are_called = outer.gathering(candidates - inside), bool(stacks)
        for stack in stacks:
            blocks, streams = [*stack], Streams()
            with touring(model, device), watch if stack is stacks[0] else contextlib.nullcontext():
                each = recorded(model, batches, blocks)
            are_called &= any(each)  # a list may only hold layers, which another module calls
            for at in range(len(blocks)):
                begin(f"Calibrating block {at + 1} of {len(blocks)}")
                streams = run(blocks.pop(0), each.pop(0), streams)
        begin("Calibrating the layers outside the blocks")
        for name in [*found]:
            outer.quantize([name], found.pop(name))
        finish(outer)
        if not are_called:
            run(model, batches, Streams())

    def noted(step: Step) -> Step:
        note = "; ".join(filter(None, [step.note, _UNSEEN]))
        return step._replace(note=note) if step.name in waiting else step

    done = candidates - waiting.keys()
    return [noted(step) for step in steps if step.name not in done]


def is_multiplied(step: Step, model: nn.Module) -> bool:
    """Feedback would only add to the error of a table's rows, unless a head shares them."""
    layers = [model.get_submodule(matrix.layer) for matrix in step.matrices]
    if all(isinstance(one, nn.Embedding | nn.Conv1d | nn.Conv2d) for one in layers):
        return False
    return step.matrices[0].axis is not None and step.parameter_in(model).ndim <= 3
