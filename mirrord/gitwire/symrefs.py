"""Asks upload-pack for some refs. receive-pack lists all, and hides which are symbolic."""

import re
from collections.abc import Collection

from mirrord.gitwire import pktline
from mirrord.gitwire.reader import MAX_REFS, GreetingReader, Reader, too_large
from mirrord.model.refs import Refs

# With more names than this, listing all refs costs the target less than matching each prefix.
_MAX_PREFIXES = 200
_LISTED = re.compile(rb"[0-9a-f]{40,64} (\S+)(?: symref-target:(\S+))?(?: peeled:\S+)?\n?")
_FIRST_REF = re.compile(rb"[0-9a-f]{40,64} (\S+)\0")
_CONFLICT = re.compile(r"inconsistent update between symref '(\S+)' \(\S+\) and its target '(\S+)'")


class VersionReader(GreetingReader):
    """Reads upload-pack's greeting, to learn whether it speaks protocol v2's `ls-refs`."""

    def __init__(self) -> None:
        super().__init__()
        self.lists_refs = False
        # A request that does not repeat this line is taken to be about SHA-1.
        self.object_format: bytes | None = None
        # Without v2, the greeting lists the refs, HEAD first. This value has the form that
        # `Remote.head` returns.
        self.head: bytes | None = None

    def take_line(self, line: bytes) -> None:
        if match := _FIRST_REF.match(line):
            named = re.search(rb"symref=HEAD:(\S+)", line)
            self.head = (named[1] if named else None) if match[1] == b"HEAD" else b""
        if line.startswith(b"ls-refs"):
            self.lists_refs = True
        elif line.strip() == b"object-format=sha256":
            self.object_format = line


class HeadReader(VersionReader):
    """Reads a greeting without protocol v2 only up to its first ref, which says what HEAD is."""

    def take_line(self, line: bytes) -> None:
        super().take_line(line)
        self.done = bool(_FIRST_REF.match(line))


def encode_request(names: Collection[bytes], object_format: bytes | None = None) -> bytes:
    """Encode an `ls-refs` request that asks which of these refs are symbolic."""
    prefixes = names if len(names) <= _MAX_PREFIXES else [b"refs/"]
    arguments = [b"symrefs\n", *(b"ref-prefix %s\n" % prefix for prefix in prefixes)]
    return b"".join(
        [
            pktline.encode(b"command=ls-refs\n"),
            pktline.encode(object_format) if object_format else b"",
            pktline.DELIMITER,
            *map(pktline.encode, arguments),
            pktline.FLUSH,
        ]
    )


class SymrefReader(Reader):
    """Reads the answer to `ls-refs`."""

    def __init__(self, names: Collection[bytes]) -> None:
        super().__init__()
        self._names = set(names)
        # For each listed name, the ref that it points to, or None if it is ordinary.
        self.found: dict[bytes, bytes | None] = {}

    def take(self, packet: bytes | None) -> None:
        if packet is None:
            self.done = True
            return
        # A line that is not understood leaves its name out, so it may still be symbolic.
        if (match := _LISTED.fullmatch(packet)) and match[1] in self._names:
            self.found[match[1]] = match[2]


class PrefixReader(Reader):
    """Reads the answer to `ls-refs`, for the ids of the refs that begin with `prefix`."""

    def __init__(self, prefix: bytes) -> None:
        super().__init__()
        self._prefix = prefix
        self.found: Refs = {}

    def take(self, packet: bytes | None) -> None:
        if packet is None:
            self.done = True
        elif b" " + self._prefix in packet and (match := _LISTED.fullmatch(packet)):
            self.found[match[1]] = packet.partition(b" ")[0]
            if len(self.found) > MAX_REFS:
                raise too_large(f"{MAX_REFS:,} refs")


class PrefixGreeting(VersionReader):
    """Without protocol v2, the greeting lists all refs. This passes them on to `listing`."""

    def __init__(self, listing: PrefixReader) -> None:
        super().__init__()
        self._listing = listing

    def take_line(self, line: bytes) -> None:
        if self.head is None:
            super().take_line(line)
        self._listing.take(line.partition(b"\0")[0])


def named_in_rejection(output: str) -> dict[str, str]:
    """Find the symbolic refs that git's output names, each with the ref that it points to.

    git names them when it rejects a push that gives the two refs different values.
    """
    return dict(_CONFLICT.findall(output))
