"""The dispatcher's choices for each CPU instruction set, and the thread count."""

import numpy as np
import pytest

import tilequant as tq
from support import EVERY_FORMAT, quantized, threads
from tilequant.layout import K, M, N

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


@every_isa
def test_threads_never_split_the_contraction(isa):
    with threads(64):
        assert explain("q4_0", 512, target=isa).partitioning.count(0, K) == 1


@every_isa
def test_one_row_gets_threads_for_reading_the_weights(isa):
    with threads(16):
        plan = tq.explain(np.ones(576), quantized("q8_0", 1536, 576).T, target=isa)
    assert plan.tuning.threads == 16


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
