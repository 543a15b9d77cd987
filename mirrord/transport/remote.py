"""What a sync needs from a target, whichever way it is reached."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Protocol

from mirrord.errors import Failure
from mirrord.gitwire.advertisement import Advertisement
from mirrord.gitwire.lfs import Operation
from mirrord.gitwire.push import ReportReader
from mirrord.model.body import Body, Pointer
from mirrord.model.codes import Code

# Well under the 10 commands that OpenSSH allows on a connection.
UPLOADS_AT_ONCE = 4
# Sends one LFS object. It gets a function that gives the content, anew for each try.
Upload = Callable[[Callable[[], Body]], Awaitable[None]]


class LfsServer(Protocol):
    """Several uploads may run at once."""

    async def wanted(self, pointers: Sequence[Pointer]) -> dict[Pointer, Upload | str]:
        """For uploading: how to send each object that the target asks for, or why it will not
        take it. That an object is not asked for is no proof that the target has it.
        """

    async def held(self, pointers: Sequence[Pointer]) -> set[Pointer]:
        """For downloading: the objects that the target offers. None of them is fetched."""

    async def aclose(self) -> None: ...


class Remote(Protocol):
    """One target under one credential. It connects when needed, and serves one task at a time."""

    # The SSH host key that the target proved.
    host_key: str | None
    # Whether a push can go out without an advertisement before it.
    stateless: bool

    async def is_public(self) -> bool | None:
        """Whether the target can be read with no credential; None if there is no way to ask."""

    async def check_exists(self) -> None:
        """Raises target_not_found for a missing target, and never creates it.

        A target that does not let the credential read raises access_denied.
        """

    async def advertise(self) -> Advertisement:
        """Some servers create a missing repository when they are asked for this."""

    async def push(self, request: Body, report: ReportReader) -> None:
        """Feeds `report` as far as the answer goes."""

    async def symrefs(self, names: Collection[bytes]) -> dict[bytes, bytes | None]:
        """The ref behind each name, None for an ordinary one; absent if the target cannot tell."""

    async def lfs(self, operation: Operation) -> LfsServer:
        """A server for that one operation. The caller closes it."""

    async def rest(self) -> None:
        """End whatever runs on the target, and keep the connection."""

    async def aclose(self) -> None: ...


def timed_out(seconds: float) -> Failure:
    return Failure(
        Code.TIMEOUT,
        f"timed out: the target was silent for {seconds:g} s",
        "Check the target and the network. The stall_timeout setting sets the limit.",
    )
