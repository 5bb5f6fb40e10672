name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tox:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", environments: lint }
          - { python: "3.11", environments: "simcuda", index: "https://download.pytorch.org/whl/cpu" }
          - { python: "3.11", environments: xla }
          - { python: "3.11", environments: models }
          - { python: "3.10", environments: oldest }
          - { python: "3.12", environments: kaggle }
          - { python: "3.13", environments: colab }
          - { python: "3.13", environments: newest }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install tox
      - run: tox -e ${{ matrix.environments }}
        env:
          PIP_NO_CACHE_DIR: "1" # torch's CUDA libraries nearly fill a runner's disk
          PIP_EXTRA_INDEX_URL: ${{ matrix.index }} # the CUDA simulator needs a CPU build of torch
