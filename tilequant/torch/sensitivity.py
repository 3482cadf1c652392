"""Measures how much each matrix's errors move a model's output, and spends a budget by that.

The gradient of a random probe of the output has, as its expected square, the curvature of the loss
in each weight. For logits that loss is the KL divergence, and for other outputs the squared error.
"""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tilequant.create.budgets import Offers, Sensitivity, family_of, offers_for, spend
from tilequant.progress import progress
from tilequant_kernels.layout.counting import ceil_div

from .calibration import is_multiplied
from .planning import Step
from .replaying import Call, inferring

_PROBES = 8  # batches. Each costs three forward passes, and the sums over rows average much noise.
_LEFT_BY_FEEDBACK = 0.5  # of the loss of a plain search, roughly


def sensitivities(
    model: nn.Module, steps: Sequence[Step], batches: Sequence[Call]
) -> dict[str, Sensitivity]:
    """By name, for each matrix that the outputs depend on. It runs where the model is."""
    sums: dict[str, Any] = {}

    def add(step: Step, parameter: Tensor) -> None:
        squares = (
            step.matrices[0].rows_of(parameter.grad.to_dense()).double().square_().flatten(0, -2)
        )
        rows, columns = sums.get(step.name, (0, 0))
        sums[step.name], parameter.grad = (rows + squares.sum(1), columns + squares.sum(0)), None

    chosen, random = batches[:: ceil_div(len(batches), _PROBES)], torch.Generator().manual_seed(0)
    parameters = [step.parameter_in(model) for step in steps]
    with contextlib.ExitStack() as stack:
        for context in inferring(model), torch.inference_mode(False), torch.enable_grad():
            stack.enter_context(context)
        for step, parameter in zip(steps, parameters, strict=True):
            stack.callback(setattr, parameter, "grad", parameter.grad)
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_().grad = None
            hook = functools.partial(add, step)
            stack.enter_context(parameter.register_post_accumulate_grad_hook(hook))
        begin = stack.enter_context(progress(len(chosen)))
        for batch in chosen if steps else ():
            begin("Measuring each layer's sensitivity")
            with torch.autograd.graph.allow_mutation_on_saved_tensors():
                probe = _probe(batch.copied(parameters[0].device).run(model, ()), random)
                if probe is not None:
                    probe.backward(inputs=parameters)

    found = {}
    for step in steps:
        rows, columns = (one.cpu().numpy() for one in sums.get(step.name, torch.zeros(2, 1)))
        if not np.isfinite(total := rows.sum()):
            raise ValueError(
                f"quantize_: the gradients of {step.name} are not finite. Check the calibration "
                "and the weights, or use bfloat16 or float32."
            )
        if total:
            share = _LEFT_BY_FEEDBACK if is_multiplied(step, model) else 1
            found[step.name] = Sensitivity(share * rows, columns / total)
    return found


def _probe(output: Any, random: torch.Generator) -> Tensor | None:
    logits = output.get("logits") if isinstance(output, Mapping) else None
    if isinstance(logits, Tensor) and logits.requires_grad and logits.shape[-1] > 1:
        rows = logits.flatten(0, -2).float().log_softmax(-1)
        marks = torch.rand(len(rows), 1, generator=random).to(rows.device)
        drawn = torch.searchsorted(rows.detach().exp().cumsum_(-1), marks)
        return rows.gather(1, drawn.clamp(max=rows.shape[1] - 1)).sum()
    parts = output.values() if isinstance(output, Mapping) else output
    for one in [output] if isinstance(output, Tensor) else parts or ():
        if isinstance(one, Tensor) and one.requires_grad and one.ndim:
            return (one * torch.randn(one.shape, generator=random).to(one.device)).sum()
    return None


def within_budget(
    model: nn.Module, steps: list[Step], bits: float, batches: Sequence[Call]
) -> list[Step]:
    """The steps, with new formats for those that are free to change."""
    free = [step for step in steps if step.format and step.budgeted]
    measured, offers = sensitivities(model, free, batches) if batches else {}, dict[str, Offers]()
    with progress(len(free)) as begin:
        for step in free:
            begin(f"Trying formats on {step.name}")
            # One that was not measured keeps its format. So does a head, unless all were.
            if step.name in measured or not (measured or step.matrices[0].sensitive):
                sensitivity = measured.get(step.name, Sensitivity())
                if found := _offers(step, step.parameter_in(model), sensitivity):
                    offers[step.name] = found

    sizes = {id(one): one.numel() * one.element_size() for one in model.parameters()}
    fixed = 0
    for step in steps:
        if step.format:
            floats = step.parameter_in(model)
            sizes[id(floats)] *= bool(step.left)  # a tied name may keep them
            fixed += 0 if step.name in offers else step.nbytes_for(floats)
    values, fixed = sum(one.numel() for one in model.parameters()), fixed + sum(sizes.values())
    formats = spend("quantize_", bits, values, fixed, offers)
    return [step.given(formats[step.name]) if step.name in formats else step for step in steps]


def _offers(step: Step, floats: Tensor, sensitivity: Sensitivity) -> Offers:
    assert step.budgeted and step.format
    rows = step.matrices[0].rows_of(floats.detach())

    def rows_at(flat: np.ndarray) -> np.ndarray:
        return rows[np.unravel_index(flat, rows.shape[:-1])].float().cpu().numpy()

    formats = dict.fromkeys([*family_of(step.budgeted), step.format])
    return offers_for(rows_at, tuple(rows.shape), formats, sensitivity)
