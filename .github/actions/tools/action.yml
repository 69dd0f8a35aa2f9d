name: Tools
description: Installs Python, nox and micromamba, from which the scripts fetch all else.
inputs:
  python:
    description: The version of Python
    default: "3.12"
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      with:
        python-version: ${{ inputs.python }}
    - uses: mamba-org/setup-micromamba@v3
      with:
        init-shell: none
    - run: python -m pip install --quiet --upgrade pip nox
      shell: bash
