#!/usr/bin/env bash
# Builds the package in each way that it ships, and uses it outside the checkout.
#
#     bash tools/test_packages.sh [wheel] [sdist] [git] [clang] [tests]
#
# docs/development.md describes the steps. Without arguments, all of them run.
set -euo pipefail
checkout=$(realpath "$(dirname "$0")/..")
python=$(command -v "${PYTHON:-python3}")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

# Every build has a new folder under TMPDIR. ccache sees through that, but not precompiled headers.
export TMPDIR=$scratch CCACHE_BASEDIR=$scratch CMAKE_CXX_COMPILER_LAUNCHER=ccache
export CMAKE_ARGS=-DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON RT_CUDA=${RT_CUDA:-OFF}

# install REQUIREMENT: for the commands that follow, without changing $python's environment.
install() {
  PYTHONPATH=$(mktemp -d)
  export PYTHONPATH
  "$python" -m pip install --quiet --no-deps --no-cache-dir --target "$PYTHONPATH" "$1"
}

step_wheel() {
  "$python" -m venv fresh
  PATH=$scratch/fresh/bin:$PATH
  pip install --quiet torch==2.13.0 auditwheel build patchelf
  rm -rf "$checkout"/{dist,remotetensor.egg-info}  # setuptools would reuse the old list of files.
  pyproject-build --quiet --outdir built "$checkout"  # The sdist, and the wheel from that.
  auditwheel repair --wheel-dir "$checkout/dist" built/*.whl
  mv built/*.tar.gz "$checkout/dist"
  pip install --quiet "$checkout"/dist/*.whl
  remotetensor bench --seconds 1
}

step_sdist() {
  install "$checkout"/dist/*.tar.gz
  "$python" -m remotetensor bench --seconds 1
}

step_git() {
  install "git+file://$checkout"
  "$python" -m remotetensor bench --seconds 1
}

step_clang() {
  CXX=clang++ CXXFLAGS=-Werror install "$checkout"/dist/*.tar.gz
  "$python" -m remotetensor check
}

step_tests() {
  install "$checkout"/dist/*.whl
  tar --extract --file "$checkout"/dist/*.tar.gz
  cd remotetensor-*
  rm -r remotetensor remotetensor.egg-info pytest_remotetensor.py  # Only the wheel's are left.
  "$python" -m remotetensor info
  "$python" -m pytest --quiet
}

(($#)) || set -- wheel sdist git clang tests
for step; do
  if ! declare -F "step_$step" >/dev/null; then
    echo "There is no step '$step': use wheel, sdist, git, clang or tests." >&2
    exit 2
  fi
done
for step; do
  SECONDS=0
  ("step_$step")
  echo "== $step passed in $SECONDS s"
done
