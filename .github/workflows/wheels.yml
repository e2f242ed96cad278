# Builds every library of wheels/matrix.toml, then assembles, audits and tests the wheels.
name: wheels

on:
  workflow_call:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  matrix:
    runs-on: ubuntu-24.04
    outputs:
      builds: ${{ steps.read.outputs.builds }}
      platforms: ${{ steps.read.outputs.platforms }}
      pythons: ${{ steps.read.outputs.pythons }}
    steps:
      - uses: actions/checkout@v4
      - id: read
        run: python3 -m build_scripts matrix >>"$GITHUB_OUTPUT"

  build:
    name: build ${{ matrix.variant }} for ${{ matrix.platform }}
    needs: matrix
    runs-on: ubuntu-24.04
    container: debian:bookworm
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.matrix.outputs.builds) }}
    env:
      PLATFORM: ${{ matrix.platform }}
      VARIANT: ${{ matrix.variant }}
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/toolchain
        with:
          packages: ${{ matrix.packages }}
      - run: python -m build_scripts build "$VARIANT" --platform "$PLATFORM"
      - uses: actions/upload-artifact@v4
        with:
          name: library-${{ matrix.platform }}-${{ matrix.variant }}
          path: build/wheels/libraries
          if-no-files-found: error

  assemble:
    needs: build
    runs-on: ubuntu-24.04
    container: debian:bookworm
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/toolchain
        with:
          packages: llvm-19
      - uses: actions/download-artifact@v4
        with:
          pattern: library-*
          path: build/wheels/libraries
          merge-multiple: true
      - run: python -m build_scripts assemble
      - run: python -m build_scripts audit
      - uses: actions/upload-artifact@v4
        with:
          name: dist-wheels
          path: dist/*.whl

  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: pipx run build --sdist
      - name: Install it and run the quickstart
        run: |
          python3 -m venv .venv
          .venv/bin/pip install dist/*.tar.gz
          .venv/bin/python examples/quickstart.py
      - uses: actions/upload-artifact@v4
        with:
          name: dist-sdist
          path: dist/*.tar.gz

  test:
    name: test ${{ matrix.platform.name }} on Python ${{ matrix.python }}
    needs: [matrix, assemble]
    runs-on: ${{ matrix.platform.runner }}
    strategy:
      fail-fast: false
      matrix:
        platform: ${{ fromJSON(needs.matrix.outputs.platforms) }}
        python: ${{ fromJSON(needs.matrix.outputs.pythons) }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          allow-prereleases: true
      - uses: ./.github/actions/install-wheel
      - run: python -m pytest -q tests/conformance

  # Self-hosted runners never get a pull request's code. Set the variable GPU_RUNNERS to a JSON
  # list of their labels, such as ["linux-1gpu", "linux-2gpu", "wsl-1gpu"].
  gpu:
    name: test ${{ matrix.backend }} on ${{ matrix.runner }}
    if: vars.GPU_RUNNERS != '' && github.event_name != 'pull_request'
    needs: assemble
    runs-on: [self-hosted, "${{ matrix.runner }}"]
    strategy:
      fail-fast: false
      matrix:
        runner: ${{ fromJSON(vars.GPU_RUNNERS || '[]') }}
        backend: [cuda11, cuda12, cuda13]
    steps:
      - uses: actions/checkout@v4
      - run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          echo "$RUNNER_TEMP/venv/bin" >>"$GITHUB_PATH"
      - uses: ./.github/actions/install-wheel
      - run: python -m pip install torch
      - name: Fail, rather than skip, if this backend cannot run
        env:
          FEWBITS_BACKEND: ${{ matrix.backend }}
        run: python -c 'import fewbits, numpy; fewbits.quantize(numpy.ones(64, "float32"))'
      - env:
          FEWBITS_BACKEND: ${{ matrix.backend }},cpu
        run: python -m pytest -q -m gpu
