"""Run an engine's worker once, in a process of its own."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping


def run_worker(module: str, orders: object, environment: Mapping[str, str]) -> subprocess.CompletedProcess[str]:
    """Its one argument is the orders, as JSON."""
    command = [sys.executable, "-P", "-m", module, json.dumps(orders)]
    return subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True, errors="replace")
