"""Labelled axes, spaces and partitionings."""

import re

import pytest

import tilequant as tq
from tilequant.layout import (
    EXPERT,
    GROUP,
    KB,
    KI,
    MB,
    MI,
    NB,
    NI,
    SLOT,
    Cut,
    Dynamic,
    K,
    M,
    N,
    Partitioning,
    Space,
    axis_name,
    batch_axis,
    blocked,
    labels,
)


def test_labels_are_fixed_numbers():
    assert [M, N, K, GROUP] == [0, 1, 2, 3]
    assert list(range(16, 24)) == [KB, KI, NB, NI, MB, MI, SLOT, EXPERT]
    assert [batch_axis(index) for index in range(13)] == list(range(3, 16))
    assert [blocked(axis) for axis in (M, N, K)] == [(MB, MI), (NB, NI), (KB, KI)]


@pytest.mark.parametrize(
    ("function", "argument"),
    [
        (batch_axis, 13),
        (batch_axis, -1),
        (blocked, KB),
        (blocked, GROUP),
        (axis_name, GROUP),
        (axis_name, batch_axis(4)),
    ],
)
def test_impossible_axes_are_refused(function, argument):
    with pytest.raises(ValueError, match=r"[Aa]x[ie]s|split"):
        function(argument)


def test_labels_come_in_a_conventional_order_without_batches():
    named = labels(Space(*((axis, 2) for axis in reversed(range(24)))))
    assert " ".join(name for _, name in named) == "M N K KB KI MB MI NB NI SLOT EXPERT"
    assert all(axis_name(axis) == name for axis, name in named)
    assert labels(Space((K, 1), (GROUP, 2), (M, 3))) == [(M, "M"), (K, "K")]


def test_spaces_are_ordered_and_ignore_dynamic_sizes():
    assert Space((M, 2), (K, 3)) != Space((K, 3), (M, 2))
    assert {Space((M, Dynamic(5)))} == {Space((M, Dynamic(9)))}
    assert Space((M, Dynamic(5))) != Space((M, 5))
    assert Space((M, Dynamic(5))).size(M) == 5


def test_impossible_spaces_are_refused():
    with pytest.raises(ValueError, match="once"):
        Space((M, 1), (M, 1))
    with pytest.raises(ValueError, match="negative"):
        Space((M, -1))
    with pytest.raises(ValueError, match="no size"):
        Space((M, Dynamic())).size(M)
    with pytest.raises(ValueError, match="4 and 5"):
        Space((M, 4)).merge(Space((M, 5)))


@pytest.mark.parametrize(
    ("yielding", "kept"), [(4, 4), (1, 4), (1, 0), (1, Dynamic()), (4, Dynamic())]
)
def test_merged_extents(yielding, kept):
    first, second = Space((M, yielding)), Space((M, kept))
    assert first.merge(second) == second.merge(first) == second


def test_a_product_contracts_what_its_output_lacks():
    merged = Space((M, 2), (K, 3)).merge(Space((N, 4), (K, 3)))
    assert merged == Space((M, 2), (K, 3), (N, 4))
    assert merged.contracted(Space((M, 2), (N, 4))) == (K,)


def table_of(partitioning):
    return [re.split(r" {2,}", line) for line in str(partitioning).splitlines()]


CUTS = Cut("rows", "spread", Space((M, 128))), Cut("steps", "loop", Space((K, 32)))


def test_partial_tiles_count_and_the_leaf_prints_first():
    partitioning = Partitioning(Space((M, 500), (K, 4096)), CUTS)
    assert (partitioning.workers, partitioning.count(1, K)) == (4, 128)
    assert partitioning.tile(2) == Space((M, 128), (K, 32))
    assert table_of(partitioning) == [
        ["level", "mode", "M", "K"],
        ["steps", "loop", "1 x 128", "128 x 32"],
        ["rows", "spread", "4 x 128", "1 x 4096"],
    ]


def test_unnamed_axes_and_dynamic_figures_print():
    assert table_of(Partitioning(Space((GROUP, 2), (M, Dynamic()), (K, Dynamic(64))), CUTS)) == [
        ["level", "mode", "a3", "M", "K"],
        ["steps", "loop", "1 x 2", "1 x 128", "? x 32"],
        ["rows", "spread", "1 x 2", "? x 128", "1 x ?"],
    ]


def test_scales_span_fewer_axes():
    def spans(name):
        return [set(grid.axes) for grid in tq.FORMATS[name].scheme.scale_tensors]

    assert spans("int8") == [{NB}]
    assert spans("int4") == spans("fp8_block") == [{NB, KB}]
    assert [KB in axes for axes in spans("nvfp4")] == [True, False]
