"""Draws the results of `race.py --json` as an SVG chart, with a panel for each folder."""

import json
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from suite import parser

# The colours suit colour-blind readers, and the shapes differ too.
STYLES = {
    "hscan": ("hybrid scan", "#D55E00", "o"),
    "df": ("DataFusion", "#56B4E9", "v"),
    "df-push": ("DataFusion with pushdown", "#0072B2", "^"),
    "duckdb": ("DuckDB", "#E69F00", "s"),
    "polars": ("Polars", "#009E73", "D"),
}


def main() -> None:
    options = parser(__doc__)
    options.add_argument("results", type=Path)
    options.add_argument("svg", type=Path)
    args = options.parse_args()
    cases = json.loads(args.results.read_text())["cases"]
    folders = list(dict.fromkeys(name.split("/")[0] for name in cases))
    queries = list(dict.fromkeys(name.split("/")[1] for name in cases))

    size = (max(8, 1.5 + 2.6 * len(folders)), 1.6 + 0.28 * len(queries))
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(1, len(folders), sharex=True, sharey=True, squeeze=False)[0]
    for folder, panel in zip(folders, panels, strict=True):
        for engine, (label, color, marker) in STYLES.items():
            timings = [cases.get(f"{folder}/{query}", {}).get(engine) for query in queries]
            times = [timing["ms"] if timing else float("nan") for timing in timings]
            layer = 3 if engine == "hscan" else 2
            panel.plot(times, queries, marker, color=color, label=label, ms=5, zorder=layer)
        panel.set(title=folder, xscale="log", ylim=(len(queries) - 0.5, -0.5))
        panel.set_xlabel("ms (less is better)")
        panel.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        panel.xaxis.set_minor_formatter(NullFormatter())
        panel.grid(color="#E5E5E5")
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=len(STYLES), frameon=False)
    # The same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "hscan", "svg.fonttype": "none"}):
        figure.savefig(args.svg, format="svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
