# Builds, checks and publishes the packages: a nightly each day, and a release for each tag.
name: Release

on:
  schedule:
    - cron: "23 2 * * *"
  push:
    tags: ["v*"]
  workflow_dispatch:
    inputs:
      form:
        description: Which packages
        type: choice
        options: [nightly, release]
      torch_channel:
        description: The channel of PyTorch. The default tests with several
        type: choice
        options: [default, release, test, nightly]
      torch_version:
        description: The version of PyTorch, such as 2.10
        type: string
      publish:
        description: Publish the packages if they pass
        type: boolean

permissions:
  contents: read

concurrency:
  group: release-${{ github.ref }}

jobs:
  plan:
    uses: ./.github/workflows/plan.yml

  build:
    needs: plan
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    env:
      FBGEMM_VERSION: ${{ fromJSON(needs.plan.outputs.plan).version }}
      FBGEMM_TORCH_CHANNEL: ${{ fromJSON(needs.plan.outputs.plan).torch_channel }}
      FBGEMM_TORCH_VERSION: ${{ fromJSON(needs.plan.outputs.plan).torch_version }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: ./.github/actions/tools
      - run: nox -s wheel
      - if: runner.arch == 'X64'
        run: nox -s conda
      - uses: actions/upload-artifact@v7
        with:
          name: dist-${{ runner.arch }}
          path: dist
          if-no-files-found: error

  # Its wheel is published only if it passes, and a failure holds back no other package.
  macos:
    needs: plan
    runs-on: macos-15
    timeout-minutes: 90
    env:
      FBGEMM_VERSION: ${{ fromJSON(needs.plan.outputs.plan).version }}
      FBGEMM_TORCH_CHANNEL: ${{ fromJSON(needs.plan.outputs.plan).torch_channel }}
      FBGEMM_TORCH_VERSION: ${{ fromJSON(needs.plan.outputs.plan).torch_version }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: ./.github/actions/tools
      - run: nox -s wheel -- cpu
      - run: nox -s installed -- cpu --quick --example
      - uses: actions/upload-artifact@v7
        with:
          name: dist-macOS
          path: dist/*.whl
          if-no-files-found: error

  # What CI has no time for. These hold back no package.
  more:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        session: [clang, libtorch, packaging, torchrec, triton]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
          fetch-depth: 0
      - uses: ./.github/actions/tools
      - run: PIP_EXTRA_INDEX_URL=$(scripts/install-torch --index) nox -s "$SESSION"
        env:
          SESSION: ${{ matrix.session }}
          FBGEMM_TORCH_CHANNEL: release

  check:
    needs: [plan, build]
    uses: ./.github/workflows/check.yml
    with:
      checks: ${{ toJSON(fromJSON(needs.plan.outputs.plan).checks) }}

  publish:
    needs: [plan, check, macos]
    if: >-
      !cancelled() && needs.check.result == 'success' && fromJSON(needs.plan.outputs.plan).publish
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    environment: release
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      # In turn, since both hold the sdist and the pure-Python wheels.
      - uses: actions/download-artifact@v8
        with:
          name: dist-ARM64
          path: dist
      - uses: actions/download-artifact@v8
        with:
          name: dist-X64
          path: dist
      - if: needs.macos.result == 'success'
        uses: actions/download-artifact@v8
        with:
          name: dist-macOS
          path: dist
      - run: python3 -m scripts.release publish
        env:
          RELEASE_REPOSITORY: ${{ vars.RELEASE_REPOSITORY }}
          GH_TOKEN: ${{ secrets.RELEASE_TOKEN || github.token }}
