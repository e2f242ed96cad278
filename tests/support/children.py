"""Runs Python in a new process, for what depends on the state of a whole one."""

import os
import subprocess
import sys


def run(*arguments, folder=None, **variables):
    """The finished process. It inherits no FEWBITS_ variable."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("FEWBITS_")}
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment | variables,
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=300,
    )


def run_python(script, **options):
    """What the script prints. It must succeed."""
    done = run("-c", script, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout
