"""Run an engine's worker once, in a process of its own."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping

from voxgate.support.children import Child


def run_worker(module: str, orders: object, environment: Mapping[str, str]) -> tuple[int, list[str]]:
    """Its one argument is the orders, as JSON. Returns its exit status, and the first and last lines of its stderr."""
    command = [sys.executable, "-P", "-m", module, json.dumps(orders)]
    child = Child(command, env={**os.environ, **environment}, stdout=subprocess.DEVNULL)
    child.wait()
    return child.process.returncode, child.output()
