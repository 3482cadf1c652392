"""The first call, which imports and compiles, under Ctrl-C, forks, small stacks and greenlets."""

import importlib.util
import os

import pytest

from support import run_python

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and signals")

# A hang ends as SIGALRM's default action, which kills the process.
PRELUDE = """
import os, signal, sys, threading, time, numpy as np, tilequant as tq
signal.alarm(500)
def decode():
    return tq.from_parts("int4", [-3], [0.5]).dequantize()[0]
def product():
    tq.set_num_threads(3)
    return (np.ones((300, 512), "f") @ tq.quantize(np.ones((512, 512)), "q4_0").T == 512).all()
def in_a_child(work):
    if not (child := os.fork()):
        signal.alarm(300)
        os._exit(not work())
    return os.waitpid(child, 0)[1] == 0
"""


def run(code, **options):
    return run_python(PRELUDE + code, **options)


INTERRUPTS = """
armed, interrupts = False, 0
def interrupt(*_):
    global armed
    if armed:
        armed = False
        raise KeyboardInterrupt
signal.signal(signal.SIGINT, interrupt)
def press():
    while True:
        time.sleep(0.02)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
threading.Thread(target=press, daemon=True).start()
while True:
    try:
        armed = True
        value = decode()
        armed = False
        break
    except KeyboardInterrupt:
        interrupts += 1
signal.signal(signal.SIGINT, signal.SIG_IGN)
print(value, interrupts > 5)
"""


def test_ctrl_c_all_through_a_cold_first_call(tmp_path):
    assert run(INTERRUPTS, TILEQUANT_CACHE=tmp_path) == "-1.5 True"


LAZY_IMPORTS = """
import pickle
seen, caller = [], threading.get_ident()
class Watcher:
    def find_spec(self, name, *_):
        if threading.get_ident() == caller:
            seen.append(name)
sys.meta_path.insert(0, Watcher())
w = tq.quantize([[1.0] * 32] * 4, "q4_0")
product(), tq.devices(), w[1].dequantize("bfloat16"), pickle.loads(pickle.dumps(w))
tq.conv(np.ones((1, 3, 3, 32)), tq.quantize(np.ones((4, 3, 3, 32)), "q4_0"))
tq.resample(np.ones((1, 3, 3, 2)), (4, 4))
print(*seen)
"""


def test_the_callers_thread_imports_nothing():
    """Ctrl-C or a fork could spoil such an import. Use `compiler_thread.imported`."""
    assert run(LAZY_IMPORTS) == ""


FORK_WHILE_BUSY = """
threading.Thread(target=decode).start()
while {module!r} not in sys.modules:
    time.sleep(0.001)
time.sleep({delay})
print(in_a_child(lambda: decode() == -1.5), decode())
"""


@pytest.mark.parametrize(
    ("module", "delay"),
    [("numba", 0), ("tilequant_kernels.cpu.storage.layout", 0.5)],
    ids=["importing", "compiling"],
)
def test_a_fork_during_another_threads_first_call(tmp_path, module, delay):
    code = FORK_WHILE_BUSY.format(module=module, delay=delay)
    assert run(code, **{"TILEQUANT_CACHE": tmp_path} if delay else {}) == "True -1.5"


FORK_WHILE_HELD = """
from numba.core.compiler_lock import global_compiler_lock
from llvmlite.binding import ffi
from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.storage.conv_weights import ConvWeights
filters, x = tq.quantize(np.ones((4, 3, 3, 32)), "q4_0"), np.ones((1, 3, 3, 32))
inside, forked, parent = threading.Semaphore(0), threading.Event(), os.getpid()
def pause(*_):
    if os.getpid() == parent and not forked.is_set():
        inside.release()
        forked.wait()
def hold(lock):
    with lock:
        pause()
def convolve():
    return (tq.conv(x, filters) == 288).all()
class Pausing:
    __getattr__ = pause
def read_property():
    try:
        Scheme.group_scales.__get__(Pausing())
    except TypeError:
        pass
tq.explain(np.ones(32), filters[0, 0].T)
write = ConvWeights.write
ConvWeights.write = lambda *arguments: (pause(), write(*arguments))
holders = [lambda lock=lock: hold(lock) for lock in (global_compiler_lock, ffi.lib._lock)]
for work in convolve, read_property, *holders:
    threading.Thread(target=work).start()
    inside.acquire()
print(in_a_child(lambda: convolve() and decode() == -1.5))
forked.set()
"""


def test_a_fork_while_other_threads_hold_each_lock():
    assert run(FORK_WHILE_HELD) == "True"


INSIDE_NUMBA = """
import numba, numba.extending
def constant(): ...
@numba.extending.overload(constant)
def implement():
    value = decode()
    return lambda: value
print(numba.njit(lambda: constant())())
"""


def test_a_first_call_from_inside_numbas_compiler():
    assert run(INSIDE_NUMBA) == "-1.5"


SMALL_STACKS = """
threading.stack_size(128 << 10)
thread = threading.Thread(target=lambda: print(decode()))
thread.start(), thread.join()
print({then}, threading.stack_size() >> 10)
"""


def test_compiling_on_a_small_stack(tmp_path):
    assert run(SMALL_STACKS.format(then=0), TILEQUANT_CACHE=tmp_path).split() == [
        "-1.5",
        "0",
        "128",
    ]


def test_workers_have_full_stacks_whatever_the_setting():
    assert run(SMALL_STACKS.format(then="product()")).split() == ["-1.5", "True", "128"]


PATCHES = {
    "gevent": "import gevent as green, gevent.monkey; gevent.monkey.patch_all()",
    "eventlet": "import eventlet as green; green.monkey_patch()",
}
GREENLETS = """
results = []
def work():
    for _ in range(3):
        results.append(product())
        green.sleep(0)
for _ in range(3):
    green.spawn(work)
while len(results) < 9:
    green.sleep(0.01)
print(all(results), decode(), in_a_child(product), tq.devices()[0].name)
"""


@pytest.mark.parametrize("library", PATCHES)
@pytest.mark.parametrize("when", ["before the import", "after the import", "after a product"])
def test_green_threads(library, when):
    if not importlib.util.find_spec(library):
        pytest.skip(f"needs {library}")
    steps = {
        "before the import": [PATCHES[library], PRELUDE],
        "after the import": [PRELUDE, PATCHES[library]],
        "after a product": [PRELUDE, "product()", PATCHES[library]],
    }
    code = "\n".join([*steps[when], GREENLETS])
    assert run_python(code) == "True -1.5 True cpu"


PRODUCTS_ON_A_SMALL_STACK = """
def work():
    filters = tq.quantize(np.ones((40, 3, 3, 32)), "q4_0")
    image = tq.conv(np.ones((1, 20, 20, 32), "f"), filters)
    gradient = np.ones((300, 64), "f") @ tq.quantize(np.ones((64, 512)), "q4_0")
    print(product(), (image == 288).all(), (gradient == 64).all())
threading.stack_size(128 << 10)
thread = threading.Thread(target=work)
thread.start(), thread.join()
"""


def test_products_on_a_small_stack():
    assert run(PRODUCTS_ON_A_SMALL_STACK) == "True True True"
