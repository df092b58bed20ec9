"""The `hscan` command. It is outside `hybrid_scan` so that it starts without importing pyarrow."""

import importlib.machinery
import importlib.util
import signal
import sys


def main() -> int:
    package = importlib.util.find_spec("hybrid_scan")
    folders = package.submodule_search_locations if package else None
    spec = importlib.machinery.PathFinder.find_spec("hybrid_scan._native", folders or [])
    if spec is None:
        raise ModuleNotFoundError("hybrid_scan's native module is missing: install it again")
    native = importlib.util.module_from_spec(spec)
    assert spec.loader is not None
    spec.loader.exec_module(native)

    # Python's handler only makes a note for the interpreter, which will not run until the end.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    status: int = native.hscan(sys.argv)
    return status
