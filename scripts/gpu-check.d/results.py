"""The folder of results: a log, and a journal with a line of JSON for each measurement.

The journal only grows, so a run adds to those before it, and the newest record of a thing counts.
Every record has its `step`, its `scale` and the `time` at which it was made.
"""

import json
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Record = dict[str, Any]

CONDITIONS = ("cores", "gpus", "emulated", "debug_build")
"""What a report of `hscan bench` says of the machine and the build."""


def conditions(report: Record) -> Record:
    return {name: report[name] for name in CONDITIONS}


def latest(records: Iterable[Record], *key: str) -> list[Record]:
    """The last record for each combination of the fields in `key`."""
    return list({tuple(map(record.get, key)): record for record in records}.values())


class Results:
    def __init__(self, folder: Path, scale: float) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.scale = folder, scale
        # A run that was killed has left its last report behind.
        self.collect()

    def say(self, text: str) -> None:
        print(text)
        with (self.folder / "log.txt").open("a") as log:
            print(text, file=log)

    def add(self, step: str, fields: Record) -> None:
        record = {"step": step, "scale": self.scale, "time": time.time(), **fields}
        if "data" in record:
            record["layout"] = Path(record["data"]).name
        with (self.folder / "results.jsonl").open("a") as journal:
            journal.write(json.dumps(record) + "\n")

    def inbox(self, step: str) -> Path:
        """Where `hscan bench` is to write its report, until `collect` takes it."""
        return self.folder / f"unread-{step}-sf{self.scale}.json"

    def collect(self) -> None:
        """Moves the results of the reports that are waiting into the journal."""
        for path in self.folder.glob("unread-*-sf*.json"):
            step, _, scale = path.stem.removeprefix("unread-").rpartition("-sf")
            report = json.loads(path.read_text())
            shared = conditions(report) | {
                "scale": float(scale),
                "time": path.stat().st_mtime,
                "settings": report.get("settings", {}),
                "gpu_memory_limit": report.get("gpu_memory_limit"),
            }
            for result in report["results"] + report.get("errors", []):
                self.add(step, shared | result)
            path.unlink()

    def read(self) -> list[Record]:
        """The records of this scale in all of the folder's journals, oldest first."""
        records = []
        for path in self.folder.glob("*.jsonl"):
            for number, line in enumerate(path.read_text().splitlines(), 1):
                try:
                    records.append(json.loads(line))
                except json.JSONDecodeError:
                    self.say(f"{path}: line {number} is damaged, and is left out")
        records = [record for record in records if record["scale"] == self.scale]
        return sorted(records, key=lambda record: record["time"])
