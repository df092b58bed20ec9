"""Times hscan, DataFusion's own scan, DuckDB and Polars on the same files.

Each DIR/NAME.parquet and each folder DIR/NAME is a table. A cell is the median of the warm runs,
in ms, with planning; the ratio is the fastest peer's time over hscan's. Every engine must return
as many rows as hscan, and DataFusion the same values. Queries named wide_* have their own mean.

Tables are registered before the clock starts, so with --cold some footers have been read by then.
"""

import json
import os
import re
import statistics
import subprocess
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

from peer import UNSUPPORTED
from suite import Tables, evict, find_tables, parser, positive, read_queries

HERE = Path(__file__).parent
PUSHDOWN = {
    f"DATAFUSION_EXECUTION_PARQUET_{setting}_FILTERS": "true" for setting in ("PUSHDOWN", "REORDER")
}


@dataclass
class Engine:
    command: list[str]
    env: dict[str, str] = field(default_factory=dict)
    may_refuse: bool = False


@dataclass
class Timing:
    rows: int
    ms: float
    runs_ms: list[float]
    peak_rss_mib: float


def table_flags(tables: Tables) -> list[str]:
    return [f"--table={name}={path}" for name, path in tables.items()]


def run(engine: Engine, tables: Tables, sql: str, repeats: int) -> Timing | None:
    """One process that runs `sql` so many times."""
    command = engine.command + table_flags(tables) + ["-c", sql] * repeats
    env = os.environ | engine.env
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as process:
        assert process.stderr
        log = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if engine.may_refuse and process.returncode == UNSUPPORTED:
        return None
    lines = re.findall(r"(\d+) rows? in ([\d.]+) ms", log)
    if process.returncode or len(lines) != repeats:
        sys.exit(f"{' '.join(engine.command)} failed: {log.strip()[-300:]}")
    times = [float(ms) for _, ms in lines]
    return Timing(int(lines[-1][0]), times[-1], times, usage.ru_maxrss / 1024)


def measure(engine: Engine, tables: Tables, sql: str, runs: int, cold: bool) -> Timing | None:
    processes = []
    for _ in range(runs if cold else 1):
        if cold:
            evict(tables)
        if not (process := run(engine, tables, sql, 1 if cold else runs + 1)):
            return None
        processes.append(process)
    times = [ms for process in processes for ms in process.runs_ms][-runs:]
    peak = max(process.peak_rss_mib for process in processes)
    return Timing(processes[0].rows, statistics.median(times), times, peak)


def fingerprint(command: list[str], tables: Tables, sql: str) -> str:
    """Hashes a result in another process: a child's peak memory starts at its parent's size."""
    query = [*command, "--format=arrow", *table_flags(tables), "-c", sql]
    with subprocess.Popen(query, stdout=subprocess.PIPE) as source:
        hasher = [sys.executable, str(HERE / "fingerprint.py")]
        digest = subprocess.check_output(hasher, stdin=source.stdout, text=True)
    if source.returncode:
        sys.exit(f"{' '.join(command)} failed")
    return digest


def summarize(cases: dict[str, dict[str, Timing]]) -> list[float | None]:
    """Prints the last line, and returns the means of the selective and the wide queries."""
    best = {name: ratio(timings) for name, timings in cases.items()}
    stock = [min(t["df"].ms, t["df-push"].ms) / t["hscan"].ms for t in cases.values()]
    kinds = [[r for n, r in best.items() if ("/wide_" in n) == wide] for wide in (False, True)]
    means = [statistics.geometric_mean(ratios) if ratios else None for ratios in kinds]
    selective, wide = (f"{mean:.2f}x" if mean else "-" for mean in means)
    print(
        f"against the best peer: selective {selective}, wide {wide}, "
        f"worst {min(best.values()):.2f}x; against DataFusion's better setting: "
        f"{statistics.geometric_mean(stock):.2f}x, worst {min(stock):.2f}x"
    )
    return means


def ratio(timings: dict[str, Timing]) -> float:
    return min(t.ms for name, t in timings.items() if name != "hscan") / timings["hscan"].ms


def main() -> None:
    options = parser(__doc__)
    add = options.add_argument
    add("hscan")
    add("queries", type=Path)
    add("dirs", type=Path, nargs="+", metavar="DIR")
    add("--runs", type=positive, default=5)
    add("--device", default="cpu")
    add("--only", default="", metavar="REGEX", help="run the queries whose names match")
    add(
        "--need",
        type=float,
        nargs=2,
        default=(0, 0),
        metavar=("SELECTIVE", "WIDE"),
        help="exit 1 unless the geometric means against the best peer reach these",
    )
    add("--cold", action="store_true", help="give each run a new process and a cold page cache")
    add("--rss", action="store_true", help="print each engine's peak memory under its time")
    add("--json", type=Path, metavar="FILE", help="write every time and peak memory here")
    args = options.parse_args()

    hybrid, stock = [args.hscan, "--device", args.device], [args.hscan, "--engine", "builtin"]
    drain, peer = ["--format", "none", "--timing"], [sys.executable, str(HERE / "peer.py")]
    engines = {
        "hscan": Engine(hybrid + drain),
        "df": Engine(stock + drain),
        "df-push": Engine(stock + drain, PUSHDOWN),
        "duckdb": Engine([*peer, "duckdb"]),
        "polars": Engine([*peer, "polars"], may_refuse=True),
    }
    queries = read_queries(args.queries, args.only)
    cases: dict[str, dict[str, Timing]] = {}
    print(f"{'':32}" + "".join(f"{title:>10}" for title in ["rows", *engines, "ratio"]))
    for folder in args.dirs:
        tables = find_tables(folder)
        for query, sql in queries.items():
            name = f"{folder.name}/{query}"
            tried = {n: measure(e, tables, sql, args.runs, args.cold) for n, e in engines.items()}
            cases[name] = timings = {n: timing for n, timing in tried.items() if timing}
            rows = {engine: timing.rows for engine, timing in timings.items()}
            if len(set(rows.values())) > 1:
                sys.exit(f"{name}: the row counts differ: {rows}")
            if fingerprint(hybrid, tables, sql) != fingerprint(stock, tables, sql):
                sys.exit(f"{name}: hscan's values differ from DataFusion's")
            cells = "".join(f"{t.ms:10.1f}" if t else f"{'-':>10}" for t in tried.values())
            print(f"{name:32}{rows['hscan']:10}{cells}{ratio(timings):10.2f}", flush=True)
            if args.rss:
                peaks = (f"{t.peak_rss_mib:.0f}" if t else "-" for t in tried.values())
                print(f"{'  peak RSS, MiB':42}" + "".join(f"{peak:>10}" for peak in peaks))
            if args.json:
                report = {"device": args.device, "cold": args.cold, "cases": cases}
                args.json.write_text(json.dumps(report, indent=1, default=asdict) + "\n")
    means = summarize(cases)
    sys.exit(any(mean and mean < need for mean, need in zip(means, args.need, strict=True)))


if __name__ == "__main__":
    main()
