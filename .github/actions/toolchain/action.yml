name: toolchain
description: Prepares a Debian 12 container for build_scripts
inputs:
  packages:
    description: Further Debian packages
    default: ""
runs:
  using: composite
  steps:
    - shell: bash
      env:
        PACKAGES: ${{ inputs.packages }}
      run: |
        read -ra packages <<<"$PACKAGES"
        build_scripts/prepare-debian "${packages[@]}"
        git config --global --add safe.directory "$PWD"
        python3 -m venv "$RUNNER_TEMP/tools"
        "$RUNNER_TEMP/tools/bin/pip" install --quiet --requirement build_scripts/requirements.txt
        echo "$RUNNER_TEMP/tools/bin" >>"$GITHUB_PATH"
    - uses: mamba-org/setup-micromamba@v2
      with:
        init-shell: none
        micromamba-binary-path: /usr/local/sbin/micromamba
