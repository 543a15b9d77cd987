"""A message is four bytes of big-endian length, then a msgpack map with the version in `v`.

A connection carries one request, and at most one reply.
"""

from typing import TypeVar

import msgspec
from msgspec import Raw, Struct

from mirrord.control.messages import Request
from mirrord.errors import BadInput, Failure
from mirrord.model.codes import Code
from mirrord.model.outcome import Problem
from mirrord.text import readable

VERSION = 1
HEADER_BYTES = 4
# The largest real request, an `add` with every pattern and a long token, is under 80 KiB.
MAX_REQUEST = 128 * 1024

T = TypeVar("T")


class _Versioned(Struct):
    v: int


class _Reply(Struct):
    v: int
    result: Raw = Raw(b"\xc0")
    error: Problem | None = None
    exit_status: int = 0


def frame(message: object) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(HEADER_BYTES) + body


def request_length(header: bytes) -> int:
    length = int.from_bytes(header)
    if length > MAX_REQUEST:
        raise BadInput(Code.MESSAGE_TOO_LARGE, f"the request is over {MAX_REQUEST // 1024} KiB")
    return length


def decode_request(body: bytes) -> Request:
    return _decode(body, Request)  # type: ignore[arg-type]


def encode_result(result: object) -> bytes:
    return frame({"v": VERSION, "result": result})


def encode_failure(failure: Failure) -> bytes:
    return frame({"v": VERSION, "error": failure.problem, "exit_status": failure.exit_status})


def decode_reply(body: bytes, shape: type[T]) -> T:
    """Raises the failure that the reply carries."""
    reply = _decode(body, _Reply)
    if reply.error:
        failure = Failure(reply.error.code, reply.error.message, reply.error.hint)
        failure.exit_status = reply.exit_status
        raise failure
    return msgspec.msgpack.decode(reply.result, type=shape)


def _decode(body: bytes, shape: type[T]) -> T:
    try:
        version = msgspec.msgpack.decode(body, type=_Versioned).v
        if version != VERSION:
            raise Failure(
                Code.VERSION_MISMATCH,
                f"the other side speaks version {version} of the protocol, and this one {VERSION}",
                "Restart the daemon after an upgrade, and use the mirrorctl that came with it.",
            )
        return msgspec.msgpack.decode(body, type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        cause = readable(str(error))[:200]
        raise BadInput(Code.BAD_MESSAGE, f"the message cannot be read: {cause}") from None
