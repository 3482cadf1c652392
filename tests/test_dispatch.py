"""The dispatcher's choices for each CPU instruction set, and the thread count."""

import weakref
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import tilequant as tq
from support import (
    EVERY_FORMAT,
    assert_close,
    assert_same,
    gaussian,
    quantized,
    reference_product,
    threads,
)
from tilequant.layout import Cut, K, M, N, Partitioning, Space
from tilequant_kernels.cpu.gemm import launch, planning
from tilequant_kernels.cpu.gemm.m_blocks import MBlock

ISAS = ["amx", "avx512vnni", "avxvnni", "avx2", "neon", "generic"]
every_isa = pytest.mark.parametrize("isa", ISAS)


def explain(name, m=1, **options):
    return tq.explain(np.ones((m, 256), np.float32), quantized(name, 70, 256).T, **options)


@every_isa
@pytest.mark.parametrize(
    ("name", "decode"),
    [
        ("mxfp4", "reinterpreted"),
        ("nvfp4", "reinterpreted"),
        ("ggml_mxfp4", "reinterpreted"),
        ("fp8_e4m3", "placed"),
        ("fp8_e5m2", "placed"),
        ("mxfp6_e2m3", "placed"),
        ("int4", "sign-extended"),
        ("q8_0", "sign-extended"),
        ("q4_0", "unsigned"),
        ("nf4", "unsigned"),
    ],
)
def test_the_default_strategies(name, decode, isa):
    plan = explain(name, target=isa)
    assert (plan.backend, plan.isa, plan.decode) == ("cpu", isa, decode)


@every_isa
@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_few_rows_fuse_and_many_rows_stage(name, isa):
    assert [explain(name, m, target=isa).kernel for m in (1, 512)] == ["fused", "staged"]


@every_isa
def test_activations_are_rounded_only_when_asked_and_where_it_pays(isa):
    assert explain("q4_0", target=isa).activations == "float32"
    for name, expected in [("q4_k", "int8"), ("mxfp4", "int8"), ("mxfp8", "float32")]:
        assert explain(name, target=isa, activations="int8").activations == expected


@every_isa
def test_a_strategy_that_the_device_lacks_is_refused(isa):
    with pytest.raises(ValueError, match=f"'converted'.*{isa}.*'reinterpreted' or 'placed'"):
        explain("mxfp4", target=isa, decode="converted")


def test_nan_codes_are_read_by_the_complete_decoder():
    for code, decode in [(0x7E, "placed"), (0x7F, "byte"), (0xFF, "byte")]:
        codes = np.zeros((300, 1024), np.uint8)
        codes[40, 7] = code
        w = tq.from_parts("fp8_e4m3", codes, np.ones(300))
        assert tq.explain(np.ones(1024), w.T).decode == decode


@pytest.mark.parametrize(("name", "lift", "limit"), [("mxfp4", 16384, 114), ("mxfp8", 256, 120)])
def test_the_lift_is_folded_into_scales_unless_that_overflows(name, lift, limit):
    for exponent, expected in [(limit - 1, lift), (limit, 1)]:
        w = tq.from_parts(name, [[1]], [[2.0**exponent]])
        assert tq.explain([1.0], w.T, decode="placed").field.lift == expected


def test_a_plan_prints_its_tiles():
    plan = explain("q4_0", 500, target="avx2")
    assert [plan.partitioning.space[axis] for axis in (M, N, K)] == [500, 70, 256]
    summary, header, *levels = str(plan).splitlines()
    assert summary == "staged kernel on cpu (avx2), unsigned decoding, float32 activations"
    assert header.split() == ["level", "mode", "M", "N", "K"]
    assert [level.split()[0] for level in levels] == ["registers", "stage", "task"]


@pytest.fixture
def launched(monkeypatch):
    """The tasks of each phase that is prepared, and the M blocks that they are given."""
    seen = SimpleNamespace(tasks=[], m_blocks=[])
    prepared, schedule = launch.pool.prepared, launch.schedule

    def spy_on_pool(phases, threads):
        seen.tasks.append(phases[-1].tasks)
        return prepared(phases, threads)

    def spy_on_schedule(*arguments):
        work = schedule(*arguments)
        seen.m_blocks += map(MBlock._make, work.m_blocks.tolist())
        return work

    monkeypatch.setattr(launch, "pool", SimpleNamespace(prepared=spy_on_pool))
    monkeypatch.setattr(launch, "schedule", spy_on_schedule)
    return seen


@pytest.mark.parametrize("m", [1, 40])
def test_threads_never_split_the_contraction(launched, m):
    """One panel and a long K, where a split is the only way to use the threads."""
    w, x = quantized("q4_0", 3, 1 << 16), gaussian(m, 1 << 16)
    with threads(1):
        alone = x @ w.T
    with threads(8):
        assert_same(x @ w.T, alone)  # a split would add in another order, and round differently
    assert launched.tasks == [1, 1]
    assert {(block.k_start, block.k_stop) for block in launched.m_blocks} == {(0, 1 << 16)}


