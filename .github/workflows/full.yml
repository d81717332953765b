name: Full

on:
  schedule:
    - cron: "17 1 * * *"
  workflow_dispatch:
    inputs:
      seed:
        description: The seed of a run to repeat
        required: false

permissions:
  contents: read

jobs:
  full:
    runs-on: ubuntu-24.04
    timeout-minutes: 350
    strategy:
      fail-fast: false
      matrix:
        part: [api, builds, models, sweeps, harm, interop, backup, cluster, fuzz, miri, soak]
    steps:
      - uses: actions/checkout@v6
        with:
          # The API is compared with that of the last release.
          fetch-depth: 0
      - run: rustup toolchain install 1.95.0 --profile minimal && rustup default 1.95.0
      - uses: mamba-org/setup-micromamba@v2
      # The S3 server runs in a network namespace, which Ubuntu otherwise allows only to root.
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: bash .ci/full ${{ matrix.part }}
        env:
          SEED: ${{ inputs.seed }}
