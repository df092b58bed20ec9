"""Judges the records of a journal against the project's targets."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import product
from statistics import geometric_mean

from results import Record, latest
from workload import FEW_GROUPS, FEW_GROUPS_IN_TPCH, LAYOUTS, PEERS, QUERIES, SELECTIVE, TPCH

SCALE = 30
OVER_PEERS, CACHED_OVER_PEERS = 4, 10
GB_PER_SECOND = {"arrow-rs": 40, "polars": 15}
CACHED_GB_PER_SECOND = 200
AUTO_OVER_CPU = 1.05
TPCH_OVER_PEERS, CACHED_AGGREGATES_OVER_PEERS = 3, 15

CACHED_STEPS = ("cache", "aggregates")
"""These choose a cache size and a memory limit for themselves."""
SCAN_PEER_STEPS = {peer: peer for peer in PEERS}
TPCH_PEER_STEPS = {peer: f"tpch-{peer}" for peer in PEERS}

Case = tuple[str, str]
"""A layout and a query."""


@dataclass
class Row:
    target: str
    goal: str
    figure: str = "-"
    verdict: str = "not measured"
    notes: list[str] = field(default_factory=list)
    is_settled: bool = False
    """It was met, and nothing that is missing could change that."""

    def judge(self, figure: str, is_met: bool, used: list[Record]) -> None:
        """Gives the verdict, unless the records that the figure comes from cannot bear one."""
        if any(record.get("difference") for record in used):
            self.verdict = "missed"
            self.notes.append("an answer was wrong")
        elif any(record.get("emulated") for record in used):
            self.notes.append("the device was the emulator")
        elif any(record.get("debug_build") for record in used):
            self.notes.append("hscan was a debug build")
        elif used[0]["scale"] != SCALE:
            self.figure = figure
            self.notes.append(f"at scale {used[0]['scale']:g}, not {SCALE}")
        else:
            self.figure, self.is_settled = figure, is_met
            self.verdict = "met" if is_met else "missed"
        settings = {
            f"{key}={value}"
            for record in used
            for key, value in record.get("settings", {}).items()
            if record["step"] not in CACHED_STEPS or key != "hybrid_scan.gpu_cache_bytes"
        }
        if any(r.get("gpu_memory_limit") for r in used if r["step"] not in CACHED_STEPS):
            settings.add("--gpu-memory-limit")
        if settings:
            self.notes.append(f"with {', '.join(sorted(settings))}")

    def withhold(self, why: str) -> None:
        self.verdict, self.is_settled = "not measured", False
        self.notes.append(why)


class Targets:
    def __init__(self, records: list[Record]) -> None:
        self.records = records
        self.outcomes = {r["step"]: r["outcome"] for r in records if "outcome" in r}

    def times(self, engine: str, *steps: str) -> dict[Case, Record]:
        """An engine's newest results. A query that has failed since has none."""
        own = (r for r in self.records if r.get("engine") == engine or "error" in r)
        newest = latest((r for r in own if r["step"] in steps), "layout", "query")
        return {(r["layout"], r["query"]): r for r in newest if "ms" in r}

    def why(self, *steps: str) -> str:
        """What became of the steps that should have given a figure."""
        outcomes = {step: self.outcomes.get(step, "not run") for step in steps}
        causes = [f"{step} {how.partition(':')[0]}" for step, how in outcomes.items()]
        return ", ".join(causes)

    def over_peers(
        self,
        row: Row,
        step: str,
        engine: str,
        cases: list[Case],
        peer_steps: dict[str, str],
        goal: int,
    ) -> Row:
        """The geometric mean, over the cases, of the faster peer's time over ours."""
        ours = self.times(engine, step)
        peers = {peer: self.times(peer, peer_step) for peer, peer_step in peer_steps.items()}
        if not any(case in ours for case in cases):
            row.withhold(self.why(step))
            return row
        rivals = {
            case: [times[case] for times in peers.values() if case in times]
            for case in cases
            if case in ours
        }
        rivals = {case: records for case, records in rivals.items() if records}
        if not rivals:
            row.withhold(self.why(*peer_steps.values()))
            return row
        ratios = {
            case: min(record["ms"] for record in records) / ours[case]["ms"]
            for case, records in rivals.items()
        }
        mean, worst = geometric_mean(ratios.values()), min(ratios, key=lambda case: ratios[case])
        row.judge(f"{mean:.2f}x", mean >= goal, [ours[case] for case in rivals])
        if row.figure != "-":
            row.notes.append(f"worst is {worst[1]} at {ratios[worst]:.2f}x")
        for peer, times in peers.items():
            if absent := sum(case not in times for case in rivals):
                other = next(name for key, name in PEERS.items() if key != peer)
                share = "" if absent == len(rivals) else f" on {absent} queries"
                row.notes.append(f"against {other} only{share}")
                row.is_settled = False
        if len(rivals) < len(cases):
            row.withhold(f"only {len(rivals)} of {len(cases)} queries")
        for case, records in rivals.items():
            if any(record["rows"] != ours[case]["rows"] for record in records):
                row.withhold(f"a peer's {case[1]} has another number of rows")
        return row

    def rate(self, row: Row, step: str, case: Case, goal: int) -> Row:
        """The bytes that the uncached run scans, over the time that `step` took."""
        timed, uncached = (self.times("gpu", name).get(case) for name in (step, "scan"))
        if timed and uncached:
            rate = uncached["bytes_scanned"] / timed["ms"] / 1e6
            row.judge(f"{rate:.1f} GB/s", rate >= goal, [timed, uncached])
        else:
            row.withhold(self.why("scan" if timed else step))
        return row

    def from_cache(self, row: Row, step: str, cases: Iterable[Case]) -> Row:
        """Withholds the verdict of a row if its queries did not use the cache."""
        cached = self.times("gpu", step)
        counts = [cached[case]["counts"] for case in cases if case in cached]
        if counts and not any(count.get("gpu_cache_hits") for count in counts):
            row.withhold("the cache had no hits")
        elif read := sum(count.get("bytes_scanned", 0) for count in counts):
            row.notes.append(f"{read / 1e6:.1f} MB still came from the file")
        return row

    def whole_queries(self) -> Iterator[Row]:
        goal, cases = TPCH_OVER_PEERS, list(product(["arrow-rs"], TPCH))
        row = Row("TPC-H, auto, over peers", f">= {goal}x")
        self.over_peers(row, "tpch", "auto", cases, TPCH_PEER_STEPS, goal)
        if any(r["counts"].get("gpu_cache_hits") for r in self.times("auto", "tpch").values()):
            row.withhold("the device cache was on")
        yield row

        goal = CACHED_AGGREGATES_OVER_PEERS
        cases = list(product(["arrow-rs"], [*FEW_GROUPS_IN_TPCH, *FEW_GROUPS]))
        row = Row("cached aggregates, gpu, over peers", f">= {goal}x")
        self.over_peers(row, "aggregates", "gpu", cases, TPCH_PEER_STEPS, goal)
        yield self.from_cache(row, "aggregates", cases)

    def auto_over_cpu(self, what: str, cases: list[Case], *steps: str) -> Row:
        """The worst ratio of `auto`'s time to `cpu`'s."""
        row = Row(f"auto's time over cpu's, {what}", f"<= {AUTO_OVER_CPU}x")
        auto, cpu = (self.times(engine, *steps) for engine in ("auto", "cpu"))
        both = [case for case in cases if case in auto and case in cpu]
        if not both:
            row.withhold(self.why(*steps))
            return row
        ratios = {case: auto[case]["ms"] / cpu[case]["ms"] for case in both}
        slow = [case for case in both if ratios[case] > AUTO_OVER_CPU]
        layout, query = worst = max(both, key=lambda case: ratios[case])
        row.judge(f"{ratios[worst]:.3f}x", not slow, [auto[case] for case in both])
        if row.figure != "-":
            row.notes.append(f"worst is {query} on {LAYOUTS[layout]}")
            if slow:
                clear = sum(min(auto[c]["runs_ms"]) > max(cpu[c]["runs_ms"]) for c in slow)
                row.notes.append(f"{len(slow)} over, {clear} of them slower in every run")
        if len(both) < len(cases):
            partial = f"only {len(both)} of {len(cases)} queries"
            # One slow query is a miss, whatever the others would have shown.
            (row.notes.append if slow else row.withhold)(partial)
        return row

    def rows(self) -> Iterator[Row]:
        for layout, codec in LAYOUTS.items():
            row = Row(f"selective, auto, over peers, {codec}", f">= {OVER_PEERS}x")
            cases = list(product([layout], SELECTIVE))
            yield self.over_peers(row, "scan", "auto", cases, SCAN_PEER_STEPS, OVER_PEERS)
        for layout, query in product(LAYOUTS, ("q6", "q19_scan")):
            goal = GB_PER_SECOND[layout]
            row = Row(f"{query}, gpu, {LAYOUTS[layout]}", f">= {goal} GB/s")
            yield self.rate(row, "scan", (layout, query), goal)
        for layout, codec in LAYOUTS.items():
            goal = CACHED_OVER_PEERS
            row = Row(f"cached selective, gpu, over peers, {codec}", f">= {goal}x")
            cases = list(product([layout], SELECTIVE))
            self.over_peers(row, "cache", "gpu", cases, SCAN_PEER_STEPS, goal)
            yield self.from_cache(row, "cache", cases)
        for layout, codec in LAYOUTS.items():
            goal, case = CACHED_GB_PER_SECOND, (layout, "q6")
            row = Row(f"cached q6, gpu, {codec}", f">= {goal} GB/s")
            yield self.from_cache(self.rate(row, "cache", case, goal), "cache", [case])
        yield from self.whole_queries()
        suite = list(product(LAYOUTS, QUERIES))
        yield self.auto_over_cpu("scan suite", suite, "scan", "wide")
        yield self.auto_over_cpu("TPC-H", list(product(["arrow-rs"], TPCH)), "tpch")
        yield self.auto_over_cpu("one-shot", suite, "oneshot")
