"""Finds a model's blocks, records how each is called, and watches what multiplies its weights."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tilequant.interop import torch_compat

# Where each takes its input. The weights come next, and have K at this axis.
_PRODUCTS = {
    nn.functional.linear: (0, -1),
    torch.addmm: (1, 0),
    **dict.fromkeys([torch.matmul, torch.mm, Tensor.matmul, Tensor.__matmul__], (0, 0)),
}
_COSTLY = {*_PRODUCTS, nn.functional.scaled_dot_product_attention}


class Enough(Exception):
    """Ends a forward pass that has shown all that was wanted of it."""


class Call(NamedTuple):
    """If there is a `source`, that call of the block before gives the first argument.

    A call with keywords alone has its first argument under the first of them.
    """

    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    source: int | None = None

    def run(self, block: nn.Module, earlier: Sequence[Any]) -> Any:
        call = self.given(self.first if self.source is None else earlier[self.source])
        with contextlib.suppress(Enough):
            return _first(block(*call.arguments, **call.keywords))

    @property
    def first(self) -> Any:
        return next(iter(self.arguments or self.keywords.values()), None)

    def given(self, first: Any) -> "Call":
        """With a copy of `first` as its first argument, since a block may write to its input."""
        if self.arguments:
            return self._replace(arguments=(_kept(first), *self.arguments[1:]))
        return self._replace(
            keywords=self.keywords | dict(zip(self.keywords, [_kept(first)], strict=False))
        )

    @property
    def tensors(self) -> list[Tensor]:
        return [
            one for one in (*self.arguments, *self.keywords.values()) if isinstance(one, Tensor)
        ]

    def copied(self, device: Any = None) -> "Call":
        def copy(one: Any) -> Any:
            return one.detach().to(device, copy=True) if isinstance(one, Tensor) else one

        keywords = {name: copy(one) for name, one in self.keywords.items()}
        return Call(tuple(map(copy, self.arguments)), keywords)


def batches_of(inputs: Any) -> list[Call]:
    """They are copied, since a loader may fill one buffer again and again."""
    if isinstance(inputs, Tensor | Mapping | str):
        raise TypeError("quantize_: calibration is a list of batches. Put a single one in [ ].")
    batches = []
    for given in inputs:
        batch = given[0] if isinstance(given, list | tuple) and len(given) == 1 else given
        if isinstance(batch, Tensor):
            batches.append(Call((batch,), {}).copied())
        elif isinstance(batch, Mapping):
            batches.append(Call((), dict(batch)).copied())
        else:
            raise TypeError(
                "quantize_: each batch of calibration is a tensor or a dict of keywords, but got "
                f"{type(batch).__name__}. To drop labels, give (x for x, _ in loader)."
            )
    if not batches:
        raise ValueError("quantize_: calibration is empty. Give some of the model's inputs.")
    return batches


@contextlib.contextmanager
def inferring(model: nn.Module) -> Iterator[None]:
    """No dropout, no gradients, and transformers' experts as a loop of plain products."""
    modes = {name: module.training for name, module in model.named_modules()}
    configs = [module.config for module in model.modules() if hasattr(module, "has_gate")]
    kinds = [config._experts_implementation for config in configs]
    try:
        for config in configs:
            config._experts_implementation = "eager"
        with torch.no_grad(), torch_compat.quick_products():
            model.eval()
            yield
    finally:
        for config, kind in zip(configs, kinds, strict=True):
            config._experts_implementation = kind
        for name, module in model.named_modules():
            module.training = modes.get(name, module.training)


@contextlib.contextmanager
def visiting(tensors: Iterable[Tensor], device: torch.device) -> Iterator[None]:
    """Those of a module's `tensors` that are on the CPU have copies on `device` meanwhile."""
    with contextlib.ExitStack() as homes:
        for one in tensors if device.type != "cpu" else ():
            if one.device == torch.device("cpu"):
                homes.callback(setattr, one, "data", one.data)
                one.data = one.data.to(device)
        yield


