"""numba's thread pool: which one is used, and how threads take turns at it."""

import os
import sys
import threading

from numba.core import config

if sys.platform == "darwin":
    # numba would load any OpenMP that it finds, such as Homebrew's. Beside torch's own, that aborts the process.
    os.environ.setdefault("NUMBA_THREADING_LAYER", "workqueue")
    config.reload_config()

NUMBA_POOL = threading.Lock()  # with two callers at once, the workqueue pool aborts the process
