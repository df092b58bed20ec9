"""The steps, the most valuable first. Each one's docstring is its line in `run --help`."""

import math
import re
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from host import HERE, HSCAN, Job, NoGpu, Stopped, Word
from processes import installed_version, time_one_shots, time_peer
from workload import (
    AGGREGATES_FILE,
    FEW_GROUPS,
    FEW_GROUPS_IN_TPCH,
    PEERS,
    SELECTIVE,
    generate,
    generate_all,
    lineitem,
    whole_queries,
)
from writers import WRITERS

CACHE_PER_FILE_BYTE = 2.5
"""The device cache holds column chunks decompressed and indexed."""

SWEEPS = [
    "hybrid_scan.gpu_streams=4,16,32",
    "hybrid_scan.gpu_pass_bytes=32M,64M,256M,512M",
    "hybrid_scan.gpu_copy_bytes=1M,16M",
    "hybrid_scan.gpu_eager_percent=0,101",
    "hybrid_scan.gpu_min_bytes=64M,1G",
    "hybrid_scan.gpu_memory_limit=4G",
]
"""Values on either side of each default. The last is the limit that `scan` runs under."""

SWEEP_MEMORY = "32G"
"""Enough that the limit does not cut the passes which the sweep asks for."""

# These steps look at kernels and at layouts, which do not need all of the data.
KERNELS_SCALE, WRITERS_SCALE = 1, 3


def race(job: Job, command: str, engines: str, *words: Word) -> None:
    """Naming the engines makes a GPU that does not start an error."""
    flags = [f"--engines={engines}", f"--runs={job.options.runs}"]
    job.bench(command, *flags, *words, *job.options.tuning())


def race_selective(job: Job, *words: Word) -> None:
    race(job, "scan", "cpu,gpu,auto", f"--only={','.join(SELECTIVE)}", *words)


def memory_limit(job: Job, size: str) -> list[str]:
    """The flag for this much device memory, unless the user has chosen a limit."""
    return [] if job.options.gpu_memory_limit else [f"--gpu-memory-limit={size}"]


def cache_flags(job: Job, folder: Path) -> list[str]:
    """The flags for a device cache that holds all of the folder's `lineitem`."""
    size = lineitem(folder).stat().st_size
    gib = max(2, math.ceil(CACHE_PER_FILE_BYTE * size / 2**30))
    # The cache takes at most half of the limit.
    return [f"--set=hybrid_scan.gpu_cache_bytes={gib}G", *memory_limit(job, f"{2 * gib}G")]


def require_peer(job: Job, name: str) -> None:
    if not installed_version(job, name):
        raise Stopped("skipped: it is not installed, and has no wheel in gpu-check/wheels")


def doctor(job: Job) -> None:
    """every kernel against arrow-rs"""
    finished = job.execute(HSCAN, "doctor")
    if not re.search("^device ", finished.output, re.MULTILINE):
        raise NoGpu("failed: there is no GPU to check")
    job.check("doctor", finished)


def data(job: Job) -> None:
    """TPC-H with Snappy, and lineitem with zstd as Polars writes it"""
    for folder in generate_all(job):
        path = lineitem(folder)
        job.results.say(f"{path}: {path.stat().st_size / 1e6:.1f} MB")


def ceilings(job: Job) -> None:
    """pread, memcpy and pinned copies"""
    file = lineitem(generate(job, "arrow-rs"))
    job.bench("ceilings", file, f"--runs={job.options.runs}")


def scan(job: Job) -> None:
    """the selective queries on cpu, gpu and auto"""
    race_selective(job, *generate_all(job))


def cache(job: Job) -> None:
    """the same from the device cache"""
    # Each file has a process, and so the whole cache, to itself.
    for folder in generate_all(job):
        race_selective(job, folder, *cache_flags(job, folder))


def peer(job: Job) -> None:
    """the selective queries on this peer"""
    require_peer(job, job.step)
    time_peer(job, job.step, generate_all(job), SELECTIVE)


