"""The processes that run a restore's jobs, and the ids of the programs that they start."""

import multiprocessing
import os
import signal
import time

import pytest

from mirrord import users
from mirrord.errors import Failure
from mirrord.model.codes import Code
from mirrord.restore import batch, git


def work(job):
    if job == "dies":
        os.kill(os.getpid(), signal.SIGKILL)
    if job == "fails":
        raise Failure(Code.RESTORE_FAILED, "no")
    if job == "hangs":
        time.sleep(600)
    return job, os.getpid()


def failed(job, problem):
    return job, problem.code


def test_a_process_serves_many_jobs_and_its_death_costs_only_one():
    results = dict(batch.run_all(work, failed, ["a", "fails", "b", "dies", "c"], 1))
    assert (results["fails"], results["dies"]) == (Code.RESTORE_FAILED, Code.INTERRUPTED)
    assert len({results["a"], results["b"], results["c"], os.getpid()}) == 3
    assert results["a"] == results["b"]


def test_no_process_outlasts_an_interrupted_batch():
    before = multiprocessing.active_children()
    results = batch.run_all(work, failed, ["hangs", "a"], 2)
    assert next(results)[0] == "a"
    results.close()
    assert multiprocessing.active_children() == before


def test_git_keeps_none_of_roots_ids(root):
    def ids(_):
        with users.acting_as(4001, 4002):
            status = git.run(None, ["-c", "alias.ids=!grep '^[UG]id' /proc/$PPID/status", "ids"])
            return status.split(), os.getresuid(), os.getresgid()

    [(of_git, *afterwards)] = batch.run_all(ids, failed, [None], 1)
    assert of_git == [b"Uid:", *[b"4001"] * 4, b"Gid:", *[b"4002"] * 4]
    assert afterwards == [(0, 4001, 0), (0, 4002, 0)]


def test_an_owner_whose_id_is_refused_leaves_no_group_to_the_next_job(root):
    def groups_afterwards(_):
        with pytest.raises(OSError, match="Invalid argument"), users.acting_as(-1, 4002):
            pass
        return os.getegid(), os.getgroups()

    results = batch.run_all(groups_afterwards, failed, [None], 1)
    assert list(results) == [(os.getegid(), os.getgroups())]
