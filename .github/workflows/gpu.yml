# Runs on the owner's machines, so no pull request can start it.
name: GPU

on:
  schedule:
    - cron: "23 5 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  plan:
    if: vars.GPU_RUNNERS
    uses: ./.github/workflows/plan.yml

  build:
    needs: plan
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: ./.github/actions/tools
      - run: nox -s wheel -- cuda rocm
        env:
          FBGEMM_VERSION: ${{ fromJSON(needs.plan.outputs.plan).version }}
          FBGEMM_TORCH_CHANNEL: ${{ fromJSON(needs.plan.outputs.plan).torch_channel }}
      - uses: actions/upload-artifact@v7
        with:
          name: dist
          path: dist
          if-no-files-found: error

  test:
    needs: [plan, build]
    runs-on: [self-hosted, linux, x64, "${{ matrix.variant }}"]
    timeout-minutes: 20
    strategy:
      fail-fast: false
      matrix:
        variant: ${{ fromJSON(needs.plan.outputs.plan).gpus }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v8
        with:
          name: dist
          path: dist
      - run: scripts/gpu-check dist/*+"$VARIANT"-*.whl "$GITHUB_STEP_SUMMARY"
        env:
          VARIANT: ${{ matrix.variant }}
