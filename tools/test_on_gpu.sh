#!/usr/bin/env bash
# Builds, sanitizes, tests and benchmarks the CUDA device, offline, within RT_GPU_SECONDS.
#
#     bash tools/test_on_gpu.sh [STEP...]
#
# Without arguments all steps run, which assumes about 16 cores. Fewer steps get more time each, and
# use the last build. docs/development.md has the settings.
set -uo pipefail
source "$(dirname "$0")/steps.sh"

plan=(
  build:130 kernels:15 memcheck:35 racecheck:45 synccheck:20 check:25 memcheck-python:40 pytest:70
  memory-bound:40 quantized:45 streaming:30 bert:30 generate:60
)

export kernel_tests=$build_folder/tests/cuda/cuda_tests

# Some tests run out of memory on purpose, which would count as an API error.
sanitize() { compute-sanitizer --error-exitcode 1 --report-api-errors no --tool "$@"; }

step_build() {
  build cuda_tests -DRT_TESTS=ON -DRT_CUDA=ON -DRT_CUDA_ARCHITECTURES="${RT_CUDA_ARCHITECTURES:-native}"
}

step_kernels() { "$kernel_tests"; }
step_memcheck() { sanitize memcheck "$kernel_tests"; }
step_racecheck() { sanitize racecheck "$kernel_tests"; }
step_synccheck() { sanitize synccheck "$kernel_tests"; }
step_check() { python3 -m remotetensor check --device cuda; }

# Without its cache, torch gives each result an allocation of its own, whose bounds are checked.
step_memcheck-python() {
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 sanitize memcheck python3 -m remotetensor check --device cuda
}

step_pytest() {
  python3 -c 'import remotetensor as rt; rt.zeros(1, device="cuda")'  # Or the tests would skip.
  python3 -m pytest -q -m gpu tests/cuda tests/weights/offloaded
}

step_memory-bound() { benchmark benchmarks.gpu memory-bound; }
step_quantized() { benchmark benchmarks.gpu quantized; }
step_streaming() { benchmark benchmarks.gpu streaming; }
step_bert() { benchmark benchmarks.gpu bert; }
step_generate() { benchmark benchmarks.gpu generate; }

run_steps "${RT_GPU_SECONDS:-585}" gpu.log "$@"
