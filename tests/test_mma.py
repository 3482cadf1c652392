"""How matrix-multiply instructions spread their operands over lanes."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from tilequant.layout import NVIDIA, RDNA3, RDNA4, Matrix, MmaProperties, TargetProperties

ROLES = "a", "b", "accumulator"


def operands(m, n, k, dtype):
    return Matrix((m, k), dtype), Matrix((k, n), dtype), Matrix((m, n), np.float32)


def check_positions(properties, matrices, formula):
    """`formula(lane, element)` gives the cell of each role."""
    for which, (role, matrix) in enumerate(zip(ROLES, matrices, strict=True)):
        copies = properties.copies[which]
        count = matrix.shape[0] * matrix.shape[1] * copies // 32
        assert properties.elements_per_lane(role, matrix) == count
        expected = [[list(formula(lane, i)[which]) for i in range(count)] for lane in range(32)]
        positions = properties.positions(role, matrix)
        assert positions.tolist() == expected
        held = Counter(map(tuple, positions.reshape(-1, 2).tolist()))
        assert held == dict.fromkeys(np.ndindex(matrix.shape), copies)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8])
def test_nvidia_fragments(dtype):
    e = 4 // np.dtype(dtype).itemsize

    def formula(lane, i):
        (g, t), (r, p) = divmod(lane, 4), divmod(i, e)
        a = g + 8 * (r % 2), e * t + p + 4 * e * (r // 2)
        return a, (e * t + p + 4 * e * r, g), (g + 8 * (i // 2), 2 * t + i % 2)

    check_positions(NVIDIA, operands(16, 8, 8 * e, dtype), formula)


def test_rdna3_fragments():
    def formula(lane, i):
        h, u = divmod(lane, 16)
        return (u, i), (i, u), (2 * i + h, u)

    check_positions(RDNA3, operands(16, 16, 16, np.float16), formula)


def test_rdna4_fragments():
    def formula(lane, i):
        h, u = divmod(lane, 16)
        return (u, 8 * h + i), (8 * h + i, u), (8 * h + i, u)

    check_positions(RDNA4, operands(16, 16, 16, np.float16), formula)


def test_lane_five_of_m16n8k16():
    pairs = zip(ROLES, operands(16, 8, 16, np.float16), strict=True)
    assert [NVIDIA.positions(*pair)[5].tolist() for pair in pairs] == [
        [[1, 2], [1, 3], [9, 2], [9, 3], [1, 10], [1, 11], [9, 10], [9, 11]],
        [[2, 1], [3, 1], [10, 1], [11, 1]],
        [[1, 2], [1, 3], [9, 2], [9, 3]],
    ]


@pytest.mark.parametrize(
    ("properties", "accumulator", "copies", "vectors"),
    [
        (MmaProperties(), "row", (1, 1, 1), [[2, 2, 2], [2, 2, 2], [2, 2, 2]]),
        (NVIDIA, "row", (1, 1, 1), [[4, 4, 2], [2, 2, 2], [1, 1, 2]]),
        (RDNA3, "column", (2, 2, 1), [[16, 16, 1], [8, 8, 1], [4, 4, 1]]),
        (RDNA4, "column", (1, 1, 1), [[8, 8, 1], [8, 8, 1], [4, 4, 1]]),
    ],
)
def test_properties(properties, accumulator, copies, vectors):
    assert properties.to_dict() == {
        "register_bits": 32,
        "plane_size": 32,
        "layouts": ("row", "column", accumulator),
        "copies": copies,
    }
    assert vectors == [
        list(map(properties.contiguous, ROLES, operands(32, 8, 16, dtype)))
        for dtype in (np.int8, np.float16, np.float32)
    ]


def test_the_contiguous_count_compares_by_identity_and_is_otherwise_unseen():
    default = TargetProperties().mma
    other = replace(default, contiguous=lambda role, matrix: 2)
    assert TargetProperties() == TargetProperties(MmaProperties())
    assert other != default
    assert (hash(other), repr(other)) == (hash(default), repr(default))
