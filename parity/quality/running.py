"""Where tasks run: one after another on all of this machine's cores, or on a Dask cluster."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

from voxgate.errors import VoxgateError
from voxgate.parity.quality.tasks import code_digest, run_elsewhere

Call = tuple[Any, ...]  # a task, and the arguments of its `run`
Runner = Callable[[Iterable[Call]], Iterator[tuple[Any, Any]]]  # yields each task with its result, in any order
_IN_FLIGHT = 256


def _here(calls: Iterable[Call]) -> Iterator[tuple[Any, Any]]:
    return ((task, task.run(*arguments)) for task, *arguments in calls)


def _on_cluster(client: Any, calls: Iterable[Call]) -> Iterator[tuple[Any, Any]]:
    from distributed import as_completed

    waiting, tasks, running = iter(calls), dict[Any, Any](), as_completed(loop=client.loop)
    while True:
        for call in islice(waiting, _IN_FLIGHT - len(tasks)):
            future = client.submit(partial(run_elsewhere, code_digest(), *call), key=call[0].key)
            tasks[future] = call[0]
            running.add(future)
        if not tasks:
            return
        future = next(running)
        yield tasks.pop(future), future.result()


@contextmanager
def runner(scheduler: str | None) -> Iterator[Runner]:
    if not scheduler:
        yield _here
        return
    try:
        from distributed import Client
    except ImportError:
        raise VoxgateError("--scheduler needs Dask. Install it with: pip install distributed") from None
    try:
        client = Client(scheduler, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise VoxgateError(f"No Dask scheduler answers at {scheduler}: {error}.") from None
    with client:
        yield partial(_on_cluster, client)
