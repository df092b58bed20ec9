"""Tests that need a process of their own."""

import os
import subprocess
import sys


def run_python(code: str, *arguments: object, **environment: str) -> str:
    command, env = [sys.executable, "-c", code, *map(str, arguments)], os.environ | environment
    ran = subprocess.run(
        command, env=env, check=True, stdout=subprocess.PIPE, text=True, timeout=90
    )
    return ran.stdout
