name: install-wheel
description: Installs this run's wheel for the runner's platform, and pytest
runs:
  using: composite
  steps:
    - uses: actions/download-artifact@v4
      with:
        name: dist-wheels
        path: dist
    - shell: bash
      run: |
        # First without an index, so that a released version cannot take its place.
        python -m pip install --no-index --no-deps --find-links dist fewbits
        python -m pip install --find-links dist 'fewbits[test]'
        python -m fewbits info
