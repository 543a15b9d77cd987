"""Turns the ways in which targets say no into failures with a code and a hint."""

import re
import time
from email.utils import parsedate_to_datetime

from mirrord.errors import ConnectionLost, CredentialRefused, Failure

_DENIED = re.compile(r"read.only|denied|not allowed|permission|write access|unauthori[sz]ed", re.I)
_ABSENT = re.compile(r"not found|could not be found|not appear to be a git repo|not exist", re.I)
_CREATE_IT = "Check the URL. The repository must exist, and this credential must be able to see it."


def from_http(status: int, words: str, retry_after: str) -> Failure:
    said = f"HTTP {status}: {words}" if words else f"HTTP {status}"
    wait = _seconds(retry_after)
    if status == 429 or (status == 403 and wait):
        return Failure(
            "rate_limited", f"the target asks us to slow down ({said})", retry_after=wait
        )
    if status == 401:
        return CredentialRefused(
            "auth_failed",
            f"the target refused the user name or token ({said})",
            "Give a valid one: `mirrorctl set <id> --username USER --token-file FILE`.",
        )
    if status == 403:
        return CredentialRefused(
            "access_denied",
            f"the target does not let this token push ({said})",
            "Give the token write access to the repository.",
        )
    if status in (404, 410):
        return Failure(
            "target_not_found", f"the target has no such repository ({said})", _CREATE_IT
        )
    if status == 413:
        return Failure(
            "push_too_large",
            f"the push is too large for the target ({said})",
            "Raise the limit on request size on the target, or on its proxy.",
        )
    code = "target_unavailable" if status >= 500 else "target_error"
    return Failure(code, f"the target answered {said}", retry_after=wait)


def from_ssh(words: str) -> Failure:
    """The command ended before it listed any refs, and `words` is what it wrote to stderr."""
    if not words:
        return ConnectionLost("it closed without a word")
    if _ABSENT.search(words):
        return Failure(
            "target_not_found", f"the target has no such repository: {words}", _CREATE_IT
        )
    if _DENIED.search(words):
        return CredentialRefused(
            "access_denied",
            f"the target does not let the deploy key push: {words}",
            "Give the key write access to the repository; `mirrorctl show <id>` prints it.",
        )
    return Failure("target_error", f"the target says: {words}")


def bars_reading(failure: Failure) -> bool:
    """Whether this, from upload-pack, means a target that takes pushes and serves no fetches."""
    lasting = ("access_denied", "target_not_found", "target_error", "bad_response", "redirected")
    return failure.problem.code in lasting


def _seconds(retry_after: str) -> float:
    try:
        if retry_after.strip().isdecimal():
            return float(retry_after)
        return max(0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    except (ValueError, OverflowError):
        return 0
