name: ci

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  # Style, types, sanitizers, the tests, the manual's examples and the record of the public API.
  checks:
    runs-on: ubuntu-24.04
    container: debian:bookworm
    steps:
      - run: apt-get update -qq && apt-get install -y -qq git
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the public API is compared with earlier commits
      - uses: ./.github/actions/toolchain
        with:
          packages: build-essential
      - name: Put nvcc on the PATH
        run: |
          toolkit=$(python -m build_scripts install cuda12.8)
          echo "$toolkit/bin" >>"$GITHUB_PATH"
      - run: .ci/run

  # .ci/oldest again, on the oldest Python and PyTorch, which .ci/run does not install. Not yet run.
  oldest:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.10"
      - run: python -m pip install '.[test]'
      - run: python -m pip install "$(.ci/floors torch)" 'numpy<2' accelerate
      - run: .ci/oldest
      - run: python -m pytest -q --require torch tests/torch tests/optim

  wheels:
    uses: ./.github/workflows/wheels.yml

  # The one status for branch protection to require.
  passed:
    if: always()
    needs: [checks, oldest, wheels]
    runs-on: ubuntu-24.04
    steps:
      - env:
          RESULTS: ${{ join(needs.*.result, ' ') }}
        run: test "$RESULTS" = "success success success"

  release:
    if: startsWith(github.ref, 'refs/tags/v')
    needs: passed
    runs-on: ubuntu-24.04
    environment: release
    permissions:
      contents: write
      id-token: write # for trusted publishing
    steps:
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
