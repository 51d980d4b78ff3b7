"""Where tasks run: one after another on all of this machine's cores, or on a Dask cluster."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from queue import Empty, SimpleQueue
from typing import Any

from voxgate.comparison.tasks import Unheard, code_digest, run_elsewhere, run_here
from voxgate.errors import VoxgateError
from voxgate.support.terminal import log

Call = tuple[Any, ...]  # a task, and the arguments of its `run`
Runner = Callable[[Iterable[Call]], Iterator[tuple[Any, Any]]]  # yields each task with its result, in any order
_IN_FLIGHT = 256
_PATIENCE = 10  # seconds, for the scheduler to answer
_POLL_SECONDS = 1
_KILLS = Unheard("each Dask worker that took it died, perhaps for lack of memory")


def _here(calls: Iterable[Call]) -> Iterator[tuple[Any, Any]]:
    return ((call[0], run_here(*call)) for call in calls)


class _Cluster:
    def __init__(self, client: Any, address: str) -> None:
        self._client, self._address = client, address
        self._had_workers = True

    def _gone(self) -> VoxgateError:
        return VoxgateError(
            f"The Dask scheduler at {self._address} is gone. The finished clips are kept, "
            "so start it again and run the same command to resume."
        )

    def _look_for_workers(self) -> None:
        try:
            has_workers = bool(self._client.nthreads())
        except Exception as error:  # Dask has several for a connection that is closed
            raise self._gone() from error
        if self._had_workers and not has_workers:
            log.warning("Waiting for a worker to join the Dask scheduler at %s.", self._address)
        self._had_workers = has_workers

    def _finished(self, calls: Iterable[Call], at_once: int, attempt: int) -> Iterator[tuple[Call, Any]]:
        """Each call with its future, as they end."""
        waiting, running, ended = iter(calls), dict[Any, Call](), SimpleQueue[Any]()
        while True:
            for call in islice(waiting, at_once - len(running)):
                work = partial(run_elsewhere, code_digest(), *call)
                future = self._client.submit(work, key=f"{call[0].key}-{attempt}")
                running[future] = call
                future.add_done_callback(ended.put)
            if not running:
                return
            try:
                future = ended.get(timeout=_POLL_SECONDS)
            except Empty:
                self._look_for_workers()
            else:
                yield running.pop(future), future

    def _results(self, calls: Iterable[Call], at_once: int, attempt: int) -> Iterator[tuple[Call, Any]]:
        from distributed import KilledWorker

        for call, future in self._finished(calls, at_once, attempt):
            try:
                result = future.result()
            except KilledWorker:
                result = _KILLS
            yield call, result

    def run(self, calls: Iterable[Call]) -> Iterator[tuple[Any, Any]]:
        """Dask blames each task that a dying worker held, so those that it blames get a second attempt alone."""
        suspects = []
        try:
            for call, result in self._results(calls, _IN_FLIGHT, attempt=1):
                if result is _KILLS:
                    suspects.append(call)
                else:
                    yield call[0], result
            yield from ((call[0], result) for call, result in self._results(suspects, 1, attempt=2))
        except VoxgateError:
            raise
        except Exception:
            self._look_for_workers()  # which says so if the scheduler's loss is the cause
            raise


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
        client = Client(scheduler, timeout=_PATIENCE, set_as_default=False)
    except (OSError, ValueError) as error:
        raise VoxgateError(f"No Dask scheduler answers at {scheduler}: {error}.") from None
    with client:
        yield _Cluster(client, scheduler).run
