"""What a journal shows: the ceilings, the sweep's best, each step's outcome and each target."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from results import Record, conditions, latest
from steps import STEPS
from targets import Targets

PASSED = "passed"


def table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield ""
    for row in rows:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()


def machines(records: list[Record]) -> Iterator[str]:
    found = (conditions(record) for record in records if "cores" in record)
    yield from dict.fromkeys(
        f"{machine['cores']} cores, {', '.join(machine['gpus']) or 'no GPU'}"
        + ", a debug build" * machine["debug_build"]
        for machine in found
    )
    for peer in latest((r for r in records if "version" in r), "engine", "version"):
        yield f"{peer['engine']} {peer['version']}"


def ceilings(records: list[Record]) -> Iterator[str]:
    rates = defaultdict(list)
    measured = (record for record in records if "ceiling" in record)
    for record in latest(measured, "ceiling", "threads", "bytes"):
        # The emulator's copies are only this machine's memcpy.
        if "threads" in record or not record["emulated"]:
            rates[record["ceiling"]].append(record["gb_per_second"])
    if rates:
        best = (f"{name} {max(values):.1f}" for name, values in rates.items())
        yield f"Ceilings in GB/s: {', '.join(best)}"


def sweep(records: list[Record]) -> Iterator[str]:
    """For each query of the newest sweep, the first settings tried and the fastest."""
    swept = [r for r in records if r["step"] == "sweep" and "ms" in r]
    if not swept or swept[-1]["emulated"]:
        return
    races = defaultdict(list)
    for record in swept:
        if record["time"] == swept[-1]["time"] and not record["difference"]:
            races[record["layout"], record["query"], record["engine"]].append(record)
    rows = [["sweep", "first ms", "best ms", "with"]]
    for case, results in races.items():
        best = min(results, key=lambda record: record["ms"])
        changes = " ".join(f"{key}={value}" for key, value in best["sweep"].items())
        times = [f"{record['ms']:.1f}" for record in (results[0], best)]
        rows.append([" ".join(case), *times, changes or "no change"])
    yield from table(rows)


def summarize(records: list[Record], scale: float) -> Iterator[str]:
    yield "; ".join([f"Scale {scale:g}", *machines(records)])
    yield from ceilings(records)
    yield from sweep(records)

    ended = {record["step"]: record for record in records if "outcome" in record}
    rows, unpassed = [["step", "when", "seconds", "outcome"]], []
    for step in STEPS:
        if record := ended.get(step):
            when = time.strftime("%b %d %H:%M", time.localtime(record["time"]))
            seconds = f"{record['seconds']:.0f}" if "seconds" in record else "-"
            rows.append([step, when, seconds, record["outcome"]])
        else:
            rows.append([step, "-", "-", "not run"])
        if rows[-1][-1] != PASSED:
            unpassed.append(step)
    yield from table(rows)

    targets = list(Targets(records).rows())
    rows = [["target", "goal", "figure", "verdict"]]
    for row in targets:
        notes = f": {'; '.join(row.notes)}" if row.notes else ""
        rows.append([row.target, row.goal, row.figure, row.verdict + notes])
    yield from table(rows)

    yield ""
    if not unpassed and all(row.is_settled for row in targets):
        yield "Every step passed, and every target was met."
        return
    verdicts = Counter(
        "met against one peer" if row.verdict == "met" and not row.is_settled else row.verdict
        for row in targets
    )
    yield f"Targets: {', '.join(f'{n} {verdict}' for verdict, n in verdicts.items())}."
    if unpassed:
        yield f"Steps that have not passed in full: {','.join(unpassed)}"
