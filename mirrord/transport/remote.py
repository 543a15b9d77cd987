"""What a sync needs from a target, whichever way it is reached."""

from collections.abc import Awaitable, Callable, Collection, Sequence, Set
from typing import Protocol

from mirrord.errors import Failure
from mirrord.gitwire.advertisement import Advertisement
from mirrord.gitwire.lfs import Operation
from mirrord.gitwire.push import ReportReader
from mirrord.model.body import Body, Pointer
from mirrord.model.codes import Code
from mirrord.model.refs import Refs

# Well under the 10 commands that OpenSSH allows on a connection.
TRANSFERS_AT_ONCE = 4
TIMEOUT_HINT = "Check the target and the network. The stall_timeout setting sets the limit."
# Sends one LFS object. Its argument makes a new Body of the content for each try.
Upload = Callable[[Callable[[], Body]], Awaitable[None]]
# Receives a piece of a stream.
Sink = Callable[[bytes], Awaitable[None]]
# Gives the next piece of a stream, or b"" at its end.
Receive = Callable[[], Awaitable[bytes]]
# Passes the content of one LFS object to its argument.
Download = Callable[[Sink], Awaitable[None]]


class LfsServer(Protocol):
    """A target's Git LFS server. Several transfers may run at once."""

    # How many transfers its caller should run at once.
    transfers_at_once: int

    async def wanted(
        self, pointers: Sequence[Pointer], corrupt: Set[Pointer]
    ) -> dict[Pointer, Upload | str]:
        """Offer objects. Return an Upload for each that the target asks for, or its error.

        An object that the target does not ask for is left out. That is no proof that it has the
        object. The `corrupt` ones are replaced, if the protocol has a way to do that.
        """

    async def available(self, pointers: Sequence[Pointer]) -> set[Pointer]:
        """The objects that the target offers for download. None of them is fetched."""

    async def downloads(self, pointers: Sequence[Pointer]) -> dict[Pointer, Download | str]:
        """Return a Download for each object, or why the target does not offer it."""

    async def aclose(self) -> None: ...


class Remote(Protocol):
    """One target under one credential. It connects when needed, and serves one task at a time."""

    # Whether a push can go out without an advertisement before it.
    stateless: bool

    @property
    def host_key(self) -> str | None:
        """The pinned SSH host keys, or else the key that the target proved at the first login."""

    @property
    def is_connected(self) -> bool:
        """Whether it has a connection that is not known to be dead."""

    async def take_connection(self, idle: "Remote") -> None:
        """Take over the connection of a Remote with the same host, login and settings."""

    def before_login(self, wait: Callable[[], Awaitable[None]]) -> None:
        """Call `wait` before each SSH login from now on. Its Failure prevents the login."""

    @property
    def is_prepared(self) -> bool:
        """Whether a receive-pack or a new HTTP connection waits for a push, until `make_idle`."""

    async def prepare(self) -> Advertisement | None:
        """Do what must precede a push. If that includes `advertise`, return its result."""

    async def is_public(self) -> bool | None:
        """Whether the target can be read with no credential; None if there is no way to ask."""

    async def check_exists(self) -> None:
        """Raise target_not_found if the target is missing. This never creates it.

        Raises access_denied if the target does not let the credential read.
        """

    async def advertise(self) -> Advertisement:
        """Read the target's refs. Some servers create a missing repository when asked for them."""

    async def accepts_new_key(self) -> bool:
        """During the rotation of an SSH key: whether the old one is no longer needed.

        This may call `advertise`, so the target must be known to exist.
        """

    async def push(self, request: Body, report: ReportReader) -> None:
        """Send one push, and feed `report` as much of the answer as arrives."""

    async def symrefs(self, names: Collection[bytes]) -> dict[bytes, bytes | None]:
        """Map each name to the ref that it points to, or to None if it is an ordinary ref.

        A name is left out if the target cannot tell.
        """

    async def list_refs(self, prefix: bytes) -> Refs:
        """Ask for only the refs that begin with `prefix`. Empty if the target cannot be asked."""

    async def head(self) -> bytes | None:
        """The branch that a clone gets: empty if HEAD is unborn, and None if unknown."""

    async def relay_fetch(self, receive: Receive, send: Sink) -> None:
        """Relay between a local `git fetch` and the target's upload-pack, until either ends.

        This never creates a missing repository.
        """

    async def lfs(self, operation: Operation) -> LfsServer:
        """Open the target's LFS server for one operation. The caller closes it."""

    async def make_idle(self) -> None:
        """End any command that runs on the target, and leave the connection open."""

    async def aclose(self) -> None: ...


def timed_out(seconds: float) -> Failure:
    cause = f"timed out: the target was silent for {seconds:g} s"
    return Failure(Code.TIMEOUT, cause, TIMEOUT_HINT)
