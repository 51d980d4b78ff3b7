"""What the threads of one process must take turns at."""

import threading

NUMBA_POOL = threading.Lock()  # with two callers at once, numba's default thread pool on macOS aborts the process
