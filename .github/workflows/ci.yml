# This workflow passes actionlint, but it has not been run.
name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: bash .ci/run

  wheels:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04, architecture: x86_64 }
          - { runner: ubuntu-24.04-arm, architecture: aarch64 }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - run: pipx run 'cibuildwheel~=4.4' --output-dir dist
      - if: matrix.architecture == 'x86_64'
        run: pipx run build --sdist
      - uses: actions/upload-artifact@v5
        with:
          name: dist-${{ matrix.architecture }}
          path: dist
          if-no-files-found: error
