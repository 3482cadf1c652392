"""`tilequant quantize --bits`: gives each matrix of a plan the format that a budget favours."""

from collections.abc import Callable, Iterable, Mapping
from math import prod

import numpy as np

from tilequant.core.facts import BlockQuantFact
from tilequant.core.format import Format
from tilequant.core.mixtures import Mixture
from tilequant.create.budgets import Offers, Sensitivity, offers_for, spend, together
from tilequant.files import Checkpoint
from tilequant.interop import host_arrays
from tilequant.progress import progress

from .planning import Plan
from .weights import Weight

Candidates = Callable[[Format, Mapping[str, Weight]], Iterable[Format]]


def within_budget(
    plan: Plan,
    model: Checkpoint,
    mixture: Mixture,
    bits: float,
    sensitivities: Mapping[str, Sensitivity],
    groups: Iterable[list[str]],
    candidates: Candidates,
) -> Plan:
    """Only matrices with a sensitivity change. Each of `groups` gets one format.

    `candidates` gives the formats that the output can hold in place of the one asked for.
    """
    choices, offers = mixture.choices(model), dict[tuple[str, ...], Offers]()
    free = {name for name in sensitivities if not mixture.pins(choices[name])}
    free -= {name for name, step in plan.steps.items() if step.absorbs}
    with progress(len(plan.steps)) as begin:
        for names in _merged(plan.steps, groups):
            begin(f"Trying formats on {names[0]}", len(names))
            if free.issuperset(names):
                weights = {name: plan.weight(model, name) for name in names}
                own = plan.steps[names[0]].format
                formats = dict.fromkeys(
                    [own, *candidates(choices[names[0]].format or own, weights)]
                )
                each = [_offers(weights[name], formats, sensitivities[name]) for name in names]
                if found := together(each):
                    offers[names] = found

    def nbytes(name: str) -> int:
        if name not in plan.steps:
            return model._entry(name).nbytes
        return BlockQuantFact(plan.steps[name].format, plan.weight(model, name).shape).nbytes

    fixed = sum(map(nbytes, model.keys() - {name for names in offers for name in names}))
    values = sum(prod(model._entry(name).shape) for name in model)
    steps, notes = dict(plan.steps), dict(plan.notes)
    for names, format in spend("--bits", bits, values, fixed, offers).items():
        for name in names:
            if format != steps[name].format:
                steps[name] = steps[name]._replace(format=format, tensor_scale=None)
                notes[name] = f"{format} instead: it suits the budget best"
    return Plan(steps, notes, plan.left)


def _merged(names: Iterable[str], groups: Iterable[list[str]]) -> list[tuple[str, ...]]:
    """`names`, in the smallest sets that split none of the groups."""
    sets: dict[str, tuple[str, ...]] = {name: (name,) for name in names}
    for group in groups:
        whole = tuple(sorted({one for name in group for one in sets.get(name, ())}))
        sets |= dict.fromkeys(whole, whole)
    return [*{id(one): one for one in sets.values()}.values()]


def _offers(weight: Weight, formats: Iterable[Format], sensitivity: Sensitivity) -> Offers:
    source = weight.source()

    def rows_at(flat: np.ndarray) -> np.ndarray:
        rows = [source.values(slice(at, at + 1)) for at in flat.tolist()]
        return host_arrays.as_float32(np.concatenate(rows))

    return offers_for(rows_at, weight.shape, formats, sensitivity)
