# Gates a pull request against its base. Copy it to .github/workflows/, and change the three marked places.
name: Performance

on: pull_request

permissions:
  contents: read

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - name: Check out the pull request, merged onto its base
        uses: actions/checkout@v4
        with:
          path: head
          fetch-depth: 2
          persist-credentials: false
      # The event's base.sha can be older, and what landed since would then count as the pull request's change.
      - name: Find the commit that it was merged onto
        id: base
        run: |
          sha=$(git -C head rev-parse HEAD^1)
          echo "sha=$sha" >> "$GITHUB_OUTPUT"
      - name: Check out that commit
        uses: actions/checkout@v4
        with:
          ref: ${{ steps.base.outputs.sha }}
          path: base
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      # 1. Install what your code needs. Each side finds the code itself through PYTHONPATH.
      - run: python -m pip install --requirement head/requirements.txt
      # 2. Name the repository that you get steadybench from, and a commit of it.
      - uses: OWNER/steadybench/.github/actions/gate@main
        with:
          # 3. Name a config whose model imports your package.
          arguments: --config-name=head/benchmarks/model.yaml
          baseline: launcher.env.PYTHONPATH=base/src
          candidate: launcher.env.PYTHONPATH=head/src
          threshold: 5%
          budget: 300
      - name: Keep the raw pairs and the logs
        if: always()
        uses: actions/upload-artifact@v4
        with:
          name: gate-results
          path: gate-results
