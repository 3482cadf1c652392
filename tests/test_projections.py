"""Axis maps, projections and compaction."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilequant.layout import (
    KB,
    KI,
    AxisMap,
    Compaction,
    DynamicDivisor,
    DynamicOffset,
    DynamicScale,
    Projection,
)

OUT, R, C, KO = 30, 31, 32, 33
UNKNOWN = DynamicOffset()


def terms(o, r):
    return AxisMap.of((OUT, o), (R, r))


def windowed(first):
    return Projection((OUT, R, C), (first, AxisMap.of(C)))


def compact(first, o=8, r=3, c=16):
    return Compaction.of(windowed(first), 4, {OUT: o, R: r, C: c})


@pytest.mark.parametrize(
    ("first", "tile", "step", "extent", "cells", "stage"),
    [
        (terms(1, 1), (8, 3), 1, 10, 40, None),
        (terms(2, 1), (8, 3), 1, 17, 68, None),
        (terms(2, 1), (8, 1), 2, 8, 32, terms(1, 1)),
        (terms(2, 3), (8, 1), 2, 8, 32, terms(1, 1)),
        (terms(2, 2), (8, 3), 2, 10, 40, terms(1, 1)),
        (terms(3, 1), (3, 2), 1, 8, 32, None),
        (terms(2, 1).shifted(-2), (8, 3), 1, 17, 68, terms(2, 1)),
        (terms(2, 1).shifted(UNKNOWN), (8, 3), 1, 17, 68, terms(2, 1)),
        (terms(DynamicScale(2), 1), (8, 3), 1, 17, 68, None),
        (terms(2, DynamicScale(2)), (8, 3), 1, 19, 76, None),
        (terms(2, DynamicScale(4)), (8, 1), 2, 8, 32, terms(1, DynamicScale(4))),
        (terms(2, 3).divided(3), (8, 3), 1, 8, 32, None),
        (terms(2, 3).divided(DynamicDivisor(3)), (8, 3), 1, 8, 32, None),
        (terms(2, 3).divided(DynamicDivisor(2)), (8, 3), 1, 11, 44, None),
        (terms(16, 8).shifted(UNKNOWN).divided(4), (8, 3), 2, 17, 68, terms(2, 1)),
        (terms(4, 2), (8, 3), 2, 17, 68, terms(2, 1)),
    ],
    ids=str,
)
def test_expected_compactions(first, tile, step, extent, cells, stage):
    compaction = compact(first, *tile)
    assert (compaction.steps, compaction.extents) == ((step, 1), (extent, 16))
    assert (compaction.cells(4), compaction.is_dense) == (cells, step == 1)
    assert compaction.projection == windowed(stage or first)


def test_compactions_of_other_projections():
    direct = Projection.direct([OUT, C])
    assert Compaction.of(direct, 4, {OUT: 8, C: 16}) == Compaction((1, 1), (8, 16), direct)
    short = compact(terms(1, 1), c=6)
    assert (short.extents, short.line_extents(4), short.cells(4)) == ((10, 6), (10, 2), 20)
    alone = Projection((OUT, R), (terms(2, 1),))
    assert Compaction.of(alone, 1, {OUT: 8, R: 3}) == Compaction((1,), (17,), alone)
    assert Compaction.of(alone, 1, {OUT: 8, R: 3}).cells(1) == 17
    with pytest.raises(ValueError, match="last step of 1"):
        Compaction.of(alone, 1, {OUT: 8, R: 1}).line_extents(1)
    assert compact(terms(16, 8).shifted(UNKNOWN).divided(4)) == compact(terms(4, 2))


def test_slots_and_bounds_survive_compaction():
    assert compact(terms(DynamicScale(2), 1)).projection.scale_slot(0, OUT) == 0
    first = terms(2, DynamicScale(4))
    assert windowed(first).scale_slot(0, R) == compact(first, r=1).projection.scale_slot(0, R) == 0
    assert compact(terms(2, 3).divided(DynamicDivisor(3))).projection.divisor_slot(0) == 0
    assert max(compact(terms(2, 3).divided(d)).extents[0] for d in range(2, 24)) == 11


def test_slots_go_by_dimension_with_the_divisor_last():
    first = terms(DynamicScale(4), DynamicScale(2)).divided(DynamicDivisor(3))
    second = AxisMap.of((C, DynamicScale(9))).shifted(UNKNOWN)
    both = Projection((OUT, R, C), (first, second))
    slots = (
        both.scale_slot(0, OUT),
        both.scale_slot(0, R),
        both.divisor_slot(0),
        both.scale_slot(1, C),
    )
    assert slots == (0, 1, 2, 3)
    assert (both.offset_slot(0), both.offset_slot(1), both.divisor_slot(1)) == (None, 0, None)
    maps = both.bind([3, 2, 5, 9], [-4])
    assert [map.index({OUT: 7, R: 2, C: 1}) for map in maps] == [5, 5]
    for unsigned in ([5, 2, 5, 9], [0, 2, 5, 9], [3, 2, 2, 9], [3]):
        with pytest.raises(ValueError, match=r"outside the bound|takes 4"):
            both.bind(unsigned, [0])


def test_a_divisor_cancels_wholly_or_not_at_all():
    assert terms(4, 2).shifted(-3).divided(2) == terms(2, 1).shifted(-2)
    assert terms(4, 2).divided(4).is_rational
    assert terms(4, 2).shifted(UNKNOWN).divided(2).is_rational
    assert terms(DynamicScale(4), 2).divided(2).is_rational


def test_partitions_give_the_projection_of_their_scales():
    digits = AxisMap.of((KO, 64), (KB, 32), KI)
    values = Projection((OUT, KO, KB, KI), (AxisMap.of(OUT), digits.partition({KB: 2, KI: 32})))
    coarse = AxisMap.of((KO, 2), KB).partition({KB: 2})
    assert values.scales_per(KB) == Projection((OUT, KO, KB), (AxisMap.of(OUT), coarse))
    values.validate(4)
    tile = {OUT: 2, KO: 1, KB: 2, KI: 32}
    assert Compaction.of(values, 1, tile).extents == (2, 64)
    with pytest.raises(ValueError, match="Vectors of 4"):
        Compaction.of(values, 4, tile)


def test_tiled_storage_and_broadcasts_are_valid():
    tiled = Projection.direct([OUT, C, OUT, C])
    tiled.validate(4)
    assert (tiled.axes, len(tiled.maps)) == ((OUT, C), 4)
    Projection((OUT, C), (AxisMap.of(), AxisMap.of(C))).validate(4)


@pytest.mark.parametrize(
    "make",
    [
        lambda: terms(0, 1),
        lambda: terms(1, 1).divided(0),
        lambda: DynamicScale(0),
        lambda: DynamicDivisor(0),
        lambda: terms(1, 1).shifted(1).shifted(1),
        lambda: terms(1, 1).divided(2).shifted(1),
        lambda: terms(1, 1).divided(2).divided(2),
        lambda: terms(3, 1).partition({R: 2}),
        lambda: terms(2, 1).shifted(1).partition({R: 2}),
        lambda: windowed(terms(2, 1)).scales_per(OUT),
        lambda: windowed(terms(2, 1).partition({R: 2})).scales_per(R),
        lambda: Projection((OUT,), (terms(1, 1),)),
        lambda: Projection((), (AxisMap.of(),)).validate(1),
        lambda: Projection((OUT, R), (terms(2, 1),)).validate(2),
        lambda: Projection((OUT, R), (terms(2, 1), AxisMap.of(R))).validate(1),
        lambda: compact(terms(1, 1), o=0),
        lambda: terms(DynamicScale(2), 1).index({}),
    ],
)
def test_what_is_rejected(make):
    with pytest.raises(ValueError, match=r"\w"):
        make()


@pytest.mark.parametrize("given", [(OUT,), ((OUT, 2, 1),), (("M", 1),), None])
def test_malformed_terms_and_maps_are_named(given):
    with pytest.raises(TypeError, match=r"\(axis, scale\) pairs"):
        AxisMap(given)
    with pytest.raises(TypeError, match="Each map is an AxisMap"):
        Projection((OUT,), (given,))


@st.composite
def parts(draw, low, high, declare):
    """A part as declared, its value, and that again in a list if it is dynamic."""
    value, slack = draw(st.integers(low, high)), draw(st.none() | st.integers(0, 3))
    return (value, []) if slack is None else (declare(value, slack), [value])


SCALES = parts(1, 8, lambda value, slack: DynamicScale(value + slack))
OFFSETS = parts(-9, 9, lambda value, slack: UNKNOWN)
DIVISORS = parts(1, 6, lambda value, slack: DynamicDivisor(max(1, value - slack)))


@settings(max_examples=500, derandomize=True, deadline=None)
@given(SCALES, SCALES, OFFSETS, DIVISORS, st.tuples(*[st.integers(1, 6)] * 4))
def test_a_stage_holds_every_cell_that_its_tile_reads(o, r, offset, divisor, numbers):
    source = Projection((OUT, R), (terms(o[0], r[0]).shifted(offset[0]).divided(divisor[0]),))
    tile, first = {OUT: numbers[0], R: numbers[1]}, {OUT: numbers[2], R: numbers[3]}
    compaction, unsigned = Compaction.of(source, 1, tile), o[1] + r[1] + divisor[1]
    (reads,), (stage,) = source.bind(unsigned, offset[1]), compaction.projection.bind(unsigned)
    ((origin, residue),) = Compaction.origins([reads], first)
    for i, j in itertools.product(range(tile[OUT]), range(tile[R])):
        cell = stage.index({OUT: i, R: j}, residue if stage.is_rational else 0)
        assert 0 <= cell < compaction.extents[0]
        wanted = reads.index({OUT: first[OUT] + i, R: first[R] + j})
        assert origin + compaction.steps[0] * cell == wanted


def test_extents_are_static_integers_of_any_type():
    blocked = AxisMap.of((KB, 32), KI)
    assert Compaction.of(Projection.direct([KI]), 1, {KI: np.int64(32)}).extents == (32,)
    assert blocked.partition({KI: np.int64(32)}).is_disjoint
    with pytest.raises(ValueError, match="static extents"):
        blocked.partition({KI: None})
