"""Draws the results of races as an SVG chart.

By default it shows each engine's time in one result of `race.py --json`, with a panel for each
folder. With --ratios it shows a bar for each query, the best peer's time over hscan's, with a panel
for each result. Such a result is the table that a race prints, and its file name is the title.
"""

import json
import re
import statistics
from pathlib import Path
from xml.sax.saxutils import escape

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


# Sizes in the chart of ratios, in pixels.
PANEL_WIDTH, LABEL_WIDTH, LONGEST_BAR, TOP, ROW_HEIGHT = 400, 130, 200, 56, 16


def draw_times(results: Path, svg: Path) -> None:
    cases = json.loads(results.read_text())["cases"]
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
        figure.savefig(svg, format="svg", metadata={"Date": None})


def read_ratios(result: Path) -> dict[str, float]:
    """The last column of a race's table. Names keep their folder only if there are several."""
    row = r"^(\S+?)/(\S+) +\d+(?: +(?:[\d.]+|-))+ +([\d.]+) *$"
    rows = re.findall(row, result.read_text(), flags=re.MULTILINE)
    if not rows:
        raise SystemExit(f"{result} has no table from a race")
    several = len({folder for folder, _, _ in rows}) > 1
    return {f"{folder}/{name}" if several else name: float(ratio) for folder, name, ratio in rows}


def ratio_panel(title: str, ratios: dict[str, float], left: int, scale: float) -> list[str]:
    """SVG elements whose bars start at x = 0, and are `scale` long at a ratio of 1."""
    mean = statistics.geometric_mean(ratios.values())
    parts = [
        f'<g transform="translate({left + LABEL_WIDTH} {TOP})">',
        f'<text y="-12" font-weight="bold">{escape(title)}: geometric mean {mean:.2f}x</text>',
    ]
    for nth, (name, ratio) in enumerate(ratios.items()):
        y, width = nth * ROW_HEIGHT, round(ratio * scale)
        color = STYLES["hscan"][1] if ratio >= 1 else "#999"
        parts.append(
            f'<text x="-6" y="{y + 10}" text-anchor="end">{escape(name)}</text>'
            f'<rect y="{y}" width="{width}" height="12" fill="{color}"/>'
            f'<text x="{max(width, scale) + 4:.0f}" y="{y + 10}">{ratio:.2f}</text>'
        )
    even = f"M{scale:.0f} -4v{len(ratios) * ROW_HEIGHT + 4}"
    return [*parts, f'<path d="{even}" stroke="#000" stroke-dasharray="3"/>', "</g>"]


def draw_ratios(results: list[Path], svg: Path) -> None:
    """Writes the SVG directly, which takes a fraction of the bytes that matplotlib would."""
    panels = [read_ratios(result) for result in results]
    scale = LONGEST_BAR / max(1, *(max(ratios.values()) for ratios in panels))
    width = PANEL_WIDTH * len(panels)
    height = TOP + ROW_HEIGHT * max(map(len, panels)) + 8
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    caption = "The best peer's time over ours (more is better; the line is 1x)"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        f'<text x="{width // 2}" y="18" text-anchor="middle">{caption}</text>',
    ]
    for nth, (result, ratios) in enumerate(zip(results, panels, strict=True)):
        parts += ratio_panel(result.stem, ratios, nth * PANEL_WIDTH, scale)
    svg.write_text("\n".join([*parts, "</svg>\n"]))


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--ratios", action="store_true", help="draw a bar for each query")
    options.add_argument("results", type=Path, nargs="+")
    options.add_argument("svg", type=Path)
    args = options.parse_args()
    if args.ratios:
        draw_ratios(args.results, args.svg)
    elif len(args.results) == 1:
        draw_times(args.results[0], args.svg)
    else:
        options.error("only --ratios takes several results")


if __name__ == "__main__":
    main()
