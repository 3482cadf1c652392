"""Options shared by the benchmarks, and a closing table of each engine against its peers."""

import collections

import pytest

USUAL_SHAPE = 14336, 4096
_SECONDS = pytest.StashKey[dict]()


def pytest_addoption(parser):
    parser.addoption("--all-shapes", action="store_true", help="not only N = 14336, K = 4096")


def pytest_generate_tests(metafunc):
    if "shape" in metafunc.fixturenames:
        shapes = [USUAL_SHAPE]
        if metafunc.config.getoption("all_shapes"):
            shapes = getattr(metafunc.module, "SHAPES", shapes)
        metafunc.parametrize("shape", shapes, ids=lambda at: "{}x{}".format(*at), scope="module")


@pytest.fixture
def record(benchmark, request):
    """`record(group, engine, seconds, **facts)` files a time for the closing table and reports.

    An engine's name is its library, then its format or "dense", then perhaps a variant.
    """

    def file_time(group, engine, seconds, **facts):
        entry = {"engine": engine, "seconds": seconds, **facts}
        benchmark.extra_info.setdefault("times", []).append(entry)
        table = request.config.stash.setdefault(_SECONDS, collections.defaultdict(dict))
        table[group][engine] = seconds

    return file_time


def pytest_terminal_summary(terminalreporter, config):
    for group, engines in config.stash.get(_SECONDS, {}).items():
        terminalreporter.section(group, "-")
        peers = {name: seconds for name, seconds in engines.items() if "tilequant" not in name}
        for name, seconds in engines.items():
            format = name.split()[1]
            rivals = {
                peer: time for peer, time in peers.items() if peer.split()[1] in (format, "dense")
            }
            ratios = [f"{time / seconds:5.2f}x {peer}" for peer, time in rivals.items()]
            shown = "  ".join(ratios) if name not in peers else ""
            terminalreporter.line(f"{name:32} {1e6 * seconds:11.1f} us  {shown}")
