"""Indexing picks NumPy's rows for any key, at a cost that follows the result."""

import tracemalloc

import numpy as np
import pytest

import tilequant as tq
from support import EVERY_FORMAT, assert_same, columns_for, contents, quantized


def random_part(random, size):
    """A part of a key for one axis. Some are out of range."""
    some = random.integers(-size, size + (random.random() < 0.1), random.integers(0, 3))
    start, stop = random.integers(-size - 1, size + 2, 2).tolist()
    parts = [
        start, np.int64(stop), np.array(start), slice(None), slice(start, stop), some,
        slice(stop, None, int(random.choice([-2, -1, 2]))), some[:, None], range(min(size, 2)),
        random.random(size) < 0.5, abs(some).astype(np.uint8), some.astype(np.int8),
        some.tolist(),
    ]  # fmt: skip
    return parts[random.integers(len(parts))]


def random_key(random, shape, blocked):
    key = [slice(None) if n == blocked else random_part(random, s) for n, s in enumerate(shape)]
    first, stop = sorted(random.integers(0, len(key) + 1, 2))
    if random.random() < 0.2 and blocked > 1:
        key[:2] = [random.random(shape[:2]) < 0.5]
    elif random.random() < 0.5:
        key[first:stop] = [...]
    for extra in (None, True, np.array(True)):
        if random.random() < 0.15:
            key.insert(random.integers(len(key) + 1), extra)
    return tuple(key)


@pytest.mark.parametrize("view", ["stored", "T", "mT"])
def test_random_keys_follow_numpy(view):
    random, w = np.random.default_rng(0), quantized("q4_0", 3, 4, 5, 32)
    w = getattr(w, view, w)
    values, accepted = w.dequantize(), 0
    for _ in range(500):
        key = random_key(random, w.shape, w.shape.index(32))
        try:
            expected = values[key]
        except IndexError:
            with pytest.raises(IndexError):
                w[key]
        else:
            assert_same(w[key].dequantize(), expected)
            accepted += 1
    assert accepted > 150


@pytest.mark.parametrize("shape", [(1 << 18,), (2, 1 << 17), (1 << 17, 2)])
def test_a_few_rows_of_many_take_little_memory(shape):
    w = tq.frombuffer(bytes(18 << 18), "q4_0", (*shape, 32))
    for key in 1, slice(0, 2), [1, -1]:
        keys = (key,) * len(shape)
        w[keys]  # which may compile
        tracemalloc.start()
        w[keys]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 64 << 10  # a byte for each row of the long axis would be more


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_an_array_of_ids_picks_what_a_list_does(name):
    """Arrays take a shorter way. Under NR long rows, a matrix has fewer lanes."""
    for rows, columns in (70, 40), (70, 2080), (3, 2080):
        w = quantized(name, rows, columns_for(name, columns))
        for ids in [2], [[2, 0], [rows - 1, 2]], [1, 2, 0] * 15, 1:
            got, expected = w[np.array(ids)], w[ids]
            assert (got.fact, contents(got)) == (expected.fact, contents(expected))
