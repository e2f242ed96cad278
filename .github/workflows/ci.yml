name: ci

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]
  workflow_dispatch:
    inputs:
      publish_untested:
        description: On a tag, publish GPU libraries even if no GPU ran their tests
        type: boolean
        default: false

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  # Style, types, sanitizers, the tests on the newest and the oldest releases,
  # the manual's examples and the record of the public API.
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    container:
      image: debian:bookworm
      volumes:
        - /usr/local/lib/android:/unused
    steps:
      - name: Make room for CUDA, PyTorch and oneAPI
        run: rm -rf /unused/*
      - run: apt-get update -qq && apt-get install -y -qq git
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the public API is compared with earlier commits
      - uses: actions/cache@v4
        with:
          path: ~/.cache/pip
          key: pip-checks-${{ hashFiles('.ci/requirements.txt', 'build_scripts/requirements.txt') }}
      - uses: ./.github/actions/toolchain
        with:
          packages: build-essential
      - name: Put nvcc on the PATH
        run: |
          toolkit=$(python -m build_scripts install cuda12.8 --platform linux-x86_64)
          echo "$toolkit/bin" >>"$GITHUB_PATH"
      - run: .ci/run

  wheels:
    uses: ./.github/workflows/wheels.yml
    with:
      small: ${{ github.ref_type != 'tag' && github.event_name != 'workflow_dispatch' }}

  # The one status for branch protection to require.
  passed:
    if: always()
    needs: [checks, wheels]
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    steps:
      - env:
          RESULTS: ${{ join(needs.*.result, ' ') }}
        run: test "$RESULTS" = "success success"

  release:
    if: startsWith(github.ref, 'refs/tags/v')
    needs: passed
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    environment: release
    permissions:
      contents: write
      id-token: write # for trusted publishing
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          pattern: tested-*
          path: tested
          merge-multiple: true
      - name: Refuse GPU libraries whose tests did not run
        if: ${{ !inputs.publish_untested }}
        run: python3 -m build_scripts gate
      - uses: actions/download-artifact@v4
        with:
          pattern: dist-*
          path: dist
          merge-multiple: true
      - name: Check that the tag is the version
        run: test -f "dist/fewbits-${GITHUB_REF_NAME#v}.tar.gz"
      - uses: pypa/gh-action-pypi-publish@release/v1
      - env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" dist/* --repo "$GITHUB_REPOSITORY" --generate-notes
