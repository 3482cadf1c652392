"""`quantize_`: packs a model's matrices, and swaps its plain layers for ours."""

import contextlib
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from tilequant.core.format import Format
from tilequant.create.budgets import checked_bits
from tilequant.create.objectives import searching
from tilequant.ops.dispatch import checked_options
from tilequant.tensor import QuantizedTensor
from tilequant_kernels.jit.compiler_thread import imported

from . import placing, state
from .calibration import calibrate
from .planning import Request, Step
from .replaying import Call, batches_of
from .sensitivity import within_budget


def quantize_(
    module: nn.Module,
    format: str | Format | Mapping[str, str | Format | None],
    *,
    method: str | None = None,
    activations: str | None = None,
    exclude: str | Iterable[str] = (),
    calibration: Iterable[Any] | None = None,
    bits: float | None = None,
) -> dict[str, str]:
    """Quantize the matrices inside `module`, in place.

    It returns, by name, what became of each that it had to leave or give another format.
    Layers that shared a weight still do. `method` is as in `quantize`, and `activations` as in
    `matmul`.

    format       a format; a llama.cpp recipe, such as "q4_k_m"; or a mapping from patterns to
                 either, where the first match decides, and None or no match leaves floats
    exclude      patterns for the names of layers to leave, such as "lm_head" or "*.router".
                 A module's name leaves all inside it.
    calibration  batches of the module's inputs, each a tensor or a dict of keywords. Each matrix is
                 then rounded for the least error in its outputs.
    bits         a budget for the mean over all parameters. Each matrix gets the format of
                 `format`'s family that serves the model's outputs best.

    >>> model = torch.nn.Sequential(torch.nn.Linear(64, 10), torch.nn.Linear(10, 2))
    >>> for name, outcome in tq.torch.quantize_(model, "q4_k").items():
    ...     print(name, outcome)
    0 q5_0 instead: rows of 64 are not whole q4_k blocks
    1 left: rows of 10 are not whole q4_k blocks
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"quantize_: needs a torch module, but got {type(module).__name__}.")
    if type(module) in placing.REPLACED:
        raise ValueError("quantize_: a layer cannot replace itself. Put it in an nn.Sequential.")
    if calibration is not None:
        method = searching("quantize_", "calibration", method)
    request = Request("quantize_", format, method, exclude)
    checked_options("quantize_", activations, None)
    bits = None if bits is None else checked_bits("quantize_", bits)
    # Steps hold only names, so that each layer's floats are freed once it is replaced.
    steps, batches = (
        request.steps(module, {}),
        [] if calibration is None else batches_of(calibration),
    )
    if bits is not None:
        steps = within_budget(module, steps, bits, batches)
    report = _carried_out(module, steps, batches, activations)

    if "transformers" in sys.modules:
        with contextlib.suppress(ImportError):  # from a release that we do not support
            imported("tilequant.transformers.quantizer").adopt(module, format, activations)
    return report


def _carried_out(
    module: nn.Module, steps: list[Step], batches: list[Call], activations: str | None
) -> dict[str, str]:
    report: dict[str, str] = {}

    def pack(step: Step, w: QuantizedTensor | None = None) -> None:
        note = step.note
        if step.format:
            layer, floats = step.holder_in(module), step.parameter_in(module)
            try:
                w = step.quantized(floats, layer) if w is None else w.to(floats.device)
            except ValueError as obstacle:
                note = f"left: {obstacle}"
            else:
                parameter = state.parameter_like(floats, w, layer, activations=activations)
                placing.place(module, [matrix.name for matrix in step.matrices], parameter)
        else:  # an earlier release may have packed it, and so may its state dicts
            for matrix in step.matrices:
                placing.accept_packed_state(module.get_submodule(matrix.layer))
        report.update({matrix.label: note for matrix in step.matrices if note})

    for step in calibrate(module, steps, batches, pack) if batches else steps:
        pack(step)
    return report
