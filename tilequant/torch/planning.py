"""What becomes of each of a model's matrices, decided before any is read."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from tilequant.core.facts import BlockQuantFact
from tilequant.core.format import Format
from tilequant.core.mixtures import SHORTEST_ROW, Choice, Mixture, matches
from tilequant.core.presets import FORMATS, fitting, misfit
from tilequant.create.concatenate import concatenate
from tilequant.create.host_source import HostSource
from tilequant.create.quantize import quantize, quantize_source, recipe_for
from tilequant.tensor import QuantizedTensor

from .matrices import HEAD, TIED, Matrix, tied_groups
from .packed import PackedTensor, eight_bits, viewed

_ENOUGH_BITS = 6
_ANY_FORMATS = "up", "search"  # methods


class Step(NamedTuple):
    """For the names of one parameter: `left` keep its floats, and `matrices` get `format`.

    budgeted      the format that was asked for, if a budget may pick another of its family
    tensor_scale  one that it must share with other matrices
    """

    matrices: list[Matrix]
    left: list[Matrix]
    format: Format | None = None
    method: str | None = None
    note: str | None = None
    budgeted: Format | None = None
    tensor_scale: float | None = None

    @property
    def name(self) -> str:
        return (self.matrices or self.left)[0].name

    def given(self, format: Format) -> "Step":
        """With a budget's choice."""
        note = None if format == self.budgeted else f"{format} instead: it suits the budget best"
        method = self.method if format == self.format or self.method in _ANY_FORMATS else None
        return self._replace(format=format, method=method, note=note)

    def nbytes_for(self, floats: Tensor) -> int:
        assert self.format is not None
        return BlockQuantFact(self.format, tuple(self.matrices[0].rows_of(floats).shape)).nbytes

    def holder_in(self, model: nn.Module) -> nn.Module:
        return model.get_submodule(self.matrices[0].layer)

    def parameter_in(self, model: nn.Module) -> Tensor:
        return getattr(self.holder_in(model), self.matrices[0].attribute)

    def quantized(
        self, values: Tensor, module: nn.Module, hessians: Iterable[Any] | None = None
    ) -> QuantizedTensor:
        """With the shape of `values`, except that filters stay as `conv` takes them.

        `hessians` has one for each matrix of a stack. With them, the result is on the CPU.
        """
        matrix, format = self.matrices[0], self.format
        assert format is not None
        rows = matrix.rows_of(values.detach())

        def encoded(floats: Tensor, hessian: Any) -> QuantizedTensor:
            source = HostSource(floats.float().contiguous().cpu().numpy())
            options = {"hessian": hessian, "tensor_scale": self.tensor_scale}
            return quantize_source(source, format, self.method, **options)

        if hessians is None:
            w = quantize(rows, format, method=self.method)
        elif rows.ndim == 2:
            w = encoded(rows, *hessians)
        else:
            w = concatenate([encoded(*pair) for pair in zip(rows.split(1), hessians, strict=True)])
        if matrix.axis is None or isinstance(module, nn.Conv2d):
            return w
        axes = [*range(w.ndim - 1)]
        axes.insert(matrix.axis % w.ndim, w.ndim - 1)
        return viewed(w, tuple(axes))


class Request:
    """The arguments of `quantize_`, checked."""

    def __init__(
        self, op: str, format: Any, method: str | None, exclude: str | Iterable[str]
    ) -> None:
        self._op, self._mixture, self._method = op, Mixture(op, format), method
        self._excluded = [exclude] if isinstance(exclude, str) else [*exclude]
        for one in self._mixture.formats:
            recipe_for(one, method)

    def steps(self, model: nn.Module, ties: dict[str, str]) -> list[Step]:
        modules = dict(model.named_modules(remove_duplicate=False))
        groups = tied_groups(model, ties)
        names = [matrix.name for group in groups for matrix in group]
        for pattern in *self._excluded, *self._mixture.patterns:
            if not any(matches(name, pattern) for name in (*modules, *names)):
                raise ValueError(
                    f"{self._op}: no module's whole name matches {pattern!r}. Use * for any text, "
                    "and named_modules() to see the names."
                )
        experts = max(_count(getattr(module, "num_experts", 0)) for module in modules.values())
        choices = self._mixture.choices(names, experts)

        def step_for(group: list[Matrix]) -> Step:
            # In a shared block, two names have one place.
            spared = {
                (modules[one.layer], one.attribute)
                for one in group
                if choices[one.name].format is None
                or any(matches(one.name, pattern) for pattern in self._excluded)
            }
            left = [one for one in group if (modules[one.layer], one.attribute) in spared]
            if not (chosen := [one for one in group if one not in left]):
                return Step([], left)
            parameter = getattr(modules[chosen[0].layer], chosen[0].attribute)
            choice = max((choices[one.name] for one in chosen), key=lambda one: one.rank)
            return self._step(Step(chosen, left), parameter, choice)

        return [step_for(group) for group in groups]

    def _step(self, step: Step, parameter: Tensor, choice: Choice) -> Step:
        if isinstance(parameter, PackedTensor):
            return step._replace(note=f"left: it is already {parameter.format}")
        if obstacle := next((one.obstacle for one in step.matrices if one.obstacle), None):
            return step._replace(note=f"left: {obstacle}")
        (asked, is_default, reason), matrix = choice, step.matrices[0]
        assert asked is not None
        columns = matrix.columns(parameter.shape)
        format = fitting(asked, columns)
        if format != asked:
            reason = misfit(asked, columns)
        if format is None and parameter.ndim > 2 and parameter[0].numel() >= SHORTEST_ROW:
            # Filters over a few channels, such as an image's. One row each makes whole blocks.
            flat = [one._replace(axis=None) for one in step.matrices]
            if matrix.axis == 1 or matrix.sensitive:
                step, columns = step._replace(matrices=flat), parameter[0].numel()
                format = eight_bits(columns)
        if format is None:
            return step._replace(note=f"left: {reason}")
        if is_default and matrix.sensitive and format.bits_per_weight < _ENOUGH_BITS:
            # A head is read whole for every token, so its size is time. llama.cpp's recipes give
            # a tied one q6_k too, which raises GPT-2's perplexity by another tenth.
            is_head = matrix.sensitive in ((HEAD, TIED) if self._mixture.recipe else (HEAD,))
            format = (is_head and fitting(FORMATS["q6_k"], columns)) or eight_bits(columns)
            reason = f"{matrix.sensitive} needs more bits"
        method = self._method if format == asked or self._method in _ANY_FORMATS else None
        return step._replace(
            format=format,
            method=method,
            note=reason and f"{format} instead: {reason}",
            budgeted=None if self._mixture.pins(choice) else asked,
        )


def _count(given: Any) -> int:
    return given if isinstance(given, int) else 0
