name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    # Twice what a run with empty caches takes on two cores.
    timeout-minutes: 60
    # The tests boot Debian's own kernel package.
    container:
      image: rust:1-bookworm
      options: --init --device /dev/kvm --cap-add SYS_PTRACE --security-opt seccomp=unconfined
    steps:
      - uses: actions/checkout@v4
        with:
          # The tests build an earlier release from the history.
          fetch-depth: 0
      - run: git config --global --add safe.directory "$PWD"
      - run: rustup component add clippy rustfmt
      - id: rust
        run: echo "version=$(rustc --version | cut -d ' ' -f 2)" >>"$GITHUB_OUTPUT"
      - name: Cache the lab host's QEMU
        uses: actions/cache@v4
        with:
          path: target/lab/qemu
          key: qemu-${{ hashFiles('integration-tests/build-qemu') }}
      - name: Cache Cargo's downloads and builds
        uses: actions/cache@v4
        with:
          path: |
            /usr/local/cargo/registry
            target/debug
            target/embedded
            target/lab/releases
            target/release
          key: cargo-${{ steps.rust.outputs.version }}-${{ hashFiles('Cargo.lock', 'Cargo.toml') }}
      - run: .ci/run
