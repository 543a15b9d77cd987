"""A circuit breaker for logins, so that a bad shared credential fails a few logins, not thousands.

Mirrors share a breaker if they have the same named credential, host and jump host. Those whose
target has never accepted the credential share a second one, so that they cannot pause the others.
A breaker is in one of these states:

    cautious   One login at a time. This is the first state.
    trusting   Several logins may run at once. In the last two seconds a login has worked, or has
               failed for a cause other than the credential. Work on an SSH connection that has
               logged in already does not count as one.
    tripped    Two mirrors were refused, with no success in between. Attempts end at once with
               `credential_paused`, and only a trial login goes through now and then. The paused
               mirrors take turns at that.

A single refusal trips nothing, because some forges answer so for a repository that is missing.
Any successful login ends the tripped state. `note_login` in attempt_services.py then queues the
paused mirrors again. A new secret resets the breaker.
"""

import math
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import trio

from mirrord.daemon.engine.environment import CurrentSettings
from mirrord.errors import LOGIN_REFUSED, Failure
from mirrord.model.codes import Code
from mirrord.model.mirror import Mirror
from mirrord.model.outcome import Outcome, Problem
from mirrord.policy.net.url import parse_url
from mirrord.policy.retry import JITTER
from mirrord.transport.remote import Remote

# Far under the 30 failures at which GitLab bans an address.
MAX_LOGINS_AT_ONCE = 8
_TRUST_LASTS = 2.0
# A login that takes longer than this no longer blocks the others.
_SLOW_LOGIN = 5.0
# The errors that count as refusals. A failed token command would otherwise run for each mirror.
_COUNTED = (*LOGIN_REFUSED, Code.TOKEN_COMMAND_FAILED)


class _Turns:
    """Gives each paused mirror a time of its own to try again, so that each gets a trial login."""

    def __init__(self) -> None:
        self._by_mirror: dict[int, float] = {}
        self._last = -math.inf

    def wait_of(self, mirror_id: int, spacing: float, longest: float) -> float:
        """The seconds until the mirror's turn. It keeps a turn that has not come yet."""
        now = trio.current_time()
        if self._by_mirror.get(mirror_id, now) <= now:
            turn = max(now, self._last) + spacing
            if turn > now + longest:
                return longest
            self._by_mirror[mirror_id] = self._last = turn
        return self._by_mirror[mirror_id] - now


class LoginBreaker:
    def __init__(self) -> None:
        # Whether mirrors may be paused. True at first, since a pause outlasts a restart.
        self._may_have_paused = True
        # The mirrors that were refused since the last success, oldest first.
        self._refused: dict[int, Problem] = {}
        self._refused_at = -math.inf
        # As `_refused_at`, but only a mirror's first refusal counts.
        self._newly_refused_at = -math.inf
        self._trusting_until = -math.inf
        # By whether the mirrors were refused. Those that were must not delay those that may work.
        self._turns = defaultdict[bool, _Turns](_Turns)
        # The logins under way, each with the time from which it counts as slow.
        self._logins: dict[object, float] = {}
        self._login_ended = trio.Event()
        # Held by the task that has waited longest, so that the end of a login wakes no other.
        self._waiting = trio.Lock()

    async def acquire(
        self, login: object, mirror_id: int, asked_at: float, trial_interval: float
    ) -> None:
        """Wait for permission to log in. Raises `credential_paused` while the breaker is tripped.

        A person's request (`asked_at`) that is newer than the last refusal gets one trial login,
        however many mirrors it names.
        """
        async with self._waiting:
            await self._wait_for_turn(login, mirror_id, asked_at, trial_interval)

    async def _wait_for_turn(
        self, login: object, mirror_id: int, asked_at: float, trial_interval: float
    ) -> None:
        while True:
            now = trio.current_time()
            self._logins = {k: slow_at for k, slow_at in self._logins.items() if now < slow_at}
            # Mirrors that were refused before must not use up the trials of those that may work.
            last = self._refused_at if mirror_id in self._refused else self._newly_refused_at
            if self._is_tripped and asked_at < self._refused_at and now - last < trial_interval:
                cause = next(reversed(self._refused.values()))
                has_failed = cause.code == Code.TOKEN_COMMAND_FAILED
                what = "gives no token" if has_failed else "is refused"
                message = f"paused, since its shared credential {what}: {cause.message}"
                raise Failure(Code.CREDENTIAL_PAUSED, message, cause.hint_parts)
            if len(self._logins) < (MAX_LOGINS_AT_ONCE if self.is_trusting else 1):
                self._logins[login] = now + _SLOW_LOGIN
                return
            with trio.move_on_at(min(self._logins.values())):
                await self._login_ended.wait()

    def wait_for_trial(self, mirror_id: int, spacing: float, longest: float) -> float:
        """The seconds after which a mirror that has just been paused should try again."""
        return self._turns[mirror_id in self._refused].wait_of(mirror_id, spacing, longest)

    def release(self, login: object) -> None:
        self._logins.pop(login, None)
        self._login_ended.set()
        self._login_ended = trio.Event()

    def note_success(self) -> None:
        self._refused = {}
        self._turns.clear()
        self._trusting_until = trio.current_time() + _TRUST_LASTS

    def note_failure(self, mirror_id: int, problem: Problem, *, by_api: bool = False) -> None:
        """`by_api`: a forge's API has refused the token itself, and not only one call."""
        now = trio.current_time()
        if by_api or problem.code in _COUNTED:
            if mirror_id not in self._refused:
                self._newly_refused_at = now
            self._refused[mirror_id] = problem
            self._refused_at, self._trusting_until = now, -math.inf
            self._may_have_paused |= self._is_tripped
        elif not self._refused:
            # An outage is no reason to try the mirrors one at a time.
            self._trusting_until = now + _TRUST_LASTS

    def claim_paused(self) -> bool:
        claimed, self._may_have_paused = self._may_have_paused, False
        return claimed

    @property
    def is_trusting(self) -> bool:
        return trio.current_time() < self._trusting_until

    @property
    def _is_tripped(self) -> bool:
        return len(self._refused) > 1


