"""The examples in the docstrings."""

import doctest
import importlib
import pkgutil

import numpy as np
import pytest

import tilequant as tq

# These run a command, or need an optional library, as soon as they are imported.
NOT_IMPORTED = ("__main__", "gpu_sources", "torch")
MODULES = [
    "tilequant",
    *(
        f"tilequant.{m.name}"
        for m in pkgutil.iter_modules(tq.__path__)
        if m.name not in NOT_IMPORTED
    ),
    "tilequant_kernels.layout.packing",
]
NAMES = {"np": np, "tq": tq, "Q4S": tq.layout.Q4S}
EXAMPLES = [
    found
    for name in MODULES
    for found in doctest.DocTestFinder().find(importlib.import_module(name), extraglobs=NAMES)
    if found.examples
]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_example(example):
    report = []
    failed, _ = doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    assert not failed, "".join(report)


def test_the_examples_are_found():
    assert "tilequant.encoding.quantize" in {example.name for example in EXAMPLES}
