#!/usr/bin/env bash
# Runs the C++ tests on processors that this x86-64 machine does not have, under qemu-user.
#
#     bash tools/test_under_qemu.sh [aarch64] [x86_64]
#
# It needs cmake, ninja and Debian's ccache, qemu-user and g++-aarch64-linux-gnu.
set -euo pipefail
cd "$(dirname "$0")/.."
export CCACHE_BASEDIR=$PWD

declare -A processors=(
  [aarch64]="cortex-a53 neoverse-n1 max"  # Plain, with dotprod, and with i8mm.
  [x86_64]="qemu64 Haswell"               # No AVX, and no VNNI: a stray instruction would trap.
)

(($#)) || set -- aarch64 x86_64
for machine; do
  : "${processors[$machine]:?use aarch64 or x86_64}"
  folder=build/qemu-$machine
  cmake -S . -B "$folder" -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
    -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR="$machine" \
    -DCMAKE_CXX_COMPILER="$machine-linux-gnu-g++" -DCMAKE_CXX_COMPILER_LAUNCHER=ccache \
    -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON -DCMAKE_COMPILE_WARNING_AS_ERROR=ON \
    -DRT_TESTS=ON -DRT_CUDA=OFF
  cmake --build "$folder" --target backend_tests standalone
  for processor in ${processors[$machine]}; do
    SECONDS=0
    for program in standalone backend_tests; do
      "qemu-$machine" -L "/usr/$machine-linux-gnu" -cpu "$processor" "$folder/$program"
    done
    echo "== $machine on $processor passed in $SECONDS s"
  done
done
