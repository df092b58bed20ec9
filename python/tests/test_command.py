"""The `hscan` command that the wheel installs."""

import os
import signal
import subprocess
import sysconfig
from pathlib import Path

HSCAN = str(Path(sysconfig.get_path("scripts")) / "hscan")


def hscan(*arguments: str, **environment: str) -> subprocess.CompletedProcess[str]:
    command, env = [HSCAN, *arguments], os.environ | environment
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=90)


def test_a_query_needs_no_other_package(file: Path) -> None:
    query = ["--table", f"t={file}", "--format", "csv", "-c", "SELECT count(*) AS n FROM t"]
    ran = hscan(*query, PYTHONPROFILEIMPORTTIME="1")
    assert (ran.returncode, ran.stdout.split()) == (0, ["n", "4000"])
    imported = {line.split("|")[-1].strip() for line in ran.stderr.splitlines()}
    assert "_hscan" in imported
    assert not imported & {"pyarrow", "numpy", "hybrid_scan"}


def test_failures_are_statuses() -> None:
    failed, misused = hscan("-c", "SELECT * FROM absent"), hscan("--nonsense")
    assert (failed.returncode, misused.returncode) == (1, 2)
    assert "absent" in failed.stderr
    assert "Traceback" not in failed.stderr + misused.stderr


def test_ctrl_c_ends_it() -> None:
    endless = "SELECT max(value % 7) FROM range(1000000000000000)"
    with subprocess.Popen(
        [HSCAN, "--format", "csv", "-c", "SELECT 1 AS started", "-c", endless],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A test run in the background inherits the signal as ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            assert process.stdout is not None
            assert process.stdout.readline() == "started\n"
            process.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" not in process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode in (-signal.SIGINT, 128 + signal.SIGINT)
