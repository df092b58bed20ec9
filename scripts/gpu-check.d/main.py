"""Checks hscan on this host's GPU, and measures it against the project's targets.

Results add to those already in FOLDER, and the summary at the end covers them all.
"""

import argparse
import os
import signal
import sys
import time
from pathlib import Path

from host import HERE, Job, NoGpu, Options, Stopped
from results import Results, latest
from steps import STEPS, WITHOUT_DATA
from suite import parser, positive
from summary import PASSED, summarize
from targets import SCALE

SECONDS = 560
"""With unpacking and the summary, a run then fits in a command of ten minutes."""

LEAST_SECONDS = 3
"""A step is not started with less time than this left."""


def step_names(text: str) -> list[str]:
    names = text.split(",")
    if text not in ("remaining", "none") and (unknown := set(names) - set(STEPS)):
        raise argparse.ArgumentTypeError(f"no step is named {', '.join(unknown)}")
    return names


def pair(text: str) -> str:
    key, _, value = text.partition("=")
    if not (key and value):
        raise argparse.ArgumentTypeError("it needs text on both sides of '='")
    return text


def parse_arguments() -> argparse.Namespace:
    options = parser(__doc__)
    options.prog = "run"
    options.epilog = "steps, with the seconds that each may take:\n" + "\n".join(
        f"  {name:12}{step.seconds:4}  {step.run.__doc__}" for name, step in STEPS.items()
    )
    add, env = options.add_argument, os.environ
    folder = env.get("OUT") or "results"
    add("folder", nargs="?", type=Path, default=folder, help="[$OUT, or results]")
    add(
        "--steps",
        type=step_names,
        default=list(STEPS),
        metavar="A,B",
        help="these, in this order; 'remaining' for those that have not passed; or 'none' [all]",
    )
    add("--seconds", type=positive, default=SECONDS, help=f"for the run [{SECONDS}]")
    add("--step-seconds", type=positive, help="for each step, in place of its own")
    scale, runs = env.get("SCALE") or SCALE, env.get("RUNS") or 3
    add("--scale", type=float, default=str(scale), help=f"[$SCALE, or {SCALE}]")
    add("--runs", type=positive, default=runs, help="timed runs [$RUNS, or 3]")
    data = env.get("DATA") or HERE / "data"
    add("--data", type=Path, default=data, help="[$DATA, or data in the bundle]")
    for flag, value, use in [
        ("--set", "KEY=VALUE", "a setting for hscan"),
        ("--sweep", "KEY=V1,V2", "sweeps every combination of these, not the usual values"),
    ]:
        add(flag, type=pair, action="append", default=[], metavar=value, help=use)
    add("--gpu-memory-limit", metavar="SIZE", help="for hscan, in every step")
    return options.parse_args()


def choose(names: list[str], results: Results) -> list[str]:
    if names == ["none"]:
        return []
    if names == ["remaining"]:
        ended = latest((record for record in results.read() if "outcome" in record), "step")
        passed = {record["step"] for record in ended if record["outcome"] == PASSED}
        names = [name for name in STEPS if name not in passed]
    # As a step of its own, writing the data does not use up the time of the first that reads it.
    for index, name in enumerate(names):
        if name not in WITHOUT_DATA:
            return list(dict.fromkeys([*names[:index], "data", *names[index:]]))
    return names


def run_step(job: Job) -> str:
    """Runs a step, and records and returns its outcome."""
    job.results.say(f"\n== {job.step}")
    # This stands if the process is killed.
    job.results.add(job.step, {"outcome": "interrupted"})
    start, outcome = time.monotonic(), "interrupted"
    try:
        STEPS[job.step].run(job)
        outcome = f"partly skipped: {'; '.join(job.omissions)}" if job.omissions else PASSED
    except Stopped as stop:
        outcome = str(stop)
        if isinstance(stop, NoGpu):
            raise
    finally:
        if job.failures:
            outcome = f"failed: {job.failures[0]}"
        seconds = time.monotonic() - start
        job.results.add(job.step, {"outcome": outcome, "seconds": seconds})
        job.results.say(f"== {job.step}: {outcome}")
    return outcome


def run_steps(args: argparse.Namespace, results: Results) -> bool:
    """Whether the chosen steps all ended with no failure, and in time."""
    options = Options(
        args.data.resolve(), args.scale, args.runs, args.set, args.sweep, args.gpu_memory_limit
    )
    end, is_well = time.monotonic() + args.seconds, True
    names = choose(args.steps, results)
    for index, name in enumerate(names):
        if end - time.monotonic() < LEAST_SECONDS:
            results.say(f"\nNo time is left for --steps {','.join(names[index:])}")
            return False
        deadline = time.monotonic() + (args.step_seconds or STEPS[name].seconds)
        outcome = run_step(Job(name, options, results, min(end, deadline)))
        is_well &= outcome.startswith((PASSED, "skipped", "partly skipped"))
    return is_well


def main() -> None:
    args = parse_arguments()
    results = Results(args.folder, args.scale)
    # Being told to end is like Ctrl-C: the command under way is stopped, and the summary follows.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        is_well = run_steps(args, results)
    except (NoGpu, KeyboardInterrupt):
        is_well = False
    summary = "\n".join(summarize(results.read(), args.scale))
    (args.folder / "summary.txt").write_text(summary + "\n")
    results.say(f"\n== summary of {args.folder}\n{summary}")
    sys.exit(0 if is_well else 1)


if __name__ == "__main__":
    main()
