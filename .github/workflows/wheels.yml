# Builds the libraries of wheels/matrix.toml, then makes, audits and tests the wheels.
name: wheels

on:
  workflow_call:
    inputs:
      small:
        description: Build only a pull request's matrix
        type: boolean
        required: true

permissions:
  contents: read

jobs:
  matrix:
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    outputs:
      builds: ${{ steps.read.outputs.builds }}
      wheels: ${{ steps.read.outputs.wheels }}
    steps:
      - uses: actions/checkout@v4
      - id: read
        run: python3 -m build_scripts matrix ${{ inputs.small && '--small' || '' }} >>"$GITHUB_OUTPUT"

  build:
    name: build ${{ matrix.variant }} for ${{ matrix.platform }}
    needs: matrix
    # The newer Windows image lacks the MSVC that CUDA 11.8 needs.
    runs-on: ${{ matrix.host == 'windows' && 'windows-2022' || 'ubuntu-24.04' }}
    container: ${{ matrix.host == 'debian' && 'debian:bookworm' || '' }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.matrix.outputs.builds) }}
    env:
      BUILD: ${{ matrix.variant }} --platform ${{ matrix.platform }} --architectures=${{ matrix.architectures }}
      LIBRARY: build/wheels/libraries/${{ matrix.platform }}/${{ matrix.variant }}
    steps:
      - uses: actions/checkout@v4
      # A change that leaves the native code alone compiles nothing. A release compiles everything.
      - id: cache
        if: inputs.small
        uses: actions/cache@v4
        with:
          path: ${{ env.LIBRARY }}
          key: library-${{ matrix.platform }}-${{ matrix.variant }}-${{ hashFiles('native/**', 'CMakeLists.txt', 'build_scripts/**', 'wheels/**', '.github/**') }}

      - if: matrix.host == 'debian' && steps.cache.outputs.cache-hit != 'true'
        uses: ./.github/actions/toolchain
        with:
          packages: ${{ matrix.packages }}
      - name: Build on Debian
        if: matrix.host == 'debian' && steps.cache.outputs.cache-hit != 'true'
        run: python -m build_scripts build ${{ env.BUILD }}

      - name: Make room for AMD's image, and build in it
        if: matrix.host == 'image' && steps.cache.outputs.cache-hit != 'true'
        run: |
          sudo rm -rf /usr/local/lib/android /usr/local/.ghcup /usr/share/dotnet /opt/hostedtoolcache
          docker run --rm --volume "$PWD:/fewbits" ${{ matrix.image }} \
            /fewbits/build_scripts/build-in-amd-image ${{ matrix.variant }}

      - name: Build with MSVC
        if: matrix.host == 'windows' && steps.cache.outputs.cache-hit != 'true'
        uses: ./.github/actions/build-with-msvc
        with:
          arguments: ${{ env.BUILD }}
          msvc: ${{ matrix.msvc }}
          cuda: ${{ matrix.cuda }}
          parts: ${{ toJSON(matrix.parts) }}
          conda: ${{ matrix.conda }}

      - if: matrix.shipped
        uses: actions/upload-artifact@v4
        with:
          name: library-${{ matrix.platform }}-${{ matrix.variant }}
          path: ${{ env.LIBRARY }}
          if-no-files-found: error

  wheel:
    name: wheel for ${{ matrix.platform }}
    needs: [matrix, build]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.matrix.outputs.wheels) }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
          cache-dependency-path: build_scripts/requirements.txt
      - uses: actions/download-artifact@v4
        with:
          pattern: library-${{ matrix.platform }}-*
          path: build/prebuilt
          merge-multiple: true
      - run: python -m pip install --constraint build_scripts/requirements.txt cibuildwheel lief
      - name: Test on one Python only
        if: inputs.small
        run: echo 'CIBW_BUILD=cp312-manylinux_* cp312-win_amd64 cp312-macosx_arm64' >>"$GITHUB_ENV"
      - run: python -m cibuildwheel --output-dir dist
      - run: python -m build_scripts audit ${{ matrix.variants }} --platform ${{ matrix.platform }} --wheel dist/*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.platform }}
          path: dist/*.whl

  sdist:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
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

  # Self-hosted runners never get a pull request's code. docs/wheels.md describes GPU_RUNNERS.
  gpu:
    name: test ${{ matrix.variant }} on ${{ matrix.runner }}
    if: vars.GPU_RUNNERS != '' && !inputs.small
    needs: wheel
    runs-on: [self-hosted, "${{ matrix.runner }}"]
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(vars.GPU_RUNNERS || '[]') }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v4
        with:
          name: dist-${{ matrix.platform }}
          path: dist
      - name: Install the wheel and the frameworks, in a new environment
        env:
          FRAMEWORKS: ${{ matrix.pip }}
        run: |
          python -m venv "$RUNNER_TEMP/venv"
          bin=$RUNNER_TEMP/venv/${{ runner.os == 'Windows' && 'Scripts' || 'bin' }}
          echo "$bin" >>"$GITHUB_PATH"
          read -ra frameworks <<<"$FRAMEWORKS"
          "$bin/python" -m pip install "${frameworks[@]}"
          "$bin/python" -m pip install "$(echo dist/*.whl)[test,hf]" peft
      - name: Fail, rather than skip, if this library or PyTorch cannot use the GPU
        env:
          FEWBITS_BACKEND: ${{ matrix.variant }}
        run: |
          python -c 'import torch, fewbits
          assert torch.accelerator.is_available()
          fewbits.quantize(torch.ones(64, device=torch.accelerator.current_accelerator()))'
      - env:
          FEWBITS_BACKEND: ${{ matrix.variant }},cpu
        run: python -m pytest -q -m gpu --require "torch,transformers,peft,${{ matrix.require }}"
      - run: mkdir tested && touch tested/${{ matrix.platform }}-${{ matrix.variant }}
      - uses: actions/upload-artifact@v4
        with:
          name: tested-${{ strategy.job-index }}
          path: tested
