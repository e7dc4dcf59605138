# Gates the libraries that a pull request pins against those that its base pins.
#
# A worker always runs the copy of steadybench that started it, so both sides run the pull request's own source.
# This catches an upgrade that slows a model down, and a change that breaks the gate or its action. It does not
# compare two versions of steadybench itself.
name: Regression

on:
  pull_request:
    paths:
      - constraints.txt
      - pyproject.toml
      - src/steadybench/analysis/**
      - src/steadybench/studies/**
      - .github/actions/gate/**
      - .github/workflows/regression.yml

permissions:
  contents: read

concurrency:
  group: regression-${{ github.ref }}
  cancel-in-progress: true

jobs:
  sweep:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 2
          persist-credentials: false
      - name: Find the commit that the pull request was merged onto
        id: base
        run: |
          sha=$(git rev-parse HEAD^1)
          echo "sha=$sha" >> "$GITHUB_OUTPUT"
      - uses: actions/checkout@v4
        with:
          ref: ${{ steps.base.outputs.sha }}
          path: base
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install each side's pinned libraries
        run: |
          for side in base .; do
            python -m venv "$side/.venv"
            install=("$side/.venv/bin/python" -m pip install --quiet --constraint "$side/constraints.txt")
            # Two CUDA builds of torch would fill the runner's disk.
            "${install[@]}" --no-deps --index-url https://download.pytorch.org/whl/cpu torch
            "${install[@]}" "./$side"
          done
      - uses: ./.github/actions/gate
        with:
          python: .venv/bin/python
          install: false
          arguments: >-
            -m backend.model=HuggingFaceTB/SmolLM2-135M backend.torch_dtype=float32
            scenario.method=forward,generate scenario.input_shapes.batch_size=1,4
            scenario.input_shapes.sequence_length=32 scenario.new_tokens=8
          baseline: launcher.python=base/.venv
          threshold: 10%
          budget: 300
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: gate-results
          path: gate-results
