name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: envs/*.txt
      - uses: mamba-org/setup-micromamba@v2
      # SGLang compiles a small extension, and vLLM's CPU build links to libnuma.
      - run: sudo apt-get update && sudo apt-get install --yes g++ libssl-dev libnuma1
      - run: .ci/run
