"""Times queries in processes of their own: the peers, and `hscan` from its start to its exit."""

import importlib
import importlib.metadata
import os
import re
import statistics
import sys
from pathlib import Path

from host import HERE, HSCAN, Job, Output, Stopped
from peer import UNSUPPORTED
from results import Record, conditions
from suite import find_tables
from workload import QUERIES, generate_all, lineitem

WHEELS, SITE = HERE / "wheels", HERE / "site"


def installed_version(job: Job, package: str) -> str | None:
    """The version of a Python package, once any wheels that came along are installed."""
    wheels = sorted(WHEELS.glob("*.whl"))
    if wheels and str(SITE) not in sys.path:
        pip = "-m pip install --quiet --no-index --no-deps --no-compile --upgrade"
        words = [sys.executable, *pip.split(), f"--target={SITE}"]
        job.check("pip", job.execute(*words, *wheels))
        sys.path.insert(0, str(SITE))
        importlib.invalidate_caches()
        paths = filter(None, [str(SITE), os.environ.get("PYTHONPATH")])
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def add_times(job: Job, record: Record, times: list[float]) -> None:
    ms = statistics.median(times)
    job.results.add(job.step, record | {"ms": ms, "runs_ms": times})
    layout, label = Path(record["data"]).name, " (emu)" * record.get("emulated", False)
    line = f"{layout:10}{record['query']:16}{record['engine']:8}{ms:10.1f} ms"
    job.results.say(line + label)


def time_peer(job: Job, peer: str, folders: list[Path], queries: dict[str, str]) -> None:
    """Times queries as `benches/race.py` does: warm, with planning."""
    version = installed_version(job, peer)
    for folder in folders:
        tables = [f"--table={name}={path}" for name, path in find_tables(folder).items()]
        for query, sql in queries.items():
            repeats = ["-c", sql] * (1 + job.options.runs)
            words = [sys.executable, str(HERE / "peer.py"), peer, *tables, *repeats]
            finished = job.execute(*words, output=Output.HIDDEN)
            if finished.status:
                job.results.say(finished.output)
            if finished.status == UNSUPPORTED:
                job.omissions.append(f"{peer} refuses {query} on {folder.name}")
            elif job.check(f"{peer} on {query}", finished):
                _, *timed = re.findall(r"(\d+) rows in ([\d.]+) ms", finished.output)
                record = {"data": str(folder), "query": query, "engine": peer}
                details = {"version": version, "rows": int(timed[0][0])}
                add_times(job, record | details, [float(ms) for _, ms in timed])


def time_one_shots(job: Job) -> None:
    """Times a new `hscan` for each run of each query, with `cpu` and `auto` in turn."""
    folders = generate_all(job)
    # With no working GPU, `auto` would equal `cpu` and prove nothing. This also has the driver
    # compile the kernels, as it has for any user but the first.
    job.bench("scan", folders[0], "--only=key_lookup", "--engines=gpu", "--runs=1")
    if job.failures:
        raise Stopped("failed: the GPU cannot run a query")
    machine = conditions([record for record in job.results.read() if "cores" in record][-1])
    settings = dict(setting.split("=", 1) for setting in job.options.settings)
    for folder in folders:
        table = f"--table=lineitem={lineitem(folder)}"
        words = [str(HSCAN), table, "--format=none", *job.options.tuning()]
        for query, sql in QUERIES.items():
            times: dict[str, list[float]] = {"cpu": [], "auto": []}
            # The first round brings the columns into the page cache, and is left out.
            for device in [*times] * (1 + job.options.runs):
                flags = [f"--device={device}", "-c", sql]
                finished = job.execute(*words, *flags, output=Output.HIDDEN)
                if not job.check(f"{query} on {device}", finished):
                    job.results.say(finished.output)
                    break
                times[device].append(finished.ms)
            else:
                for device, all_ms in times.items():
                    record = {"data": str(folder), "query": query, "engine": device}
                    add_times(job, machine | record | {"settings": settings}, all_ms[1:])
