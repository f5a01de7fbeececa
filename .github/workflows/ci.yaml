name: CI
on:
  push: {branches: [main]}
  pull_request:
  schedule: [{cron: "17 3 * * 0"}]
  workflow_dispatch:
permissions: {contents: read}
jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: .ci/run
  slow:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 300
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: sudo apt-get update && sudo apt-get install --yes slurm-wlm munge texlive-latex-recommended
      - run: scripts/setup dev
      # The Slurm tests start a one-node cluster, which needs root.
      - run: sudo --preserve-env=LD_LIBRARY_PATH scripts/test -m slow
