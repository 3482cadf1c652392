"""The examples in the docstrings."""

import doctest
import importlib.util
import inspect
import pkgutil

import numpy as np
import pytest

import tilequant as tq
from surface import PUBLIC, members

# These run a command, or need an optional library, as soon as they are imported.
NOT_IMPORTED = ["tilequant.__main__", "tilequant.create.gpu_source"]
NAMES = {"np": np, "tq": tq, **{name: getattr(tq.layout, name) for name in tq.layout.__all__}}
for library in "torch", "transformers":
    if importlib.util.find_spec("torch") and importlib.util.find_spec(library):
        NAMES[library] = importlib.import_module(library)
    else:
        NOT_IMPORTED.append(f"tilequant.{library}")
MODULES = [
    "tilequant",
    *(
        module.name
        for module in pkgutil.walk_packages(tq.__path__, "tilequant.")
        if not module.name.startswith(tuple(NOT_IMPORTED))
    ),
    *sorted({one.__module__ for one in PUBLIC.values() if "kernels" in one.__module__}),
]
EXAMPLES = [
    found
    for name in MODULES
    for found in doctest.DocTestFinder().find(importlib.import_module(name), extraglobs=NAMES)
    if found.examples
]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_example(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = []
    failed, _ = doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    assert not failed, "".join(report)


@pytest.mark.parametrize("name", PUBLIC)
def test_everything_public_is_described_and_shown(name):
    one = PUBLIC[name]
    assert f"{one.__module__}.{one.__name__}" in {example.name for example in EXAMPLES}
    assert [key for key, member in members(one).items() if not inspect.getdoc(member)] == []