def aggregates(job: Job) -> None:
    """Q1, Q6 and the aggregates with few groups from the device cache, against the stock scan"""
    folder = generate(job, "arrow-rs")
    only = f"--only={','.join(FEW_GROUPS_IN_TPCH)}"
    of_tpch = [f"--scale={job.options.scale}", f"--data={folder}", only]
    race(job, "tpch", "stock,gpu", *of_tpch, *cache_flags(job, folder))
    others = [f"--queries={AGGREGATES_FILE}", f"--only={','.join(FEW_GROUPS)}"]
    race(job, "scan", "stock,gpu", folder, *others, *cache_flags(job, folder))


def tpch_peer(job: Job) -> None:
    """those aggregates and the 22 queries on this peer"""
    name = job.step.removeprefix("tpch-")
    require_peer(job, name)
    time_peer(job, name, [generate(job, "arrow-rs")], whole_queries(job.options.scale))


def sweep(job: Job) -> None:
    """q6, q19_scan and needle with other values of the GPU settings"""
    flags = [f"--sweep={axis}" for axis in job.options.sweeps or SWEEPS]
    flags += [] if job.options.sweeps else ["--vary=apart"]
    flags += ["--only=q6,q19_scan,needle", *memory_limit(job, SWEEP_MEMORY)]
    race(job, "scan", "gpu,auto", *flags, *generate_all(job))


def tpch(job: Job) -> None:
    """the 22 queries, with the answers of the stock scan as the expected ones"""
    flags = [f"--scale={job.options.scale}", f"--data={generate(job, 'arrow-rs')}"]
    race(job, "tpch", "stock,cpu,gpu,auto", *flags)


def sanitizer(job: Job) -> None:
    """doctor under memcheck, racecheck and synccheck"""
    if not shutil.which("compute-sanitizer"):
        raise Stopped("skipped: compute-sanitizer is not installed")
    for tool in ("memcheck", "racecheck", "synccheck"):
        words = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        job.check(tool, job.execute(*words, HSCAN, "doctor"))


def oneshot(job: Job) -> None:
    """each query of the scan suite as a whole process, on cpu and auto"""
    time_one_shots(job)


def wide(job: Job) -> None:
    """the wide queries on cpu, gpu and auto"""
    race(job, "scan", "cpu,gpu,auto", "--only=wide_*", *generate_all(job))


def kernels(job: Job) -> None:
    """each kernel's rate by device events"""
    scale = min(job.options.scale, KERNELS_SCALE)
    flags = [f"--scale={scale}", f"--runs={job.options.runs}"]
    job.bench("kernels", *flags, *job.options.tuning())


def writers(job: Job) -> None:
    """the selective queries on files that DuckDB, Polars and PyArrow write"""
    present = [writer for writer in WRITERS if installed_version(job, writer)]
    if not present:
        raise Stopped("skipped: none of them is installed")
    job.omissions += [f"{name} is not installed" for name in WRITERS if name not in present]
    source = generate(job, "arrow-rs", min(job.options.scale, WRITERS_SCALE))
    folders: list[Path] = []
    for writer in present:
        folder = source.with_name(f"by-{writer}")
        paths = [HERE / "writers.py", writer, lineitem(source), lineitem(folder)]
        if lineitem(folder).exists() or job.check(
            f"{writer}'s writer", job.execute(sys.executable, *map(str, paths))
        ):
            folders.append(folder)
    if folders:
        race_selective(job, *folders)
    for name in PEERS:
        if name in present:
            time_peer(job, name, folders, SELECTIVE)


@dataclass
class Step:
    run: Callable[[Job], None]
    seconds: int
    """About twice what it should take at scale 30 on 16 cores, with 3 timed runs."""


STEPS = {
    "doctor": Step(doctor, 40),
    "data": Step(data, 180),
    "ceilings": Step(ceilings, 60),
    "scan": Step(scan, 180),
    "cache": Step(cache, 120),
    "duckdb": Step(peer, 150),
    "polars": Step(peer, 150),
    "aggregates": Step(aggregates, 120),
    "tpch": Step(tpch, 360),
    "tpch-duckdb": Step(tpch_peer, 240),
    "tpch-polars": Step(tpch_peer, 360),
    "sweep": Step(sweep, 210),
    "sanitizer": Step(sanitizer, 120),
    "oneshot": Step(oneshot, 210),
    "wide": Step(wide, 180),
    "kernels": Step(kernels, 60),
    "writers": Step(writers, 120),
}

WITHOUT_DATA = ("doctor", "sanitizer", "kernels", "writers")
"""The steps that do not read what `data` writes."""
