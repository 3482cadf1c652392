"""Options shared by the benchmarks, and a closing table of each engine against its peers."""

import collections
from pathlib import Path

import pytest

import tilequant as tq

USUAL_SHAPE = 14336, 4096
_SECONDS = pytest.StashKey[dict]()


def pytest_addoption(parser):
    parser.addoption("--all-shapes", action="store_true", help="not only N = 14336, K = 4096")


def pytest_benchmark_update_machine_info(config, machine_info):
    on_gpu = any("cuda" in Path(argument).name for argument in config.args)
    device, threads = tq.devices()[-on_gpu], tq.get_num_threads()
    cpu = f"{machine_info['cpu'].get('brand_raw')}, {threads} threads"
    description = f"{device.model if on_gpu else cpu}, {device.isa}"
    machine_info["tilequant"] = {"isa": device.isa, "description": description}


def pytest_generate_tests(metafunc):
    if "shape" in metafunc.fixturenames:
        shapes = [USUAL_SHAPE]
        if metafunc.config.getoption("all_shapes"):
            shapes = getattr(metafunc.module, "SHAPES", shapes)
        metafunc.parametrize("shape", shapes, ids=lambda at: "{}x{}".format(*at), scope="module")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    """Making weights takes longer than timing them, and pytest does not always group by shape."""

    def weights_of(item):
        given = item.callspec.params if hasattr(item, "callspec") else {}
        return item.path, [-size for size in given.get("shape", ())], str(given.get("dtype", ""))

    yield  # to pytest's own ordering
    items.sort(key=weights_of)


@pytest.fixture
def record(benchmark, request):
    """`record(group, engine, seconds, **facts)` files a time for the closing table and reports.

    An engine's name is its library, then its format or "dense", then perhaps a variant.
    """

    def file_time(group, engine, seconds, **facts):
        entry = {"engine": engine, "seconds": seconds, **facts}
        if format := tq.FORMATS.get(engine.split()[1]):
            entry.setdefault("bits", format.bits_per_weight)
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