@pytest.mark.parametrize(
    ("x", "w", "kernel"),
    [
        ((1, 256), (70, 256), "fused"),
        ((600, 256), (300, 256), "staged"),
        ((64, 1, 256), (64, 64, 256), "fused"),  # many rows, but one for each matrix
        ((3, 300, 256), (3, 64, 256), "staged"),
    ],
)
def test_what_explain_says_is_what_runs(launched, x, w, kernel):
    x, w = gaussian(*x), quantized("q4_0", *w)
    plan = tq.explain(x, w.mT)
    assert_close(x @ w.mT, x.astype(float) @ np.asarray(w.mT, float))
    (call,) = w._storage.prepared_calls.values()
    assert (plan, plan.kernel) == (call.plan, kernel)
    assert sum(launched.tasks) == plan.partitioning.workers
    assert {block.staged_x_panels > 0 for block in launched.m_blocks} == {kernel == "staged"}
    assert max(block.rows for block in launched.m_blocks) <= plan.partitioning.tile(1)[M]


def test_the_launcher_follows_a_plan_that_the_planner_would_not_make(launched, monkeypatch):
    w, x = quantized("q4_0", 200, 256), gaussian(100, 256)
    plan = tq.explain(x, w.T)
    task = Cut("task", "spread", Space((M, 2 * plan.mr.staged), (N, 32)))
    tiles = Partitioning(plan.partitioning.space, (task, *plan.partitioning.cuts[1:]))
    forced = replace(plan, kernel="fused", partitioning=tiles)
    monkeypatch.setattr(planning, "plan_product", lambda *_: forced)
    assert_close(x @ w.T, reference_product(x, w))
    assert launched.tasks == [tiles.workers]
    assert not any(block.staged_x_panels for block in launched.m_blocks)


def test_every_option_and_dtype_reuses_its_prepared_call(monkeypatch):
    w, bias = quantized("q4_0", 70, 256), gaussian(70)
    calls = [
        partial(tq.matmul, gaussian(3, 256).astype(dtype), w.T, **options)
        for dtype in (np.float32, np.float16)
        for options in ({}, {"bias": bias}, {"bias": bias, "out": np.empty((3, 70), dtype)})
    ]
    first = [call().copy() for call in calls]
    monkeypatch.setattr(planning, "plan_product", lambda *_: pytest.fail("It planned again."))
    for call, expected in zip(calls, first, strict=True):
        assert_same(call(), expected)
    assert len(w._storage.prepared_calls) == len(calls)


def test_a_repeated_call_is_checked_again_if_its_arrays_differ():
    w, x, out = quantized("q4_0", 70, 256), gaussian(3, 256), np.empty((3, 70), np.float32)
    tq.matmul(x, w.T, out=out)
    with pytest.raises(TypeError, match="holds int32"):
        tq.matmul(x.view(np.int32), w.T, out=out)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        tq.matmul(x, w.T, out=out)


def test_a_tensor_that_has_run_is_freed_without_the_garbage_collector():
    w = quantized("q4_0", 2, 70, 256)
    gaussian(3, 256) @ w.mT
    storage = weakref.ref(w._storage)
    del w
    assert storage() is None


@every_isa
def test_one_row_gets_threads_for_reading_the_weights(isa):
    with threads(16):
        plan = tq.explain(np.ones(576), quantized("q8_0", 1536, 576).T, target=isa)
    assert plan.threads == 16


def test_the_default_target_is_the_host():
    host = tq.devices()[0]
    assert host.name == "cpu"
    assert host.isa in ISAS
    assert explain("q4_0") == explain("q4_0", target="cpu") == explain("q4_0", target=host)


def test_an_unknown_target_is_refused():
    with pytest.raises(ValueError, match="no target is called 'z80'"):
        explain("q4_0", target="z80")
    with pytest.raises(ValueError, match="named 'cpu' cannot be 'sm_90'"):
        explain("q4_0", target=tq.layout.Device(isa="sm_90"))
    with pytest.raises(ValueError, match="Only a GPU"):
        _ = tq.devices()[0].capability


def test_the_thread_count_is_kept():
    with threads(np.int64(3)):
        assert tq.get_num_threads() == tq.devices()[0].processors == 3


@pytest.mark.parametrize(
    ("count", "error"),
    [(0, ValueError), (10**6, ValueError), (1.5, TypeError), (True, TypeError), ("2", TypeError)],
)
def test_bad_thread_counts_are_refused(count, error):
    with pytest.raises(error, match="set_num_threads: needs"):
        tq.set_num_threads(count)
