"""Mirrors, and what they are made from: repositories, options, rules and credentials."""

from typing import Literal

from msgspec import Struct

Divergent = Literal["rescue", "keep", "overwrite"]
KeyType = Literal["ed25519", "rsa"]


class Options(Struct, frozen=True):
    """Which refs a mirror covers, and what it does about other people's work on the target."""

    only: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    divergent: Divergent = "rescue"
    lfs: bool = True
    # The target may be public, whatever the source's mark.
    publish: bool = False
    # Of a rule: only for repositories that are marked public.
    public_only: bool = False


class Rule(Struct, frozen=True):
    """Gives a mirror to each matching repository under `root`."""

    name: str
    root: bytes
    url: str
    match: tuple[str, ...] = ("**",)
    skip: tuple[str, ...] = ()
    credential: str | None = None
    # With these two, `credential` is the rule's own, and follows the file.
    username: str | None = None
    token_file: bytes | None = None
    key_type: KeyType | None = None
    host_key: str | None = None
    options: Options = Options()


class Credential(Struct, frozen=True):
    """One secret for many mirrors. Each of them holds a copy, sealed for its own host."""

    name: str
    auth: Literal["token", "ssh"]
    username: str
    sealed_secret: str
    public_key: str | None


class Repository(Struct, frozen=True):
    id: int
    path: bytes
    owner: int
    inode: int


class Mirror(Struct, frozen=True):
    id: int
    repo: Repository
    url: str
    auth: Literal["token", "ssh"]
    username: str
    sealed_secret: str
    public_key: str | None
    host_key: str | None
    enabled: bool
    credential_worked: bool
    options: Options
    # The named credential that its secret came from.
    credential: str | None = None
    rule: str | None = None
    # Its rule no longer yields it. It does not sync then, even if it is enabled.
    retired: bool = False
    # The path that its repository had before it last moved.
    moved_from: bytes | None = None

    @property
    def active(self) -> bool:
        return self.enabled and not self.retired
