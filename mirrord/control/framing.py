"""Encodes and decodes the socket's messages.

A message is four bytes of big-endian length, then a msgpack map with the version in `v`. A
connection carries one request, and at most one reply. Tallies may come before that, if the request
asks for them. msgpack turns bytes into plain values, and msgspec validates those against the types
in `messages`.

Any local user may send a request, so requests have tight limits. A reply grows with the number of
mirrors. It has only msgpack's own limits: no length beyond the message's, and a fixed depth.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import msgpack  # type: ignore[import-untyped]
import msgspec
from msgspec import Struct

from mirrord.control.messages import Request
from mirrord.errors import BadInput, ExpectedError, Failure
from mirrord.model.codes import Code
from mirrord.model.outcome import Problem
from mirrord.tally import Tally
from mirrord.text import readable

VERSION = 1
HEADER_BYTES = 4
# The largest real request, an `add` with every pattern and a long token, is under 80 KiB.
MAX_REQUEST = 128 * 1024
# Of one list or map in a request. msgpack allocates a list as soon as it reads the length.
MAX_ITEMS = 1024
# Of lists and maps in a request. The deepest real one is 4: request, changes, options, patterns.
MAX_DEPTH = 8
_RESTART = "Restart the daemon after an upgrade, and use the mirrorctl that came with it."
_TOO_DEEP = "its lists and maps are nested too deeply"

T = TypeVar("T")


class _Versioned(Struct):
    v: int


class _Reply(Struct):
    v: int
    result: Any = None
    error: Problem | None = None
    exit_status: int = 0
    tally: Tally | None = None


def frame(message: object) -> bytes:
    """Encode a message, with its length in front."""
    body: bytes = msgpack.packb(msgspec.to_builtins(message, builtin_types=(bytes,)))
    return len(body).to_bytes(HEADER_BYTES) + body


def request_length(header: bytes) -> int:
    """Return the length that a header announces. Raises BadInput if it is over the limit."""
    length = int.from_bytes(header)
    if length > MAX_REQUEST:
        raise BadInput(Code.MESSAGE_TOO_LARGE, f"the request is over {MAX_REQUEST // 1024} KiB")
    return length


def decode_request(body: bytes) -> Request:
    """Return the request in `body`. Raises a Failure if it is malformed or over a limit."""
    with _as_bad_message():
        message = msgpack.unpackb(
            body,
            max_str_len=MAX_REQUEST,
            max_bin_len=MAX_REQUEST,
            max_array_len=MAX_ITEMS,
            max_map_len=MAX_ITEMS,
            max_ext_len=0,
        )
        _check_depth(message)
        _check_version(message)
        return _validate(message, Request)  # type: ignore[arg-type]


def encode_result(result: object) -> bytes:
    return frame({"v": VERSION, "result": result})


def encode_tally(tally: Tally) -> bytes:
    return frame({"v": VERSION, "tally": tally})


def encode_failure(failure: ExpectedError) -> bytes:
    return frame({"v": VERSION, "error": failure.problem, "exit_status": failure.exit_status})


def decode_reply(body: bytes, shape: type[T]) -> T | Tally:
    """Return the reply's result as a `shape`, or a tally. Raises the Failure that it carries."""
    with _as_bad_message():
        message = msgpack.unpackb(body, max_ext_len=0)
        _check_version(message)
        reply = _validate(message, _Reply)
        if reply.error is None:
            return reply.tally or _validate(reply.result, shape)
    # A daemon of the same release understands every well-formed request.
    hint = reply.error.hint or (_RESTART if reply.error.code == Code.BAD_MESSAGE else "")
    failure = Failure(reply.error.code, reply.error.message, hint)
    failure.exit_status = reply.exit_status
    raise failure


def _validate(value: object, shape: type[T]) -> T:
    # Without `builtin_types`, msgspec would accept base64 text in place of bytes.
    return msgspec.convert(value, shape, builtin_types=(bytes,))


def _check_depth(message: object) -> None:
    """Enforce MAX_DEPTH. msgpack's own depth limit is far higher, and cannot be set."""
    level = [message]
    for _ in range(MAX_DEPTH):
        inner: list[object] = []
        for value in level:
            if isinstance(value, dict):
                inner += value.values()
            elif isinstance(value, list):
                inner += value
        level = inner
    if any(isinstance(value, dict | list) for value in level):
        raise ValueError(_TOO_DEEP)


def _check_version(message: object) -> None:
    version = _validate(message, _Versioned).v
    if version != VERSION:
        raise Failure(
            Code.VERSION_MISMATCH,
            f"the other side speaks version {version} of the protocol, and this one {VERSION}",
            _RESTART,
        )


@contextmanager
def _as_bad_message() -> Iterator[None]:
    try:
        yield
    except (ValueError, msgpack.UnpackException, msgspec.ValidationError) as error:
        # Some of msgpack's errors have no text.
        cause = _TOO_DEEP if isinstance(error, msgpack.StackError) else str(error)
        cause = readable(cause or "it is not msgpack")[:200]
        raise BadInput(Code.BAD_MESSAGE, f"the message cannot be read: {cause}") from None
