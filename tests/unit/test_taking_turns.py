"""The line of the database's calls, and jobs that run a few at once."""

import threading

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from mirrord.store.serial_calls import SerialCalls
from mirrord.sync.concurrency import FewAtOnce
from tests.support.spies import counting


async def test_calls_that_wait_share_a_handover_and_each_returns_its_own_result_in_order(
    monkeypatch,
):
    calls, gate, ran, returned = SerialCalls(), threading.Event(), [], []
    handovers = counting(monkeypatch, trio.to_thread, "run_sync")

    async def call(number):
        try:
            returned.append(await calls.run(lambda: ran.append(number) or 60 // (number - 2)))
        except ZeroDivisionError:
            returned.append("error")

    async with trio.open_nursery() as nursery:
        nursery.start_soon(calls.run, gate.wait)
        for number in range(6):
            await wait_all_tasks_blocked()
            nursery.start_soon(call, number)
        await wait_all_tasks_blocked()
        nursery.cancel_scope.cancel()
        gate.set()
    assert (ran, returned) == ([0, 1, 2, 3, 4, 5], [-30, -60, "error", 60, 30, 20])
    assert len(handovers) == 2


async def test_a_thread_that_cannot_start_fails_one_call_and_not_the_line(monkeypatch):
    calls, ran = SerialCalls(), []

    async def no_thread(*_, **__):
        monkeypatch.undo()
        nursery.start_soon(calls.run, lambda: ran.append("second"))
        await wait_all_tasks_blocked()
        raise RuntimeError("can't start new thread")

    async with trio.open_nursery() as nursery:
        monkeypatch.setattr(trio.to_thread, "run_sync", no_thread)
        with pytest.raises(RuntimeError):
            await calls.run(lambda: ran.append("first"))
    assert ran == ["second"]


@pytest.mark.parametrize(
    ("seconds", "starts"), [(1, [0, 0, 1, 1, 2]), (1000, [0, 0, 10, 10, 20])], ids=["quick", "hung"]
)
async def test_a_job_keeps_its_turn_until_it_ends_or_is_slow(autojump_clock, seconds, starts):
    turns, began = FewAtOnce(2, patience=10), []

    async def job():
        began.append(trio.current_time())
        await trio.sleep(seconds)

    async with trio.open_nursery() as nursery:
        for _ in starts:
            nursery.start_soon(turns.run, job)
    assert (began, trio.current_time()) == (starts, starts[-1] + seconds)
