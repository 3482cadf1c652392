"""The tree has the layers that docs/architecture.md describes, and imports go only downward."""

import ast
import graphlib
from collections import Counter
from pathlib import Path

import pytest

import tilequant
import tilequant_kernels

BACK_END = [
    "intrinsics",
    "runtime",
    "storage",
    "gemm",
    "quantize",
    "attention",
    "search",
    "resample",
    "doubles",
    "backend",
]
# For each folder, its parts from the lowest layer up. "*" stands for the modules not named.
LAYERS = {
    "": ["tilequant_kernels", "tilequant"],
    "tilequant_kernels": ["jit", "layout", "codec", "planning", "storage", "cpu", "cuda", "*"],
    "tilequant_kernels.codec": ["decoders", "*", "encode"],
    "tilequant_kernels.cpu": BACK_END,
    "tilequant_kernels.cuda": BACK_END,
    "tilequant_kernels.cuda.gemm": [
        "*", "dequant", "sm80", "sm90", "costs", "planning", "launch", "copying", "fusing",
        "grouped",
    ],
    "tilequant": [
        "progress", "interop", "core", "convert", "ops", "manners", "tensor", "buffer", "create",
        "layout", "pickling", "files", "__init__", "*", "commands", "cli", "__main__",
    ],
}  # fmt: skip


def modules():
    for package in tilequant, tilequant_kernels:
        root = Path(package.__file__).parent
        for path in root.rglob("*.py"):
            yield ".".join(path.relative_to(root.parent).with_suffix("").parts), path


MODULES = dict(modules())


def imports_of(name):
    """Every module that it imports anywhere: in functions and for type checkers too."""
    for node in ast.walk(ast.parse(MODULES[name].read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("imported"):
            yield from (name.value for name in node.args if isinstance(name, ast.Constant))
        elif isinstance(node, ast.ImportFrom):
            package = name.rsplit(".", node.level)[0] if node.level else None
            base = ".".join(filter(None, [package, node.module]))
            for alias in node.names:
                inner = f"{base}.{alias.name}"
                yield inner if {inner, f"{inner}.__init__"} & MODULES.keys() else base


def ours(names):
    spelt = (name if name in MODULES else f"{name}.__init__" for name in names)
    return {name for name in spelt if name in MODULES}


GRAPH = {name: ours(imports_of(name)) for name in MODULES}


def test_there_is_no_import_cycle():
    assert len(list(graphlib.TopologicalSorter(GRAPH).static_order())) == len(MODULES)


@pytest.mark.parametrize("folder", LAYERS)
def test_nothing_imports_upward(folder):
    order, prefix = LAYERS[folder], f"{folder}." if folder else ""

    def layer(name):
        part = name.removeprefix(prefix).partition(".")[0]
        return order.index(part if part in order else "*")

    inside = [
        (name, imported)
        for name in GRAPH
        for imported in GRAPH[name]
        if name.startswith(prefix) and imported.startswith(prefix)
    ]
    assert inside
    assert [pair for pair in inside if layer(pair[0]) < layer(pair[1])] == []


def test_the_back_ends_are_independent():
    crossing = {
        (name.split(".")[1], other.split(".")[1]) for name in GRAPH for other in GRAPH[name]
    }
    assert not crossing & {("cpu", "cuda"), ("cuda", "cpu")}


def test_the_kernels_import_no_array_library_but_numpy():
    kernels = (name for name in MODULES if name.startswith("tilequant_kernels"))
    roots = {imported.partition(".")[0] for name in kernels for imported in imports_of(name)}
    assert "numba" in roots
    assert not roots & {"torch", "cupy"}


def test_no_folder_has_more_than_twenty_modules():
    assert max(Counter(path.parent for path in MODULES.values()).values()) <= 20
