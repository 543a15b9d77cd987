import math
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest
import trio
import trio.testing

from mirrord.daemon.engine.login_breaker import (
    MAX_LOGINS_AT_ONCE,
    LoginBreaker,
    LoginBreakers,
    LoginPermit,
)
from mirrord.errors import CredentialRefused, Failure
from mirrord.model.codes import Code
from mirrord.model.outcome import Problem
from mirrord.sync.attempt import failed

REFUSED = Problem(Code.AUTH_FAILED, "bad token")
DOWN = Problem(Code.CONNECT_FAILED, "down")
TRIAL_INTERVAL = 50


async def may_log_in(breaker, mirror_id, asked_at=-math.inf):
    try:
        await breaker.acquire("login", mirror_id, asked_at, TRIAL_INTERVAL)
    except Failure as failure:
        assert failure.problem.code == "credential_paused"
        return False
    breaker.release("login")
    return True


async def logins_at_once(breaker):
    """How many of twenty logins may start, while none ends."""
    started = []

    async def log_in(mirror_id):
        await breaker.acquire(mirror_id, mirror_id, -math.inf, TRIAL_INTERVAL)
        started.append(mirror_id)

    async with trio.open_nursery() as nursery:
        for mirror_id in range(100, 120):
            nursery.start_soon(log_in, mirror_id)
        await trio.testing.wait_all_tasks_blocked()
        nursery.cancel_scope.cancel()
    for mirror_id in started:
        breaker.release(mirror_id)
    return len(started)


def tripped():
    breaker = LoginBreaker()
    breaker.note_failure(1, REFUSED)
    breaker.note_failure(2, REFUSED)
    return breaker


async def test_logins_go_one_at_a_time_unless_one_has_just_passed(mock_clock):
    breaker = LoginBreaker()
    assert await logins_at_once(breaker) == 1
    breaker.note_success()
    assert await logins_at_once(breaker) == MAX_LOGINS_AT_ONCE
    mock_clock.jump(3)
    assert await logins_at_once(breaker) == 1


def remote(is_connected, stateless=False):
    return SimpleNamespace(
        is_connected=is_connected, stateless=stateless, before_login=lambda wait: None
    )


@pytest.mark.parametrize(
    ("is_connected", "stateless", "is_trusting", "others"),
    [
        (True, False, True, MAX_LOGINS_AT_ONCE),
        (False, False, True, MAX_LOGINS_AT_ONCE - 1),
        (True, True, True, MAX_LOGINS_AT_ONCE - 1),
        (True, False, False, 0),
    ],
)
@pytest.mark.parametrize("has_waited", [False, True])
async def test_an_open_ssh_connection_is_no_login_if_one_has_just_passed(
    mock_clock, has_waited, is_connected, stateless, is_trusting, others
):
    breaker = LoginBreaker()
    if is_trusting:
        breaker.note_success()
    permit = LoginPermit(1, breaker)
    if has_waited:
        await permit.wait_for_turn()
    await permit.admit(remote(is_connected, stateless))
    assert await logins_at_once(breaker) == others


@pytest.mark.parametrize(("has_connection", "waited"), [(True, 0), (False, 5)])
async def test_only_a_mirror_that_must_log_in_waits_behind_slow_logins(
    autojump_clock, has_connection, waited
):
    breakers = LoginBreakers(lambda: SimpleNamespace(retry_base=60))
    options = SimpleNamespace(jump="")
    mirror = SimpleNamespace(
        id=1, credential="key", url="git@example.org:a", options=options, credential_worked=True
    )
    async with AsyncExitStack() as slow:
        async with breakers.permit(mirror, None) as first:
            first.note_success()
        for _ in range(MAX_LOGINS_AT_ONCE):
            await slow.enter_async_context(breakers.permit(mirror, None))
        async with breakers.permit(mirror, None, expects_connection=True) as permit:
            await permit.admit(remote(has_connection))
        assert trio.current_time() == waited


async def test_a_login_that_hangs_holds_up_the_next_for_five_seconds(autojump_clock):
    breaker = LoginBreaker()
    await breaker.acquire("hung", 1, -math.inf, TRIAL_INTERVAL)
    assert await may_log_in(breaker, 2)
    assert trio.current_time() == 5


@pytest.mark.parametrize(
    ("failures", "trips"),
    [
        ([(1, REFUSED), (1, REFUSED)], False),
        ([(1, DOWN), (2, DOWN)], False),
        ([(1, REFUSED), (2, DOWN), (3, REFUSED)], True),
    ],
)
async def test_only_the_refusals_of_two_mirrors_trip_it(mock_clock, failures, trips):
    breaker = LoginBreaker()
    for mirror_id, problem in failures:
        breaker.note_failure(mirror_id, problem)
    assert await may_log_in(breaker, 9) != trips


async def test_a_success_ends_the_pause(mock_clock):
    breaker = tripped()
    breaker.note_success()
    assert await may_log_in(breaker, 9)


async def test_a_tripped_breaker_allows_one_trial_in_each_interval(mock_clock):
    breaker = tripped()
    mock_clock.jump(TRIAL_INTERVAL - 1)
    assert not await may_log_in(breaker, 3)
    mock_clock.jump(1)
    assert await may_log_in(breaker, 3)
    breaker.note_failure(3, REFUSED)
    assert not await may_log_in(breaker, 4)


async def test_a_mirror_that_keeps_being_refused_does_not_use_up_the_trial(mock_clock):
    breaker = tripped()
    mock_clock.jump(TRIAL_INTERVAL)
    breaker.note_failure(1, REFUSED)
    assert (await may_log_in(breaker, 2), await may_log_in(breaker, 3)) == (False, True)


async def test_one_request_by_a_person_gets_one_trial(mock_clock):
    breaker = tripped()
    mock_clock.jump(1)
    asked_at = trio.current_time()
    assert await may_log_in(breaker, 3, asked_at)
    mock_clock.jump(1)
    breaker.note_failure(3, REFUSED)
    assert not await may_log_in(breaker, 4, asked_at)


async def test_a_refused_token_for_the_api_alone_pauses_no_mirror():
    breaker, refusal = LoginBreaker(), failed(CredentialRefused(Code.API_DENIED, "HTTP 401"))
    for mirror_id in (1, 2):
        LoginPermit(mirror_id, breaker).note_outcome(refusal, "api")
    await breaker.acquire(login := object(), 3, -math.inf, 60)
    breaker.release(login)
    for mirror_id in (1, 2):
        LoginPermit(mirror_id, breaker).note_outcome(refusal, None)
    with pytest.raises(Failure, match="paused"):
        await breaker.acquire(login, 3, -math.inf, 60)
