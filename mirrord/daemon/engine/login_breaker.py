"""Keeps mirrors that share a credential from failing their logins by the thousand.

They have one door for each host. It lets one login through at a time until one has passed, and
then a few. Two refusals in a row shut it, and from then on only a probe goes through.
"""

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from mirrord.errors import LOGIN_REFUSED, Failure
from mirrord.model.codes import Code
from mirrord.model.mirror import Mirror
from mirrord.model.outcome import Problem
from mirrord.policy.net.url import parse_url

# Far under the 30 failures at which GitLab bans an address.
_WIDE = 8
# A login that passed says little about the next one after this long.
_TRUSTED_FOR = 2.0
# A slow login must not hold up the others.
_SLOW = 5.0


class LoginBreaker:
    def __init__(self) -> None:
        # Whether mirrors may be waiting to hear that the credential works; so also after a start.
        self._owes_news = True
        self._refused: dict[int, Problem] = {}
        self._refused_at = -math.inf
        # Of a mirror that had not been refused before.
        self._newly_refused_at = -math.inf
        self._wide_until = -math.inf
        self._inside: dict[object, float] = {}
        self._changed = trio.Event()

    async def enter(
        self, permit: object, mirror_id: int, asked_at: float, probe_interval: float
    ) -> None:
        """`asked_at` is when a person asked, which earns one probe for all that they asked for."""
        while True:
            now = trio.current_time()
            self._inside = {v: at for v, at in self._inside.items() if now - at < _SLOW}
            # Targets that keep refusing must not use up the probes of those that might pass.
            last = self._refused_at if mirror_id in self._refused else self._newly_refused_at
            if self._is_shut and asked_at < self._refused_at and now - last < probe_interval:
                refusal = next(reversed(self._refused.values()))
                raise Failure(
                    Code.CREDENTIAL_PAUSED,
                    f"paused, since its shared credential is refused: {refusal.message}",
                    refusal.hint,
                )
            if len(self._inside) < (_WIDE if now < self._wide_until else 1):
                self._inside[permit] = now
                return
            with trio.move_on_at(min(self._inside.values()) + _SLOW):
                await self._changed.wait()

    def leave(self, permit: object) -> None:
        self._inside.pop(permit, None)
        self._changed.set()
        self._changed = trio.Event()

    def passed(self, *, resumes_others: bool) -> bool:
        """Whether the caller must resume the paused mirrors."""
        owed, self._refused = self._owes_news and resumes_others, {}
        self._owes_news &= not resumes_others
        self._wide_until = trio.current_time() + _TRUSTED_FOR
        return owed

    def failed(self, mirror_id: int, problem: Problem) -> None:
        if problem.code in LOGIN_REFUSED:
            # One alone may be about that repository, on a forge that answers so for a missing one.
            if mirror_id not in self._refused:
                self._newly_refused_at = trio.current_time()
            self._refused[mirror_id] = problem
            self._refused_at, self._wide_until = trio.current_time(), -math.inf
            self._owes_news |= self._is_shut
        elif not self._refused:
            self._wide_until = trio.current_time() + _TRUSTED_FOR

    @property
    def _is_shut(self) -> bool:
        return len(self._refused) > 1


class LoginPermit:
    def __init__(self, mirror_id: int, breaker: LoginBreaker | None) -> None:
        self._mirror_id = mirror_id
        self._breaker = breaker

    def passed(self, *, resumes_others: bool) -> bool:
        """Whether the caller must resume the paused mirrors. A mere look leaves that to a sync."""
        if self._breaker is None:
            return False
        self._breaker.leave(self)
        return self._breaker.passed(resumes_others=resumes_others)

    def failed(self, problem: Problem | None) -> None:
        if self._breaker and problem:
            self._breaker.failed(self._mirror_id, problem)


class LoginBreakers:
    def __init__(self) -> None:
        self._breakers: dict[tuple[str, str, bool], LoginBreaker] = {}

    @asynccontextmanager
    async def permit(
        self, mirror: Mirror, asked_at: float | None, probe_interval: float
    ) -> AsyncIterator[LoginPermit]:
        """Raises a Failure if the mirror is paused."""
        if mirror.credential is None:
            yield LoginPermit(mirror.id, None)
            return
        # Targets that have never let it in must not shut out those that do.
        key = mirror.credential, parse_url(mirror.url).authority, mirror.credential_worked
        breaker = self._breakers.setdefault(key, LoginBreaker())
        permit = LoginPermit(mirror.id, breaker)
        await breaker.enter(
            permit, mirror.id, -math.inf if asked_at is None else asked_at, probe_interval
        )
        try:
            yield permit
        finally:
            breaker.leave(permit)

    def forget(self, credential: str) -> None:
        self._breakers = {
            key: breaker for key, breaker in self._breakers.items() if key[0] != credential
        }