def tensors_of(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def _first(output: Any) -> Any:
    return output[0] if isinstance(output, tuple) and output else output


def _kept(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def _unless_cache(argument: Any) -> Any:
    """transformers' caches would grow each time that a block is run again."""
    return None if hasattr(argument, "get_seq_length") else argument


def are_equal(first: Any, second: Any) -> bool:
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return False
    is_alike = (first.dtype, first.device) == (second.dtype, second.device)
    return is_alike and torch.equal(first, second)


def stacks_in(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost lists of blocks."""
    if isinstance(module, nn.ModuleList | nn.Sequential) and len(module) > 1:
        yield module
    else:
        for child in module.children():
            yield from stacks_in(child)


def recorded(
    model: nn.Module, batches: Sequence[Call], blocks: list[nn.Module]
) -> list[list[Call]]:
    """Each block's calls. An input that the block before returned is not kept."""
    calls: list[list[Call]] = [[] for _ in blocks]
    latest: list[Any] = [None, None]  # the block that returned last, and a copy of what

    def before(block: nn.Module, arguments: tuple, keywords: dict) -> None:
        at, given = blocks.index(block), tuple(map(_unless_cache, arguments))
        named = {name: _unless_cache(one) for name, one in keywords.items()}
        call = Call(given, named)
        if latest[0] == at - 1 and are_equal(latest[1], call.first):
            calls[at].append(call.given(None)._replace(source=len(calls[at - 1]) - 1))
        else:
            calls[at].append(call.given(call.first))

    def after(block: nn.Module, _: tuple, output: Any) -> None:
        latest[:] = blocks.index(block), _kept(_first(output))

    with contextlib.ExitStack() as hooks:
        for block in set(blocks):
            hooks.enter_context(
                block.register_forward_pre_hook(before, with_kwargs=True, prepend=True)
            )
            hooks.enter_context(block.register_forward_hook(after))
        for batch in batches:
            batch.run(model, ())
    return calls


@contextlib.contextmanager
def touring(model: nn.Module, device: torch.device) -> Iterator[None]:
    """The model runs on `device`, where each of its blocks stays only while it is called."""
    blocks, visits = {block for stack in stacks_in(model) for block in stack}, []

    def arrive(block: nn.Module, _: Any) -> None:
        visits.append(visit := contextlib.ExitStack())
        visit.enter_context(visiting(tensors_of(block), device))

    # A member that only holds layers, such as a `ModuleDict`, is never called, and so stays.
    called = [block for block in blocks if type(block).forward is not nn.Module.forward]
    inner = {module for block in called for module in block.modules()}
    outer = [module for module in model.modules() if module not in inner]
    staying = [t for one in outer for t in (*one.parameters(False), *one.buffers(False))]
    with contextlib.ExitStack() as hooks, visiting(staying, device):
        for block in called if device.type != "cpu" else ():
            hooks.enter_context(block.register_forward_pre_hook(arrive, prepend=True))
            leave = block.register_forward_hook(lambda *_: visits.pop().close(), always_call=True)
            hooks.enter_context(leave)
        yield


class Watching(TorchFunctionMode):
    """Calls `see(name, matrix, x)` before each product with one of `weights`, or its `matrix`.

    `weights` has each parameter with its axis of K. Hooks would miss experts, which are no modules.
    `memory` keeps the results of the costly steps, for a later run that begins with the same ones.
    """

    def __init__(
        self,
        weights: dict[str, tuple[Tensor, int]],
        see: Callable[[str, int, Tensor], None],
        memory: list[Tensor] | None = None,
    ) -> None:
        super().__init__()
        self._weights, self._see, self._memory, self._steps = weights, see, memory, count()

    def __torch_function__(
        self, function: Any, _: Any, arguments: tuple = (), keywords: dict | None = None
    ) -> Any:
        first, summed = _PRODUCTS.get(function, (len(arguments), 0))
        if len(arguments) > first + 1 and type(arguments[first + 1]) in (Tensor, nn.Parameter):
            x, given = arguments[first : first + 2]
            for name, (w, axis) in self._weights.items():
                if (matrix := _matrix_in(w, axis, given, summed)) is not None:
                    self._see(name, matrix, x)
        keywords = keywords or {}
        if self._memory is None or function not in _COSTLY or "out" in keywords:
            return function(*arguments, **keywords)
        if (step := next(self._steps)) == len(self._memory):
            self._memory.append(function(*arguments, **keywords))
        return self._memory[step].clone()


def _matrix_in(w: Tensor, axis: int, given: Tensor, summed: int) -> int | None:
    """Which whole matrix of `w` is `given`, if the product sums along its blocks."""
    pitch, matrices = (w.stride(0), len(w)) if w.ndim == 3 else (1, 1)
    matrix, rest = divmod(given.data_ptr() - w.data_ptr(), max(pitch, 1) * w.itemsize)
    if (
        rest
        or not 0 <= matrix < matrices
        or given.ndim != 2
        or given.numel() * matrices != w.numel()
    ):
        return None
    is_along = (given.shape[summed], given.stride(summed)) == (w.shape[axis], w.stride(axis))
    return matrix if is_along else None
