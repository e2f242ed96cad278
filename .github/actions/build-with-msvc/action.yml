name: build-with-msvc
description: Installs a GPU toolkit on Windows and builds its library. Never yet run.
inputs:
  arguments:
    description: For build_scripts' build step
    required: true
  msvc:
    description: The toolset, if the newest will not do
    default: ""
  cuda:
    description: NVIDIA's release, for a CUDA library
    default: ""
  parts:
    description: A JSON list of that release's parts
    default: ""
  conda:
    description: The package of Intel's compiler, for an XPU library
    default: ""
runs:
  using: composite
  # PowerShell, because Git's bash would put its own link.exe before Microsoft's.
  steps:
    - uses: actions/setup-python@v5
      with:
        python-version: "3.12"
    - uses: ilammy/msvc-dev-cmd@v1
      with:
        toolset: ${{ inputs.msvc }}
    - if: inputs.cuda
      uses: Jimver/cuda-toolkit@v0.2.35
      with:
        cuda: ${{ inputs.cuda }}
        method: network
        sub-packages: ${{ inputs.parts }}
    - if: inputs.conda
      uses: mamba-org/setup-micromamba@v2
      with:
        environment-name: oneapi
        create-args: ${{ inputs.conda }}
        init-shell: none
    - shell: pwsh
      env:
        COMMAND: ${{ inputs.conda && 'micromamba run -n oneapi ' || '' }}python -m build_scripts build --installed ${{ inputs.arguments }}
      run: cmd /c $env:COMMAND
