"""Every use of torch's private names. Importing this module does not import torch."""

import contextlib
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

from tilequant_kernels.jit.private_names import MovedNameError, attribute, find

RAW_STREAM = "torch._C._cuda_getCurrentRawStream"
OVERRIDDEN_METHODS = "_apply", "_save_to_state_dict", "_load_from_state_dict"
HOOK_TABLES = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_hook_tables = operator.attrgetter(*HOOK_TABLES)


def current_stream_reader() -> Callable[[int], int]:
    """Make `read(ordinal)`, which gives the handle of torch's current stream on that GPU.

    Make it once and keep it. The public accessor is only the fallback, because it builds a
    `Stream` object, which costs more than a launch.
    """
    try:
        return find("torch", RAW_STREAM)
    except MovedNameError:
        import torch

        return lambda ordinal: torch.cuda.current_stream(ordinal).cuda_stream


@contextlib.contextmanager
def quick_products() -> Iterator[None]:
    """Lets float32 products round their inputs as the hardware likes. torch before 2.9 cannot.

    On a CPU that also takes them from MKL to oneDNN, which is three times faster on AMD's.
    """
    backends = sys.modules["torch"].backends
    with contextlib.ExitStack() as settings:
        if hasattr(backends.mkldnn, "matmul"):
            for one, kind in (backends.mkldnn.matmul, "bf16"), (backends.cuda.matmul, "tf32"):
                settings.callback(setattr, one, "fp32_precision", one.fp32_precision)
                one.fp32_precision = kind
        yield


def has_hooks(module: Any) -> bool:
    """Whether a module has forward or backward hooks. torch has no public way to list them."""
    try:
        return any(_hook_tables(module))
    except AttributeError:  # which this names
        return any(attribute("torch", module, table) for table in HOOK_TABLES)


def has_global_hooks() -> bool:
    """Whether any forward hook is registered for all modules."""
    tables = sys.modules["torch.nn.modules.module"]
    return bool(tables._global_forward_hooks or tables._global_forward_pre_hooks)


def unshare_buffers(module: Any) -> None:
    """Give a shallow copy its own tables of tensors, so that assigning one spares the original."""
    for table in "_buffers", "_parameters":
        vars(module)[table] = dict(attribute("torch", module, table))


def parameters_of(module: Any) -> dict[str, Any]:
    """A module's own table. `named_parameters` is slow, and cannot replace one unchecked."""
    return module._parameters


def children_of(module: Any) -> dict[str, Any]:
    """Likewise, for its submodules."""
    return module._modules


def subclass_names() -> tuple[Any, ...]:
    """What a tensor subclass needs: a constructor, a switch for its overrides, and a tree map."""
    names = "Tensor._make_wrapper_subclass", "_C.DisableTorchFunctionSubclass"
    return tuple(find("torch", f"torch.{name}") for name in (*names, "utils._pytree.tree_map_only"))


def written_arguments(op: Any, arguments: tuple, options: dict[str, Any]) -> list[Any]:
    """Those that an ATen operator changes in place."""
    declared = attribute("torch", op, "_schema").arguments
    given = {one.name: value for one, value in zip(declared, arguments, strict=False)} | options
    return [given.get(one.name) for one in declared if one.alias_info and one.alias_info.is_write]


class ExtraWeights:
    """Lets a module move, save and load its weights in its own way. List it before `nn.Module`.

    torch has no public hook for `.to()`. It has some for state dicts, but they are registered on
    each instance, so layers that are already pickled would lack them.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for method in OVERRIDDEN_METHODS:  # an override that torch never calls would fail silently
            find("torch", f"torch.nn.Module.{method}")

    def _convert(self, convert: Callable[[Any], Any], convert_tensors: Callable[[], Any]) -> None:
        """Follow `.to()` and its kin. `convert_tensors()` converts the parameters and buffers."""
        raise NotImplementedError

    def _save_weights(self, state: dict[str, Any], prefix: str) -> None:
        """Rewrite the entries that torch has put in a state dict."""
        raise NotImplementedError

    def _load_weights(self, state: dict[str, Any], prefix: str, errors: list[str]) -> None:
        """Take the weights' entries from a state dict, and leave the rest for torch to load."""
        raise NotImplementedError

    def _apply(self, convert: Callable[[Any], Any], *options: Any, **named: Any) -> Any:
        torchs: Any = super()
        self._convert(convert, lambda: torchs._apply(convert, *options, **named))
        return self

    def _save_to_state_dict(self, destination: dict, prefix: str, keep_vars: bool) -> None:
        torchs: Any = super()
        torchs._save_to_state_dict(destination, prefix, keep_vars)
        self._save_weights(destination, prefix)

    def _load_from_state_dict(
        self, state: dict, prefix: str, metadata: Any, strict: bool, *faults: list[str]
    ) -> None:
        torchs: Any = super()
        *_, errors = faults
        self._load_weights(state := dict(state), prefix, errors)
        torchs._load_from_state_dict(state, prefix, metadata, strict, *faults)
