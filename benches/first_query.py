"""Times the first query of a new process, from opening its one table to the last batch.

hscan's time is that of its whole process. A peer's leaves out starting Python and its imports.
"""

import re
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

from suite import find_tables, parser, positive, read_queries, timed

PEER = """
import sys, time, pathlib, duckdb, polars, pyarrow, peer
start = time.perf_counter()
getattr(peer, "with_" + sys.argv[1])({sys.argv[2]: pathlib.Path(sys.argv[3])})(sys.argv[4])
print((time.perf_counter() - start) * 1000)
"""


def time_ours(hscan: str, engine: str, name: str, table: Path, sql: str) -> float:
    flags = [f"--engine={engine}", "--device=cpu", "--format=none", f"--table={name}={table}"]
    return timed(lambda: subprocess.check_call([hscan, *flags, "-c", sql]))[1]


def time_peer(engine: str, name: str, table: Path, sql: str) -> float:
    command = [sys.executable, "-c", PEER, engine, name, str(table.resolve()), sql]
    return float(subprocess.check_output(command, cwd=Path(__file__).parent))


def main() -> None:
    options = parser(__doc__)
    options.add_argument("hscan")
    options.add_argument("queries", type=Path)
    options.add_argument("dir", type=Path, metavar="DIR")
    options.add_argument("--runs", type=positive, default=3)
    args = options.parse_args()
    engines = {
        "hscan": partial(time_ours, args.hscan, "hybrid"),
        "df": partial(time_ours, args.hscan, "builtin"),
        "duckdb": partial(time_peer, "duckdb"),
        "polars": partial(time_peer, "polars"),
    }
    tables, ratios = find_tables(args.dir), []
    print(f"{'':20}" + "".join(f"{title:>10}" for title in [*engines, "ratio"]))
    for query, sql in read_queries(args.queries, "").items():
        name = re.findall(r"FROM (\w+)", sql)[0]
        ours, *others = (
            statistics.median(run(name, tables[name], sql) for _ in range(args.runs))
            for run in engines.values()
        )
        ratios.append(min(others) / ours)
        cells = "".join(f"{ms:10.1f}" for ms in [ours, *others])
        print(f"{query:20}{cells}{ratios[-1]:10.2f}", flush=True)
    print(
        f"against the best peer: {statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x"
    )


if __name__ == "__main__":
    main()
