"""GPUs that are older or newer than the installed compiler. It needs no GPU."""

import numpy as np
import pytest

import tilequant as tq
from tilequant_kernels.cuda.intrinsics.isa import SIMULATED
from tilequant_kernels.cuda.runtime import discovery
from tilequant_kernels.layout.target import cuda_device

pytest.importorskip("numba_cuda")
pytestmark = pytest.mark.skipif(SIMULATED, reason="the simulator compiles nothing")

from tilequant_kernels.cuda.runtime import architectures, driver  # noqa: E402


@pytest.fixture
def install(monkeypatch):
    """Pretend to have GPUs of some capabilities, and a compiler that knows only some."""

    def install(*capabilities, known=(75, 80, 86, 89, 90)):
        gpus = tuple(cuda_device(n, 100, at, "Card") for at, n in enumerate(capabilities))
        monkeypatch.setattr(driver, "describe_devices", lambda: gpus)
        monkeypatch.setattr(architectures, "supported", lambda: known)
        monkeypatch.setattr(discovery, "found", discovery.found.__wrapped__)

    return install


@pytest.mark.parametrize(
    ("capability", "advice"), [(70, r"needs sm_75 or later.*\[cuda12\]"), (61, "needs sm_70")]
)
def test_a_card_that_is_too_old_is_refused_at_to(install, capability, advice):
    install(capability)
    with pytest.raises(RuntimeError, match=f"to: .*Card is sm_{capability}.*{advice}"):
        tq.quantize(np.ones(32), "q4_0").to("cuda:0")
    assert [device.name for device in tq.devices()] == ["cpu"]
    assert f"sm_{capability}" in discovery.found().obstacle


def test_an_old_card_does_not_hide_a_new_one(install):
    install(70, 90)
    assert [device.name for device in tq.devices()] == ["cpu", "cuda:1"]


@pytest.mark.parametrize(
    ("capability", "target"), [(90, (9, 0, "a")), (86, (8, 6)), (87, (8, 6)), (130, (9, 0))]
)
def test_the_architecture_to_compile_for(install, capability, target):
    install()
    assert architectures.target_of(capability) == target


@pytest.mark.parametrize(("name", "m"), [("mxfp4", 1), ("nvfp4", 512)])
def test_a_card_that_is_too_new_gets_ptx_that_assembles_for_it(install, monkeypatch, name, m):
    """The installed compiler stands in for an older one, and then for the new card's driver."""
    from tilequant_kernels.cuda.gemm.launch import kernel_of
    from tilequant_kernels.cuda.runtime import build

    if 120 not in architectures.supported():
        pytest.skip("needs a compiler that knows sm_120")
    install(120)
    monkeypatch.setattr(build, "_toolchain", build._toolchain.__wrapped__)
    w, gpu = tq.quantize(np.zeros((0, 4096)), name), tq.devices()[1]
    plan = tq.explain(np.zeros((m, 4096), np.float16), w.T, target=gpu)
    make, options = kernel_of(plan)
    text, end, rest = build.cubin(make, gpu, *options).decode().partition("\0")
    assert (plan.decode, end, rest) == ("placed", "\0", "")
    assert "\n.target sm_90\n" in text
    assert "mma.sync" in text
    for later in 90, 120:
        monkeypatch.setattr(architectures, "target_of", lambda n: divmod(n, 10))
        assert build.assemble(text, later)[0].startswith(b"\x7fELF")
