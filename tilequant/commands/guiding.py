"""What guides `tilequant quantize` beyond the weights: a text, an imatrix, a budget of bits."""

import functools
import importlib.util
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilequant.core.facts import BlockQuantFact
from tilequant.core.format import Format
from tilequant.core.mixtures import Mixture
from tilequant.create.budgets import Sensitivity, checked_bits, family_of
from tilequant.create.concatenate import concatenate
from tilequant.create.host_source import HostSource
from tilequant.create.objectives import searching
from tilequant.create.quantize import quantize_source
from tilequant.files import Checkpoint
from tilequant.files.entries import Packed
from tilequant.files.gguf_tensors import as_stored
from tilequant.files.imatrix import importances
from tilequant_kernels.jit.compiler_thread import imported

from . import layout_planning
from .budgeting import within_budget
from .evaluate import Text
from .planning import Plan, Step, is_head_or_table, without_repeats
from .weights import Weight


class Guides(NamedTuple):
    text: Text | None = None
    imatrix: Path | None = None
    bits: float | None = None
    device: str = "cpu"

    @property
    def are_given(self) -> bool:
        return bool(self.text or self.imatrix or self.bits is not None)

    def checked_method(self, method: str | None) -> str | None:
        """Each implies a search."""
        if self.bits is not None:
            checked_bits("quantize", self.bits)
        if self.text and importlib.util.find_spec("transformers") is None:
            raise ValueError(
                "--calibrate needs transformers, which the transformers extra installs."
            )
        if self.text and self.imatrix:
            raise ValueError(
                "--calibrate finds all that an imatrix holds, and more. Give only one."
            )
        if self.device != "cpu" and not self.text:
            raise ValueError("--device is where --calibrate runs the model. Give both, or neither.")
        option = "--calibrate" if self.text else "--imatrix" if self.imatrix else "--bits"
        return searching("quantize", option, method) if self.are_given else method


class Encoder:
    """Settles a plan under some guides, and then encodes its matrices. Calibration is done here."""

    def __init__(self, model: Checkpoint, plan: Plan, method: str | None, guides: Guides) -> None:
        self.plan, self._model, self._method, self._guides = plan, model, method, guides
        self._importances: dict[str, np.ndarray] = {}
        self._calibration: Any = None
        self._calibrated: dict[str, Packed] = {}
        weights = {name: plan.weight(model, name) for name in plan.steps}
        if guides.imatrix and weights:
            shapes = {name: weight.shape for name, weight in weights.items()}
            self._importances = importances(guides.imatrix, shapes, model.config.get("model_type"))
        if (text := guides.text) and weights:
            contents, device, first = text.read(), guides.device, model._shards[0]
            sources = {name: weight.source() for name, weight in weights.items()}
            self._calibration = imported("tilequant.transformers.calibrating").Calibration(
                str(first if first.suffix.lower() == ".gguf" else model.path),
                sources,
                device,
                contents,
                text.context,
                text.tokens,
            )

    def spend(self, mixture: Mixture, is_gguf: bool, has_layout: bool) -> None:
        assert self._guides.bits is not None
        groups = layout_planning.groups_in(self.plan) if has_layout else []
        if self._calibration:
            measured = self._calibration.sensitivities()
            groups += self._calibration.groups()
        else:  # nothing says how much a head or a table matters
            lines = self._importances
            measured = {
                name: Sensitivity(None, lines[name].sum(0) if name in lines else None)
                for name in self.plan.steps
                if not is_head_or_table(name)
            }

        def candidates(asked: Format, weights: Mapping[str, Weight]) -> Iterable[Format]:
            if has_layout:
                return layout_planning.held(family_of(asked), weights)
            # GGUF's NVFP4 serves only some tensors, which the plan has already given it.
            family = family_of(as_stored(asked) if is_gguf else asked)
            return [one for one in family if one.name != "ggml_nvfp4"]

        budget = self._model, mixture, self._guides.bits, measured, groups, candidates
        self.plan = within_budget(self.plan, *budget)
        if has_layout:
            self.plan = layout_planning.resettled(self.plan, self._model)

    def calibrate(self) -> None:
        """The last step of planning. It notes each matrix that its guide says nothing about."""
        self.plan = without_repeats(self.plan, self._model)
        steps, notes, calibration = self.plan.steps, self.plan.notes, self._calibration
        if calibration:
            wanted = {name: (step.format, step.tensor_scale) for name, step in steps.items()}
            self._calibrated, self._calibration = calibration.packed(wanted), None
        for name in steps.keys() - self._calibrated.keys() - self._importances.keys():
            if calibration and not calibration.is_table(name):
                note = "not calibrated: no input multiplied it, or the model lays it out otherwise"
            elif self._guides.imatrix and not is_head_or_table(name):
                note = "a plain search: the imatrix lacks it"
            else:
                continue
            notes[name] = "; ".join(filter(None, [notes.get(name), note]))

    def encoded(self, name: str, weight: Weight) -> Packed:
        if name in self._calibrated:
            return self._calibrated[name]
        step, source = self.plan.steps[name], weight.source()
        encode = functools.partial(_encoded, step=step, method=self._method)
        lines = self._importances.get(name, [None])
        if len(lines) == 1:
            return Packed.of(encode(source, lines[0]))
        rows = weight.shape[-2]  # each expert has its own
        matrices = (source.values(slice(at, at + rows)) for at in range(0, len(lines) * rows, rows))
        stack = concatenate(map(encode, map(HostSource, matrices), lines))
        return Packed(BlockQuantFact(step.format, weight.shape), stack._read)


def _encoded(source: HostSource, importance: Any, step: Step, method: str | None) -> Any:
    options = {"importance": importance, "tensor_scale": step.tensor_scale}
    return quantize_source(source, step.format, method, **options)
