#!/bin/sh
# Runs the CPU kernels' tests on an emulated Neoverse N1, from x86 Debian with qemu-user installed.
#
#     tests/emulate_neon.sh [pytest's options]
set -eu
cd "$(dirname "$0")/.."
arm=$PWD/.venv-arm64

if [ ! -d "$arm/site" ]; then
    mkdir -p "$arm/lists/partial" "$arm/archives/partial"
    apt_for_arm() {
        apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::State="$arm" \
            -o Dir::State::status=/dev/null -o Dir::Cache="$arm" -o Debug::NoLocking=1 "$@"
    }
    apt_for_arm update
    apt_for_arm install --download-only --no-install-recommends python3 libstdc++6
    for package in "$arm"/archives/*.deb; do dpkg -x "$package" "$arm"; done
    python3 -m pip install -q --target "$arm/site" --only-binary :all: \
        --python-version "$(readlink "$arm/usr/bin/python3" | tr -d a-z)" \
        --platform manylinux2014_aarch64 --platform manylinux_2_28_aarch64 \
        gfloat gguf hypothesis ml_dtypes numba pytest rich
fi

python() {
    PYTHONPATH=$arm/site:.:kernels qemu-aarch64 -cpu neoverse-n1 -L "$arm" "$arm/usr/bin/python3" "$@"
}
# LLVM would read the host's model from /proc/cpuinfo.
export NUMBA_CPU_NAME=neoverse-n1
python -c "import tilequant as tq; assert tq.devices()[0].isa == 'neon'"
# shellcheck disable=SC2046 # the other files need packages that are not installed here
python -m pytest -m cpu_kernels $(grep -l mark.cpu_kernels tests/test_*.py) "$@"
