"""Decoded parts of packed weights. torch would give views, so a write to one must not be lost."""

from typing import Any

from torch import Tensor

from tilequant.interop import torch_compat

_, _without_overrides, _map_only = torch_compat.subclass_names()
_ASSIGNMENTS = "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"


def lost_write() -> RuntimeError:
    return RuntimeError(
        "This is a copy of some packed weights, so a write would not reach them. Write "
        "`weight[index] = values`."
    )


class Excerpt(Tensor):
    """It refuses writes, and so do its views. All else that is made from it is a plain tensor."""

    @staticmethod
    def of(views: Any) -> Any:
        return _map_only(Tensor, lambda one: one.as_subclass(Excerpt), views)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, operands: Any = (), options: Any = None
    ) -> Any:
        name, first = getattr(function, "__name__", ""), operands[0] if operands else None
        is_write = name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))
        if isinstance(first, Excerpt) and is_write and name != "requires_grad_":
            raise lost_write()
        with _without_overrides():
            result = function(*operands, **(options or {}))
            if isinstance(first, Excerpt) and type(result) is Tensor and _share(first, result):
                return Excerpt.of(result)
        return result


def _share(one: Tensor, other: Tensor) -> bool:
    return other.layout is one.layout and one.untyped_storage() is other.untyped_storage()
