#!/usr/bin/env bash
# Builds, tests, sanitizes and benchmarks the CUDA device, offline. See docs/cuda.md.
#
#     bash tools/test_on_gpu.sh [FOLDER FOR THE LOGS]
#
# Every step after the build runs even if an earlier one fails. Each has a generous time limit, in
# case it hangs, and all share one that is just under ten minutes.
set -uo pipefail
logs=$(realpath -m "${1:-$(dirname "$0")/../build/gpu-logs}")
cd "$(dirname "$0")/.." && mkdir -p "$logs" || exit
export PYTHONPATH=$PWD PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
python=$(command -v python3)
deadline=${RT_GPU_SECONDS:-585}
failed=()

# step NAME SECONDS COMMAND...
step() {
  local left=$((deadline - SECONDS))
  echo "== $1 (at $SECONDS s)"
  if ((left <= 0)); then
    failed+=("$1 (no time left)")
    return
  fi
  timeout --kill-after 1 $(($2 < left ? $2 : left)) "${@:3}" >"$logs/$1.log" 2>&1
  case $? in
    0) ;;
    124 | 137) failed+=("$1 (out of time)") ;;
    *) failed+=("$1") ;;
  esac
  tail -n 12 "$logs/$1.log"
}

build() {
  cmake -S . -B build/gpu -G Ninja -DCMAKE_BUILD_TYPE=Release -DRT_PYTHON=ON -DRT_TESTS=ON \
    -DRT_CUDA=ON -DRT_CUDA_ARCHITECTURES="${RT_CUDA_ARCHITECTURES:-native}" \
    -DPython_EXECUTABLE="$1" -Dnanobind_DIR="$("$1" -m nanobind --cmake_dir)" &&
    cmake --build build/gpu --target _native cuda_tests &&
    cp build/gpu/_native*.so remotetensor/backend/ &&
    "$1" -m remotetensor info &&
    "$1" -c 'import remotetensor as rt; rt.zeros(1, device="cuda")'  # Or the tests would skip.
}
export -f build
step build 400 bash -c 'build "$0"' "$python"
((${#failed[@]} == 0)) || exit 1

step kernels 40 build/gpu/tests/cuda/cuda_tests
step pytest 150 "$python" -m pytest -q -m gpu tests/cuda tests/weights/offloaded
step benchmarks 240 "$python" -m benchmarks.gpu --markdown

# Some tests run out of memory on purpose, which would count as an API error.
sanitize=(compute-sanitizer --error-exitcode 1 --report-api-errors no)
step memcheck 60 "${sanitize[@]}" --tool memcheck build/gpu/tests/cuda/cuda_tests
step racecheck 90 "${sanitize[@]}" --tool racecheck build/gpu/tests/cuda/cuda_tests
step synccheck 60 "${sanitize[@]}" --tool synccheck build/gpu/tests/cuda/cuda_tests
# Without its cache, torch gives each result an allocation of its own, whose bounds are checked.
# Graphs need that cache.
step memcheck-pytest 120 env PYTORCH_NO_CUDA_MEMORY_CACHING=1 "${sanitize[@]}" --tool memcheck \
  "$python" -m pytest -q -m gpu tests/cuda -k "not (graph or commands or memory or cached or own)"

echo "== ${failed[*]:+FAILED: }${failed[*]:-all passed} (logs in $logs)"
((${#failed[@]} == 0))
