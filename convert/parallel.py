"""Work on all cores without holding more than a few slices."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")
MAX_THREADS = 32  # each holds about 25 MB


def in_order(work: Callable[[Job], Result], jobs: Iterable[Job]) -> Generator[tuple[Job, Result], None, None]:
    threads = min(os.cpu_count() or 1, MAX_THREADS)
    pending: deque[tuple[Job, Future[Result]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for job in jobs:
            pending.append((job, pool.submit(work, job)))
            if len(pending) > threads + 6:
                done, future = pending.popleft()
                yield done, future.result()
        for done, future in pending:
            yield done, future.result()
