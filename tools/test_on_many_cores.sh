#!/usr/bin/env bash
# Checks the CPU's kernels and times them beside torch, offline, within RT_CPU_SECONDS.
#
#     bash tools/test_on_many_cores.sh [STEP...]
#
# Without arguments all steps run, which assumes about 16 cores. Fewer steps get more time each, and
# use the last build. docs/development.md has the settings.
set -uo pipefail
source "$(dirname "$0")/steps.sh"

plan=(build:100 check:65 threads:220 instruction-sets:140 kernels:60)

# The settings that hold torch's own kernels, MKL and oneDNN to the same instructions as ours.
torch_limits() {
  case $1 in
    avx2) echo ATEN_CPU_CAPABILITY=avx2 MKL_ENABLE_INSTRUCTIONS=AVX2 ONEDNN_MAX_CPU_ISA=AVX2 ;;
    baseline) echo ATEN_CPU_CAPABILITY=default MKL_ENABLE_INSTRUCTIONS=SSE4_2 ONEDNN_MAX_CPU_ISA=SSE41 ;;
  esac
}

# The best first.
instruction_sets() {
  python3 -c 'from remotetensor.backend import native; print(*native.instruction_sets()[::-1])'
}

step_build() { build "" -DRT_CUDA=OFF; }

step_check() {
  local sets isa status=0
  sets=$(instruction_sets)
  for isa in $sets; do
    REMOTETENSOR_ISA=$isa python3 -m remotetensor check || status=1
  done
  return $status
}

step_threads() { benchmark benchmarks random-models scaling; }

# Those below the best, which `threads` has timed.
step_instruction-sets() {
  local sets isa status=0
  sets=$(instruction_sets)
  for isa in ${sets#"${sets%% *}"}; do
    # shellcheck disable=SC2046
    (export REMOTETENSOR_ISA="$isa" $(torch_limits "$isa") && benchmark benchmarks random-models) ||
      status=1
  done
  return $status
}

step_kernels() { benchmark benchmarks kernels --seconds 0.15; }

run_steps "${RT_CPU_SECONDS:-585}" many-cores.log "$@"
