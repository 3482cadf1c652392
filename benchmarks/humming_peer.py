"""Humming, from `pip install humming-kernels`, with the tuning that it picks by default."""

import copy
import functools
import os

import pytest

CONFIGS = {"int4": {"dtype": "int4", "group_size": 128}}


def layers(name, dense, dtype, copies):
    os.environ["HUMMING_TEST_TUNING_SOURCE"] = ""  # or it would tune differently under pytest
    humming = pytest.importorskip("humming.layer")
    if dense.shape[1] % CONFIGS[name]["group_size"]:
        pytest.skip("Humming's results are wrong here unless K is whole groups")
    layer = humming.HummingLayer(
        *dense.shape,
        weight_config=dict(CONFIGS[name]),
        pad_n_to_multiple=256,
        pad_k_to_multiple=128,
        torch_dtype=dtype,
    ).cuda()
    layer.load_from_unquantized(dense.to(dtype))
    layer.transform()
    return [layer, *(copy.deepcopy(layer) for _ in range(copies - 1))]


def calls(layers, x):
    """Naming the default tuning for this M saves compiling those for every other."""
    from humming.tune import get_heuristics_config

    intervals = get_heuristics_config(layers[0].humming_config)
    tuning = next(config for low, high, config in intervals if low < len(x) <= high)
    return [functools.partial(layer, x, tuning_config=tuning) for layer in layers]
