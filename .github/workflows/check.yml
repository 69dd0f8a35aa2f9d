# Installs and tests each kind of package: those of this run, or those at a URL.
name: Check packages

on:
  workflow_call:
    inputs:
      checks:
        description: The plan's list of checks, as JSON
        type: string
        required: true
      source:
        description: A URL that is laid out as dist/
        type: string
        default: dist

permissions:
  contents: read

jobs:
  check:
    name: ${{ matrix.options }} (${{ matrix.runner }}, ${{ matrix.python }}, ${{ matrix.channel }})
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(inputs.checks) }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: ./.github/actions/tools
        with:
          python: ${{ matrix.python }}
      - if: inputs.source == 'dist'
        uses: actions/download-artifact@v8
        with:
          name: ${{ matrix.artifact }}
          path: dist
      - run: |
          read -ra options <<< "$OPTIONS"
          nox -s installed -- "${options[@]}" --source "$SOURCE"
        env:
          OPTIONS: ${{ matrix.options }}
          SOURCE: ${{ inputs.source }}
          FBGEMM_TORCH_CHANNEL: ${{ matrix.channel }}
          FBGEMM_TORCH_VERSION: ${{ matrix.torch }}
