# shellcheck shell=bash
# What test_on_gpu.sh and test_on_many_cores.sh share: steps that fit a deadline, and the build.
#
# A script defines `step_NAME` functions and `plan`, an array of NAME:SECONDS, and calls `run_steps`.

# For every step, whose function runs in a shell of its own so that it can be stopped.
export PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
checkout=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
export PYTHONPATH=$checkout${PYTHONPATH:+:$PYTHONPATH}
export build_folder=build/steps  # One for both scripts, so that the CPU's kernels compile once.

# build TARGETS CMAKE_OPTION...: the native module and those targets, in the checkout.
# shellcheck disable=SC2086
build() {
  cmake -S . -B "$build_folder" -G Ninja -DCMAKE_BUILD_TYPE=Release -DRT_PYTHON=ON \
    -DPython_EXECUTABLE="$(command -v python3)" -Dnanobind_DIR="$(python3 -m nanobind --cmake_dir)" \
    "${@:2}" ${CMAKE_ARGS:-}
  cmake --build "$build_folder" --target _native $1
  cp --remove-destination "$build_folder"/_native*.so remotetensor/backend/
}

# benchmark MODULE SUITE...
# shellcheck disable=SC2086
benchmark() {
  python3 -m "$@" --markdown ${RT_BENCHMARK_ARGS:-}
}

# run_steps DEADLINE LOG [NAME...]: the named steps, or all, in the order of the plan.
#
# The steps divide the deadline in proportion to their seconds, and each must end when its part does.
# So a step gains what earlier ones left, and one that hangs takes nothing from later ones.
# shellcheck disable=SC2154
run_steps() {
  local deadline=$1 log names=("${plan[@]%:*}") chosen=() total=0 name step
  if [[ ! $deadline =~ ^[1-9][0-9]*$ ]]; then
    echo "The time limit must be a whole number of seconds, not '$deadline'." >&2
    exit 2
  fi
  log=$(realpath -m "${RT_LOG:-$checkout/build/$2}")
  shift 2
  for name; do
    if ! declare -F "step_$name" >/dev/null; then
      echo "There is no step '$name'. The steps are: ${names[*]}. RT_LOG names the log." >&2
      exit 2
    fi
  done
  for step in "${plan[@]}"; do
    if (($# == 0)) || [[ " $* " == *" ${step%:*} "* ]]; then
      chosen+=("$step")
      ((total += ${step#*:}))
    fi
  done
  cd "$checkout" && mkdir -p "$(dirname "$log")" || exit

  local start due=0 began limit lines outcome summary=() status=0
  start=$(date +%s)
  for step in "${chosen[@]}"; do
    name=${step%:*} began=$(date +%s)
    ((due += ${step#*:}))
    limit=$((start + deadline * due / total - began))
    echo "== $name, for at most $limit s" | tee -a "$log"
    lines=$(wc -l <"$log")
    run_step "$name" "$limit" >>"$log" 2>&1
    case $? in
      0) outcome=passed ;;
      124) outcome="ran out of time" ;;
      *) outcome=FAILED ;;
    esac
    tail -n "+$((lines + 1))" "$log" | tail -n 12
    summary+=("== $name $outcome after $(($(date +%s) - began)) s")
    [[ $outcome == passed ]] && continue
    status=1
    [[ $name == build ]] && break  # The others would test an earlier build.
  done
  printf '%s\n' "${summary[@]}" | tee -a "$log"
  echo "The log is $log"
  return $status
}

# run_step NAME SECONDS
run_step() {
  (($2 > 0)) || return 124  # To `timeout`, 0 means no limit.
  timeout --kill-after 1 "$2" bash -euo pipefail -c "$(declare -f); step_$1" </dev/null &
  # `timeout` leaves the terminal's process group, so Ctrl-C has to be passed on.
  trap 'kill $!; exit 130' INT TERM
  wait $!
}
