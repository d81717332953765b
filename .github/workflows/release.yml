name: Release

on:
  push:
    # Only a tag makes a draft. Building main as well shows a platform's faults before then.
    branches: [main]
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        # `.ci/full` reads the targets from these lines. With musl a binary is static, and starts whatever the system's libc.
        include:
          - { runner: ubuntu-24.04, target: x86_64-unknown-linux-musl }
          - { runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-musl }
          - { runner: macos-15, target: aarch64-apple-darwin }
    runs-on: ${{ matrix.runner }}
    env:
      NAME: mqsilo-${{ github.ref_name }}-${{ matrix.target }}
      TARGET: ${{ matrix.target }}
      BINARY: target/${{ matrix.target }}/release/mqsilo
    steps:
      - uses: actions/checkout@v6
      - run: rustup toolchain install 1.95.0 --profile minimal --target "$TARGET" && rustup default 1.95.0
      - name: Install a C compiler for musl
        if: runner.os == 'Linux'
        run: |
          sudo apt-get update -q && sudo apt-get install -qy musl-tools
          echo "CC_${TARGET//-/_}=musl-gcc" >> "$GITHUB_ENV"
      - run: cargo build --locked --release --package mqsilo-cli --all-features --target "$TARGET"
      - name: Check that the binary is static
        if: runner.os == 'Linux'
        run: |
          readelf --program-headers --dynamic "$BINARY" > "$RUNNER_TEMP/headers"
          if grep -E 'INTERP|NEEDED' "$RUNNER_TEMP/headers"; then exit 1; fi
      - name: Run the main job
        run: |
          "$BINARY" append "$RUNNER_TEMP/data" samples/orders.jsonl
          "$BINARY" query "$RUNNER_TEMP/data" -t orders -k order-17
          "$BINARY" verify "$RUNNER_TEMP/data"
      - name: Pack
        run: |
          mkdir "$NAME"
          cp "$BINARY" README.md LICENSE-APACHE LICENSE-MIT "$NAME"
          tar -czf "$NAME.tar.gz" "$NAME"
      - uses: actions/upload-artifact@v7
        with:
          name: ${{ env.NAME }}
          path: ${{ env.NAME }}.tar.gz

  draft:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          merge-multiple: true
      - run: |
          sha256sum -- *.tar.gz > SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft --generate-notes -- *.tar.gz SHA256SUMS
        env:
          GH_TOKEN: ${{ github.token }}