class LoginPermit:
    """One mirror's permission to log in. Its holder reports how the login went."""

    def __init__(
        self,
        mirror_id: int,
        breaker: LoginBreaker,
        asked_at: float = -math.inf,
        trial_interval: float = math.inf,
    ) -> None:
        self._mirror_id = mirror_id
        self._breaker = breaker
        self._acquire = partial(breaker.acquire, self, mirror_id, asked_at, trial_interval)
        self._needs_turn = True

    async def wait_for_turn(self) -> None:
        """As `LoginBreaker.acquire`. It waits only once, and not after `release`."""
        if self._needs_turn:
            await self._acquire()
            self._needs_turn = False

    async def admit(self, remote: Remote) -> None:
        """Wait for a turn if the remote must log in, and otherwise leave the turn to the next.

        Over HTTPS each request is a login. Without a recent success, an SSH connection may be dead,
        and so may be all the others. If it turns out to be dead, the new login waits for a turn.
        """
        if remote.is_connected and not remote.stateless and self._breaker.is_trusting:
            self._breaker.release(self)
            self._needs_turn = True
            remote.before_login(self.wait_for_turn)
        else:
            await self.wait_for_turn()

    def release(self) -> None:
        self._needs_turn = False
        self._breaker.release(self)

    def note_success(self) -> None:
        self.release()
        self._breaker.note_success()

    def note_failure(self, problem: Problem | None) -> None:
        if problem:
            self._breaker.note_failure(self._mirror_id, problem)

    def note_outcome(self, outcome: Outcome, api_credential: str | None) -> None:
        """With an `api_credential`, the API's refusal is not of the mirror's own credential."""
        if problem := outcome.problem:
            by_api = outcome.credential_refused and problem.code == Code.API_DENIED
            by_api = by_api and not api_credential
            self._breaker.note_failure(self._mirror_id, problem, by_api=by_api)

    def claim_paused(self) -> bool:
        """After a success: whether the caller must queue the paused mirrors. True only once."""
        return self._breaker.claim_paused()


class LoginBreakers:
    def __init__(self, settings: CurrentSettings) -> None:
        self._settings = settings
        self._breakers: dict[tuple[str, str, str, bool], LoginBreaker] = {}

    @asynccontextmanager
    async def permit(
        self, mirror: Mirror, asked_at: float | None, *, expects_connection: bool = False
    ) -> AsyncIterator[LoginPermit]:
        """Wait for permission to log in, as in `LoginBreaker.acquire`.

        Whoever `expects_connection` need not wait behind others' logins, and must call `admit`.
        """
        breaker = self._breaker_of(mirror)
        # A little under the first retry's wait and the time between turns, so that each is a trial.
        trial_interval = self._settings().retry_base * (1 - 2 * JITTER)
        asked_at = -math.inf if asked_at is None else asked_at
        permit = LoginPermit(mirror.id, breaker, asked_at, trial_interval)
        if not (expects_connection and breaker.is_trusting):
            await permit.wait_for_turn()
        try:
            yield permit
        finally:
            permit.release()

    def wait_for_trial(self, mirror: Mirror) -> float:
        """As `LoginBreaker.wait_for_trial`. The turns are retry_base apart, up to retry_cap."""
        base, cap = self._settings().retry_base, self._settings().retry_cap
        return self._breaker_of(mirror).wait_for_trial(mirror.id, base, max(base, cap))

    def reset(self, credential: str) -> None:
        """Forget what is known about a credential, because it has a new secret."""
        self._breakers = {key: b for key, b in self._breakers.items() if key[0] != credential}

    def _breaker_of(self, mirror: Mirror) -> LoginBreaker:
        if not mirror.credential:
            return LoginBreaker()  # it has a secret of its own, so it shares its breaker with none
        host = parse_url(mirror.url).authority
        key = mirror.credential, host, mirror.options.jump, mirror.credential_worked
        return self._breakers.setdefault(key, LoginBreaker())
