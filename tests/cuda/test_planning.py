"""The dispatcher's choices for GPUs, which need none to be present."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tilequant as tq
from gpu_support import ALL_FORMATS
from support import IQ_TYPES
from tilequant.layout import K, M, N
from tilequant_kernels.cuda.gemm import planning
from tilequant_kernels.cuda.gemm.configs import Shares, StageLayout
from tilequant_kernels.cuda.gemm.planning import planned, wgmma_tilings
from tilequant_kernels.cuda.storage.layout import SLACK_N_TILES, TILE_N, TileLayout
from tilequant_kernels.layout.target import cuda_device
from tilequant_kernels.planning.problem import Problem

H100 = cuda_device(90, 132)


def plan(name, target, m=1, dtype=np.float16, n=32, k=256, **options):
    x = np.broadcast_to(dtype(0), (m, k))
    return tq.explain(x, tq.quantize(np.zeros((n, k)), name).T, target=target, **options)


@pytest.mark.parametrize(
    ("targets", "e2m1", "fp8"),
    [
        ("sm_75 sm_80 sm_86 sm_87", "placed", "placed"),
        ("sm_89 sm_90 sm_90a", "placed", "byte"),
        ("sm_100 sm_100a sm_120", "converted", "byte"),
    ],
)
def test_decoding_follows_the_card(targets, e2m1, fp8):
    for target in targets.split():
        assert {plan(name, target).decode for name in ("mxfp4", "nvfp4")} == {e2m1}
        assert {plan(name, target).decode for name in ("fp8_e4m3", "fp8_e5m2")} == {fp8}


def test_a_strategy_is_forced_or_refused():
    assert plan("mxfp4", "sm_100", decode="placed").decode == "placed"
    with pytest.raises(ValueError, match="sm_100 or later"):
        plan("mxfp4", "sm_90", decode="converted")


@pytest.mark.parametrize(
    ("target", "m", "dtype", "kernel"),
    [
        ("sm_90", 16, np.float16, "mma.sync"),
        ("sm_90", 64, np.float16, "wgmma"),
        ("sm_90", 64, np.float32, "mma.sync"),
        ("sm_75", 64, np.float32, "plain"),
        ("sm_80", 64, np.float16, "mma.sync"),
        ("sm_120", 64, np.float16, "mma.sync"),
        ("sm_75", 1, np.float16, "plain"),
    ],
)
def test_the_tier_follows_the_card_and_the_problem(target, m, dtype, kernel):
    chosen = plan("int4", target, m, dtype)
    assert (chosen.backend, chosen.isa, chosen.kernel) == ("cuda", target, kernel)
    assert dict(chosen.partitioning.space) == {M: m, N: 32, K: 256}


def test_few_jobs_are_split_along_k():
    assert plan("int4", "sm_90", 256, n=1024, k=8192).partitioning.count(0, K) > 1
    assert plan("int4", "sm_90", 65536, n=256, k=8192).partitioning.count(0, K) == 1


@pytest.mark.parametrize(
    ("name", "activations", "target", "m", "expected"),
    [
        ("int4", "int8", "sm_90", 4096, "int8"),
        ("fp8_block", "fp8", "sm_90", 4096, "fp8"),
        ("mxfp4", "fp8", "sm_90", 4096, "fp8"),
        ("int4", None, "sm_90", 4096, "float16"),
        ("int4", "int8", "sm_90", 16, "float16"),  # memory is the limit
        ("int4", "int8", "sm_80", 4096, "float16"),
        ("q8_0", "fp8", "sm_90", 4096, "float16"),  # E4M3 would cost these weights their bits
        ("fp8_e4m3", "int8", "sm_90", 4096, "float16"),
    ],
)
def test_activations_are_rounded_where_it_pays(name, activations, target, m, expected):
    assert plan(name, target, m, n=4096, k=4096, activations=activations).activations == expected


def test_an_unheard_of_format_gets_the_tensor_cores():
    format = tq.Format("u5", 48, "bf16", zero_point=True)
    assert [plan(format, "sm_90", m, n=4096).kernel for m in (1, 512)] == ["mma.sync", "wgmma"]


@pytest.mark.parametrize("name", ALL_FORMATS)
def test_a_cluster_exchanges_its_sums_within_the_stages(name):
    scheme, problem = ALL_FORMATS[name].scheme, Problem(512, 512, 4096, "float16")
    for rounding in (None, "int8", "fp8"):
        for shape, splits, *_ in wgmma_tilings(H100, scheme, problem, rounding):
            tokens = -(-shape.block_m // (8 * splits)) * 8 * splits * (splits > 1)
            ring = shape.stages * StageLayout.of(TileLayout.of(scheme), shape).nbytes
            assert 4 * tokens * shape.block_n <= ring


@pytest.mark.parametrize("name", sorted(set(tq.FORMATS) - {"tq1_0"}))
def test_the_layout_adds_little_to_a_format(name):
    layout = TileLayout.of(ALL_FORMATS[name].scheme)
    bits = layout.strand.words + layout.scale_words * 32 / 256
    assert bits <= IQ_TYPES.get(name, 1.1 * ALL_FORMATS[name].bits_per_weight)


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        ("sys.modules['numba_cuda'] = None", "CUDA extra is not installed"),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = ''", "nvidia-smi"),
    ],
)
def test_moving_says_what_is_missing(setup, message):
    if "nvidia" in message:
        pytest.importorskip("numba_cuda")
    root = Path(__file__).parents[2]
    script = (
        f"import os, sys; sys.path[:0] = {[str(root), str(root / 'kernels')]}\n"
        f"import tilequant as tq; w = tq.quantize([[1.0]], 'int4'); {setup}; w.to('cuda')"
    )
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert message in run.stderr.splitlines()[-1]


def test_the_grid_is_the_partitionings_outermost_cut():
    for m, n, k in [(1, 4096, 4096), (64, 1024, 1664), (256, 1024, 8192), (300, 555, 96)]:
        chosen = plan("int4", "sm_90", m, n=n, k=k)
        blocks, cluster = chosen.launch_shape[:2]
        assert (blocks, cluster) == (chosen.partitioning.workers, chosen.partitioning.count(0, K))


def test_every_split_is_shown_as_it_runs():
    """13 K blocks do not divide evenly among any of these clusters."""
    scheme, problem = tq.FORMATS["int4"].scheme, Problem(64, 256, 1664, "float16")
    for tiling in wgmma_tilings(H100, scheme, problem):
        chosen = planned(H100, scheme, scheme.field, problem, tiling)
        assert chosen.launch_shape.cluster == chosen.split_k == tiling.split_k


@pytest.mark.parametrize("k_blocks", [1, 2, 3, 32])
def test_stream_k_gives_every_block_a_share_and_leaves_whole_waves(k_blocks):
    """A block with no share would never raise the flag that its neighbour waits for."""
    for tiles in range(1, 600):
        blocks, shared = Shares.of(132, tiles, k_blocks)
        assert blocks <= min(132, shared * k_blocks)
        assert shared <= tiles
        assert (tiles - shared) % 132 == 0


def test_forty_clusters_of_three_are_not_planned():
    """They take two waves on an H100, and up to 1.4 times as long."""
    assert plan("int4", "sm_90", 64, n=5120, k=13824).launch_shape[:2] != (120, 3)


def test_a_part_filled_wave_is_shared():
    """The tiles of 192 by 192 that suit it would make 1.25 waves."""
    assert plan("int4", "sm_90", 960, n=6336, k=8192).shares


def test_a_stack_has_thread_blocks_for_each_matrix():
    stack = tq.quantize(np.zeros((64, 64, 256)), "int4")
    chosen = tq.explain(np.zeros((64, 1, 256), np.float16), stack.mT, target="sm_90")
    assert chosen.grid.m_blocks == chosen.partitioning.count(0, tq.layout.EXPERT) == 64


def test_the_widest_n_block_stays_within_the_weights_slack():
    """A convolution of 1600 filters takes blocks of 512, and so reads 28 tiles past the last."""
    warps_n = max(along_n for along_n, _ in planning.CONV_WARPS)
    widths = [n_tiles * TILE_N * warps_n for _, n_tiles, _ in planning.CONV_CONFIGS]
    others = planning.WGMMA_CONFIGS + planning.WGMMA_8BIT_CONFIGS + planning.LARGE_M_CONFIGS
    assert max(*widths, *(config.block_n for config in others)) <= SLACK_N_TILES * TILE_N
