"""The examples in the docstrings."""

import doctest
import importlib.util
import pkgutil

import numpy as np
import pytest

import tilequant as tq

# These run a command, or need an optional library, as soon as they are imported.
NOT_IMPORTED = ["tilequant.__main__", "tilequant.gpu_sources"]
NAMES = {"np": np, "tq": tq, "Q4S": tq.layout.Q4S}
if importlib.util.find_spec("torch"):
    NAMES["torch"] = importlib.import_module("torch")
MODULES = [
    "tilequant",
    *(
        module.name
        for module in pkgutil.walk_packages(tq.__path__, "tilequant.")
        if module.name not in NOT_IMPORTED and ("torch" in NAMES or "torch" not in module.name)
    ),
    "tilequant_kernels.layout.packing",
]
EXAMPLES = [
    found
    for name in MODULES
    for found in doctest.DocTestFinder().find(importlib.import_module(name), extraglobs=NAMES)
    if found.examples
]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_example(example, tmp_path):
    report, example.globs["folder"] = [], tmp_path
    failed, _ = doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    assert not failed, "".join(report)


def test_the_examples_are_found():
    assert "tilequant.encoding.quantize" in {example.name for example in EXAMPLES}
