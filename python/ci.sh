#!/usr/bin/env bash
# Builds a debug wheel, installs it in a clean environment, and lints and tests it there.
# After `cargo test --all-features`, only PyO3 and this module are left to compile.
set -euo pipefail
cd "$(dirname "$0")"
root=$(cd .. && pwd)

# Prints each dependency with its features.
features() {
    cargo tree --locked --prefix none --format '{p} {f}' "$@" | sed 's/ (\*)$//' | sort -u
}
tests=$(features -p datafusion-hybrid-scan --all-features)
wheel=$(features -p hybrid-scan-python --features ci)
differing=$(comm -23 <(echo "$tests") <(echo "$wheel"))
if [[ -n $differing ]]; then
    echo "warning: the wheel compiles these again; update the ci feature in Cargo.toml:" >&2
    echo "$differing" >&2
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
python3 -m venv "$work/venv"
export PATH="$work/venv/bin:$PATH"
pip install --quiet --no-compile -r requirements-dev.txt

maturin build --locked --profile dev --features ci --compatibility linux --out "$work/wheels"
pip install --quiet "$work"/wheels/*.whl

ruff check .
ruff format --check .
mypy --strict package/hybrid_scan package/_hscan examples tests bench.py bench_lake.py loopback.py

HSCAN_TEST_EMULATOR=$(../tests/emulator/build)
export HSCAN_TEST_EMULATOR

# The package's sources stay behind, so only the wheel can be imported.
cp -r tests examples bench.py loopback.py pyproject.toml "$work"
cd "$work"
pytest "$@"
# Those that were skipped for want of a GPU.
"$root/scripts/emulate" pytest tests/test_delta.py tests/test_iceberg.py -k gpu
