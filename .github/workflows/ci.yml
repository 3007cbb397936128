name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  stages:
    name: ${{ matrix.stages }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        stages:
          - lint docs
          - arm install report
          - fuzz tsan
          - asan roce
          - tests slow long
          - newest core
          - maxtext levanter
    container:
      image: python:3.11-bookworm
      # The tests make network namespaces, trace their children and run bubblewrap.
      options: --privileged --shm-size 1g
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Run the stages
        run: |
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
          .ci/run ${{ matrix.stages }}

  wheels:
    name: wheels (${{ matrix.runner }})
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    strategy:
      matrix:
        runner: [ubuntu-latest, ubuntu-24.04-arm]
    steps:
      - uses: actions/checkout@v4
      - uses: pypa/cibuildwheel@v3.2.1
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.runner }}
          path: wheelhouse/*.whl
