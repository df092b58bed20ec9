"""Runs the commands of a step within its time."""

import subprocess
import time
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

from results import Results

HERE = Path(__file__).resolve().parent
HSCAN = HERE / "hscan"

GRACE_SECONDS = 5
"""How long a command has to end, once it is told to, before it is killed."""

Word = str | Path | float


class Stopped(Exception):
    """Ends a step. The message is its outcome."""


class NoGpu(Stopped):
    """Ends the whole run."""


class Output(Enum):
    SHOWN = auto()
    HIDDEN = auto()


@dataclass
class Finished:
    status: int
    output: str
    ms: float


@dataclass
class Options:
    """What the user chose. `main.py` describes each."""

    data: Path
    scale: float
    runs: int
    settings: list[str]
    sweeps: list[str]
    gpu_memory_limit: str | None

    def tuning(self) -> list[str]:
        """The user's flags for `hscan`."""
        flags = [f"--set={setting}" for setting in self.settings]
        if self.gpu_memory_limit:
            flags.append(f"--gpu-memory-limit={self.gpu_memory_limit}")
        return flags


@dataclass
class Job:
    """One run of a step."""

    step: str
    options: Options
    results: Results
    deadline: float
    """By `time.monotonic`."""
    failures: list[str] = field(default_factory=list)
    omissions: list[str] = field(default_factory=list)

    def execute(self, *words: Word, output: Output = Output.SHOWN) -> Finished:
        """Runs a command, and stops the step if its time ends first."""
        seconds = self.deadline - time.monotonic()
        if seconds < 0.01:
            raise Stopped("out of time")
        # `timeout` also ends the command's children, and does so even if this process is killed.
        limit = ["timeout", "-k", str(GRACE_SECONDS), f"{seconds + 0.01:.3f}"]
        lines, start = [], time.perf_counter()
        with subprocess.Popen(
            [*limit, *map(str, words)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        ) as process:
            assert process.stdout
            try:
                for line in process.stdout:
                    lines.append(line)
                    if output is Output.SHOWN:
                        self.results.say(line.rstrip())
                status = process.wait()
            finally:
                process.terminate()
        ms = (time.perf_counter() - start) * 1e3
        if status and time.monotonic() >= self.deadline:
            raise Stopped("out of time")
        return Finished(status, "".join(lines), ms)

    def check(self, what: str, finished: Finished) -> bool:
        """Whether the command succeeded. If not, the step goes on, and fails at its end."""
        if finished.status:
            self.failures.append(f"{what} ended with status {finished.status}")
        return finished.status == 0

    def bench(self, command: str, *words: Word) -> None:
        """Runs `hscan bench`, and keeps what it has measured however it ends."""
        report = self.results.inbox(self.step)
        try:
            finished = self.execute(HSCAN, "bench", command, *words, f"--json={report}")
            self.check(f"bench {command}", finished)
        finally:
            self.results.collect()
