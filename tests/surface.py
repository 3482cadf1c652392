"""The public API as text, a line for each name. `python tests/surface.py` prints it."""

import dataclasses
import importlib
import importlib.util
import inspect
from collections.abc import Iterator

import tilequant as tq
from tilequant.cli import _parser

MODULES = [tq, tq.layout, importlib.import_module("tilequant.jit")]
if importlib.util.find_spec("torch"):
    MODULES.append(importlib.import_module("tilequant.torch"))
    if importlib.util.find_spec("transformers"):
        MODULES.append(importlib.import_module("tilequant.transformers"))
EXPORTS = {f"{m.__name__}.{name}": getattr(m, name) for m in MODULES for name in m.__all__}
PUBLIC = {
    name: one for name, one in EXPORTS.items() if inspect.isclass(one) or inspect.isfunction(one)
}
# Calls return these, and their constructors are private.
NOT_CONSTRUCTED = tq.Checkpoint, tq.Plan, tq.QuantizedTensor
# What kernels and modules share, which the manual calls private.
INNER = "scheme", "layout", "recipe", "problem"


def members(one):
    """A class's own methods and properties, and the weight that every layer has."""
    own = dict(vars(one)) if inspect.isclass(one) else {}
    if one in (tq.QuantizedTensor, tq.Buffer):
        own = {**vars(one.__base__), **own}
    if hasattr(one, "weight"):
        own["weight"] = one.weight
    kinds = property | staticmethod | classmethod
    return {
        key: getattr(one, key)
        for key, member in own.items()
        if (inspect.isfunction(member) or isinstance(member, kinds))
        and not key.startswith("_")
        and key not in (*INNER, "forward", *fields(one))
    }


def fields(one):
    is_data = dataclasses.is_dataclass(one)
    names = (
        [part.name for part in dataclasses.fields(one)] if is_data else inspect.get_annotations(one)
    )
    return [name for name in names if name not in INNER]


def spelt(function) -> str:
    """The arguments' names, kinds and defaults."""

    def bare(parameter):
        default = ... if inspect.isfunction(parameter.default) else parameter.default
        return parameter.replace(annotation=parameter.empty, default=default)

    return str(inspect.Signature(map(bare, inspect.signature(function).parameters.values())))


def lines() -> Iterator[str]:
    for name, one in EXPORTS.items():
        yield name + (spelt(one) if name in PUBLIC and one not in NOT_CONSTRUCTED else "")
        if inspect.isclass(one):
            yield from (f"{name}.{key}" for key in fields(one))
            for key, member in members(one).items():
                yield f"{name}.{key}{spelt(member) if callable(member) else ''}"
    yield from (f"format {name}" for name in tq.FORMATS)
    for command, parser in _parser()._subparsers._group_actions[0].choices.items():
        for action in parser._actions[1:]:
            yield f"command {command} {(action.option_strings or [action.dest])[0]}"


if __name__ == "__main__":
    print(*lines(), sep="\n")
