"""Restores several repositories at once, each in a process that can act as its owner."""

import fcntl
import gc
import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any, TypeVar

from mirrord import tally
from mirrord.errors import Failure
from mirrord.model.codes import Code
from mirrord.model.outcome import Problem

Job = TypeVar("Job")
Result = TypeVar("Result")

_PROCESSES = multiprocessing.get_context("fork")


def run_all(
    run: Callable[[Job], Result],
    failed: Callable[[Job, Problem], Result],
    jobs: Sequence[Job],
    at_once: int,
    while_waiting: Callable[[], None] = lambda: None,
) -> Iterator[Result]:
    """Yield the results as the jobs end. `failed` gives that of a job which has raised or died.

    `while_waiting` is called now and then while no job ends.
    """
    gc.freeze()  # a worker's collector would make it copy every page of this process's objects
    waiting = deque(range(len(jobs)))
    workers: list[_Worker] = []
    # By the pipe that its result comes through: each running job's number, and its worker.
    running: dict[Any, tuple[int, _Worker]] = {}

    def start_next(worker: _Worker | None) -> None:
        if worker is None:
            workers.append(worker := _Worker(lambda number: run(jobs[number])))
        running[worker.pipe] = waiting[0], worker
        worker.begin(waiting.popleft())

    try:
        while waiting or running:
            while waiting and len(running) < at_once:
                start_next(None)
            while not (ended := wait(list(running), tally.INTERVAL)):
                while_waiting()
            for ready in ended:
                number, worker = running.pop(ready)
                result = worker.result()
                if worker.pipe.closed:
                    workers.remove(worker)
                elif waiting:
                    start_next(worker)
                yield failed(jobs[number], result) if isinstance(result, Problem) else result
    finally:
        for worker in workers:
            worker.stop(is_busy=worker.pipe in running)
        for worker in workers:
            worker.join()


class _Worker:
    """A process that runs one job after another, since a fork costs as much as a small job."""

    def __init__(self, run: Callable[[int], object]) -> None:
        self.pipe, theirs = _PROCESSES.Pipe()
        with theirs:
            self._process = _PROCESSES.Process(target=_work, args=(run, theirs))
            self._process.start()

    def begin(self, number: int | None) -> None:
        with suppress(ConnectionError):  # it has died, which `result` reports
            self.pipe.send(number)

    def result(self) -> Any:
        """Closes the pipe if the process has died."""
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            self.join()
            return Problem(Code.INTERRUPTED, "its restore was stopped", "Run the command again.")

    def stop(self, *, is_busy: bool) -> None:
        self.begin(None)
        if is_busy:
            self._process.terminate()

    def join(self) -> None:
        self.pipe.close()
        self._process.join()


def _work(run: Callable[[int], object], pipe: Any) -> None:
    _end_with_parent()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        while (number := pipe.recv()) is not None:
            try:
                pipe.send(run(number))
            except Failure as failure:
                pipe.send(failure.problem)


def _end_with_parent() -> None:
    """Have the kernel end this process, by SIGIO, when the parent's end of their pipe closes.

    A thread could wait for that, but each change of the process's ids must interrupt all threads.
    """
    parent = multiprocessing.parent_process()
    assert parent
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)
    if not parent.is_alive():
        os._exit(1)
