# Publishes the manual, with the package indexes and the conda channel beside it.
name: Pages

on:
  push:
    branches: [main]
  workflow_run:
    workflows: [Release]
    types: [completed]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: pages

jobs:
  build:
    if: vars.PAGES_URL
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: ./.github/actions/tools
      - run: sudo apt-get update -qq && sudo apt-get install -qq doxygen
      - run: nox -s docs
        env:
          FBGEMM_TORCH_CHANNEL: release
      - run: python -m scripts.release site
        env:
          RELEASE_REPOSITORY: ${{ vars.RELEASE_REPOSITORY }}
          GH_TOKEN: ${{ github.token }}
      - uses: actions/upload-pages-artifact@v5
        with:
          path: build/site

  deploy:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      id-token: write
      pages: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - id: deploy
        uses: actions/deploy-pages@v5
