"""Turns the ways in which targets say no into failures with a code and a hint."""

import re
import time
from email.utils import parsedate_to_datetime

from mirrord.errors import (
    ConnectionLost,
    CredentialRefused,
    Failure,
    GatewayTrouble,
    LengthRequired,
    TooLarge,
)
from mirrord.gitwire.reader import TargetError
from mirrord.model.codes import Code

_DENIED = re.compile(
    r"read.only|denied|not allowed|permission|write access|(un|not )authori[sz]ed", re.I
)
_ABSENT = re.compile(
    r"not found|could not be found|cannot find repo|not appear to be a git repo|not exist"
    r"|push to create is not enabled",
    re.I,
)
# GitLab gives one answer for a token that is "incorrect, expired, or improperly scoped".
_EXPIRED = re.compile(r"^(?!.*incorrect).*expired", re.I)
_GITOLITES_NO = "DENIED by fallthru"
# 500 is GitHub's answer to a push that is too large; 524 is Cloudflare's gateway timeout.
_GATEWAY = (408, 500, 502, 504, 524)
_CREATE_IT = "Check the URL. The repository must exist, and this credential must be able to see it."


class DeniedOrAbsent(Failure):
    """gitolite says the same of a repository that is missing and of one that is closed."""


class AccessDenied(CredentialRefused):
    """The target knows the credential, and does not let it do this."""

    def __init__(self, cause: str, said: str, hint: str) -> None:
        super().__init__(Code.ACCESS_DENIED, cause, hint)
        self.said = said


class LfsExpired(Failure):
    """A link or a login that may only need to be asked for again."""


class LfsBatchRejected(Failure):
    """Status 404 or 422 for a whole batch, which is also how giftless says that it has none of
    the objects to be downloaded.
    """


class LfsRefused(Failure):
    """About one object; the others can go on."""


def from_http(status: int, words: str, retry_after: str) -> Failure:
    said = f"HTTP {status}: {words}" if words else f"HTTP {status}"
    wait = _seconds(retry_after)
    if status == 429 or (status == 403 and wait):
        return Failure(
            Code.RATE_LIMITED, f"the target asks us to slow down ({said})", retry_after=wait
        )
    if status in (401, 403) and _EXPIRED.search(words):
        return CredentialRefused(
            Code.TOKEN_EXPIRED,
            f"the token has expired ({said})",
            "Make a new one on the target, then run `mirrorctl set <id> --token-file FILE`.",
        )
    if status == 401:
        return CredentialRefused(
            Code.AUTH_FAILED,
            f"the target refused the user name or token ({said})",
            "It may have expired or been revoked. Give a valid one: "
            "`mirrorctl set <id> --username USER --token-file FILE`.",
        )
    if status == 403 and "push to create" not in words.lower():
        return AccessDenied(
            f"the target does not let this token push ({said})",
            said,
            "Give the token write access to the repository.",
        )
    if status in (403, 404, 410):
        return Failure(
            Code.TARGET_NOT_FOUND, f"the target has no such repository ({said})", _CREATE_IT
        )
    if status == 413:
        return TooLarge(said)
    code = Code.TARGET_UNAVAILABLE if status >= 500 else Code.TARGET_ERROR
    kind = LengthRequired if status == 411 else GatewayTrouble if status in _GATEWAY else Failure
    return (Failure if wait else kind)(code, f"the target answered {said}", retry_after=wait)


def from_lfs(status: int, words: str, retry_after: str, *, batch: bool) -> Failure:
    said, wait = f"status {status}: {words}" if words else f"status {status}", _seconds(retry_after)
    if batch and status in (404, 405, 410, 501):
        return no_lfs(said, LfsBatchRejected if status == 404 else Failure)
    # 507 and 509 are for a quota that is used up.
    if wait or status in (408, 429) or (status >= 500 and status not in (507, 509)):
        return Failure(Code.TARGET_UNAVAILABLE, f"the LFS server answered {said}", retry_after=wait)
    for_batch = LfsBatchRejected if status == 422 else Failure
    kind = LfsExpired if status in (401, 403) else for_batch if batch else LfsRefused
    return kind(Code.LFS_REFUSED, f"the target refuses it ({said})")


def no_lfs(said: str, kind: type[Failure] = Failure) -> Failure:
    return kind(Code.LFS_UNSUPPORTED, f"the target has no Git LFS ({said})")


def from_ssh(words: str) -> Failure:
    """The command ended before it listed any refs, and `words` is what it wrote to stderr."""
    if not words:
        return ConnectionLost("it closed without a word")
    if _GITOLITES_NO in words:
        return DeniedOrAbsent(Code.ACCESS_DENIED, words)
    if _ABSENT.search(words):
        return absent(words)
    if _DENIED.search(words):
        return _read_only(words)
    return TargetError(words)


def settled(doubt: DeniedOrAbsent, *, readable: bool) -> Failure:
    return (_read_only if readable else absent)(doubt.problem.message)


def absent(words: str) -> Failure:
    return Failure(Code.TARGET_NOT_FOUND, f"the target has no such repository: {words}", _CREATE_IT)


def _read_only(words: str) -> Failure:
    return AccessDenied(
        f"the target does not let the deploy key push: {words}",
        words,
        "Give the key write access to the repository; `mirrorctl show <id>` prints it.",
    )


def about_reading(failure: Failure) -> Failure:
    """Rewords a failure of upload-pack, since the others here take it that a push was refused."""
    if isinstance(failure, TargetError):
        words, failure = failure.words, from_ssh(failure.words)
        if isinstance(failure, TargetError):
            return unreadable(words)
    if isinstance(failure, DeniedOrAbsent):
        return absent(failure.problem.message)
    return unreadable(failure.said) if isinstance(failure, AccessDenied) else failure


def unreadable(said: str) -> Failure:
    return AccessDenied(
        f"the target does not let this credential read ({said})",
        said,
        "Give it read and write access to the repository.",
    )


def bars_reading(failure: Failure) -> bool:
    """Whether this, from upload-pack, means a target that takes pushes and serves no fetches."""
    lasting = (
        Code.ACCESS_DENIED,
        Code.TARGET_NOT_FOUND,
        Code.TARGET_ERROR,
        Code.BAD_RESPONSE,
        Code.REDIRECTED,
    )
    return failure.problem.code in lasting


def _seconds(retry_after: str) -> float:
    try:
        if retry_after.strip().isdecimal():
            return float(retry_after)
        return max(0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    except (ValueError, OverflowError):
        return 0
