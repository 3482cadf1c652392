"""Every use of torch's private names. Importing this module does not import torch."""

from collections.abc import Callable
from typing import Any

from tilequant_kernels.jit.private_names import MovedNameError, attribute, find

RAW_STREAM = "torch._C._cuda_getCurrentRawStream"
OVERRIDDEN_METHODS = "_apply", "_save_to_state_dict", "_load_from_state_dict"
HOOK_TABLES = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"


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


def has_hooks(module: Any) -> bool:
    """Whether a module has forward or backward hooks. torch has no public way to list them."""
    return any(attribute("torch", module, table) for table in HOOK_TABLES)


def unshare_buffers(module: Any) -> None:
    """Give a shallow copy its own table of buffers, so that assigning one spares the original."""
    module._buffers = dict(attribute("torch", module, "_buffers"))


class ExtraWeights:
    """Lets a module hold weights that are not torch tensors. List it before `nn.Module`.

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

    def _saved_weights(self, prefix: str) -> dict[str, Any]:
        """The weights' entries in a state dict."""
        raise NotImplementedError

    def _load_weights(
        self, state: dict[str, Any], prefix: str, missing: list[str], errors: list[str]
    ) -> dict[str, Any]:
        """Take the weights' entries from a state dict, and return the rest for torch to load."""
        raise NotImplementedError

    def _apply(self, convert: Callable[[Any], Any], *options: Any, **named: Any) -> Any:
        torchs: Any = super()
        self._convert(convert, lambda: torchs._apply(convert, *options, **named))
        return self

    def _save_to_state_dict(self, destination: dict, prefix: str, keep_vars: bool) -> None:
        torchs: Any = super()
        destination.update(self._saved_weights(prefix))
        torchs._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self, state: dict, prefix: str, metadata: Any, strict: bool, *faults: list[str]
    ) -> None:
        torchs: Any = super()
        missing, _, errors = faults
        others = self._load_weights(state, prefix, missing, errors)
        torchs._load_from_state_dict(others, prefix, metadata, strict, *faults)
