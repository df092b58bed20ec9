# Builds the wheels, tries each in a clean environment, and keeps them as artifacts. It publishes nothing.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    name: ${{ matrix.name }}
    strategy:
      fail-fast: false
      matrix:
        include:
          # maturin tags a Linux wheel by the glibc that it needs, so these build on an old one.
          - name: manylinux-x86_64
            runner: ubuntu-24.04
            container: quay.io/pypa/manylinux_2_28_x86_64
          - name: manylinux-aarch64
            runner: ubuntu-24.04-arm
            container: quay.io/pypa/manylinux_2_28_aarch64
          - name: macos-arm64
            runner: macos-15
          - name: macos-x86_64
            runner: macos-15-intel
    runs-on: ${{ matrix.runner }}
    container: ${{ matrix.container }}
    timeout-minutes: 180
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - if: ${{ !matrix.container }}
        uses: actions/setup-python@v6
        with:
          python-version: "3.12"

      - name: Install rustup
        if: ${{ matrix.container }}
        run: |
          curl --proto '=https' -sSf https://sh.rustup.rs | sh -s -- -y --default-toolchain none
          echo "$HOME/.cargo/bin" >>"$GITHUB_PATH"

      - name: Install Rust and maturin
        run: |
          rustup toolchain install stable --profile minimal
          rustup default stable
          python3.12 -m venv "$RUNNER_TEMP/build"
          "$RUNNER_TEMP/build/bin/pip" install "$(grep ^maturin== python/requirements-dev.txt)"
          echo "$RUNNER_TEMP/build/bin" >>"$GITHUB_PATH"

      - name: Build
        run: maturin build --release --locked --strip --manifest-path python/Cargo.toml --out dist

      - name: Try the wheel
        run: |
          python3.12 -m venv "$RUNNER_TEMP/clean"
          "$RUNNER_TEMP/clean/bin/pip" install dist/*.whl
          cd "$RUNNER_TEMP"
          clean/bin/python -c "import hybrid_scan"
          clean/bin/hscan bench data --scale 0.01 data
          clean/bin/hscan -c "SELECT count(*) FROM 'data/orders.parquet' WHERE o_totalprice > 0" | grep 15000

      - uses: actions/upload-artifact@v5
        with:
          name: wheel-${{ matrix.name }}
          path: dist/*.whl
          if-no-files-found: error
