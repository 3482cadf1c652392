"""Runs parts of the suite again for targets that Numba chooses once, when it is imported."""

import os
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import pytest

import tilequant as tq

AVX2 = "+avx2,+avx,+fma,+f16c,+bmi,+bmi2,+sse4.2,+ssse3"
VNNI = f"{AVX2},+avxvnni"
TARGETS = {
    "generic": ("cpu_kernels", {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}),
    "avx2": ("cpu_kernels", {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": AVX2}),
    "avxvnni": ("cpu_kernels", {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": VNNI}),
    "simulator": ("portable and not gpu", {"NUMBA_ENABLE_CUDASIM": "1"}),
}


@pytest.mark.parametrize("target", TARGETS)
def test_under_another_target(target):
    if target.startswith("avx"):
        features = llvm.get_host_cpu_features()
        if target == tq.devices()[0].isa or not features.get(target):
            pytest.skip(f"this processor already runs {target}, or cannot")
    marks, settings = TARGETS[target]
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-m", marks, "-p", "no:cacheprovider"],
        cwd=Path(__file__).parents[1],
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout[-8000:] + run.stderr[-2000:]
    assert " passed" in run.stdout
