"""Named credentials, and changing the secret key."""

import re

import structlog
from msgspec.structs import replace

from mirrord.control import messages as m
from mirrord.daemon.admin import mirror_options
from mirrord.daemon.admin.edits import Edit, Edits
from mirrord.daemon.admin.mirror_options import OpenCredential
from mirrord.daemon.engine.login_breaker import LoginBreakers
from mirrord.errors import BadInput, Failure, NotFound
from mirrord.model.codes import Code
from mirrord.model.mirror import Credential, Mirror
from mirrord.policy.rules import NAME
from mirrord.store import credentials, mirrors
from mirrord.store.database import Connection, Database
from mirrord.text import count, readable
from mirrord.transport.ssh import keys
from mirrord.vault import KeyChange, SecretKey, Vault, binding_of

log = structlog.get_logger()


class Credentials:
    def __init__(self, db: Database, vault: Vault, edits: Edits, breakers: LoginBreakers) -> None:
        self._db = db
        self._vault = vault
        self._edits = edits
        self._breakers = breakers

    async def start(self) -> None:
        self._vault.handover = await self._db.run(credentials.load_handover)

    async def set_credential(self, name: str, given: m.MirrorChanges) -> None:
        """Its mirrors get the new secret in the same transaction, and sync afresh."""
        if not re.fullmatch(NAME, name):
            raise BadInput(
                Code.BAD_USAGE, "a credential's name is letters, digits, dots and dashes"
            )
        users = await self._edits.commit(
            lambda edit: _set(edit, name, given),
            needs_key=True,
            then=lambda _: self._breakers.forget(name),
        )
        log.info("credential_set", name=name, mirrors=users)

    async def remove_credential(self, name: str) -> None:
        def write(edit: Edit) -> None:
            if name not in credentials.load_all(edit.db):
                raise NotFound(Code.NOT_FOUND, f"the credential {readable(name)} was not found")
            if users := credentials.users(edit.db, name):
                raise _in_use(name, users, "so it stays")
            credentials.remove(edit.db, name)
            edit.removes_secret = True

        await self._edits.commit(write)
        log.info("credential_removed", name=name)

    async def check_key(self) -> None:
        await self._db.run(check_key, await self._vault.read_key())

    async def rekey(self, request: m.Rekey) -> int:
        """One transaction moves every secret, and leaves a way to the new key from the old."""

        def write(edit: Edit) -> tuple[int, KeyChange]:
            if request.replaces is not None and not edit.key.is_in(request.replaces):
                raise Failure(
                    Code.WRONG_SECRET_KEY,
                    "that file does not hold the daemon's secret key, so nothing was changed",
                    "Name the file that the daemon's key is loaded from, with --key-file.",
                )
            edit.removes_secret = True
            change = edit.key.prepare_change(request.new_key)
            return credentials.reseal_all(edit.db, change.reseal, change.handover), change

        moved, _ = await self._edits.commit(
            write, needs_key=True, then=lambda result: result[1].take_effect()
        )
        log.info("rekeyed", secrets=moved)
        return moved

    async def key_state(self) -> m.KeyView:
        """Also forgets the way from earlier keys, once the daemon is given the newest."""
        vault = self._vault

        def write(edit: Edit) -> bool:
            edit.removes_secret = edit.key.is_newest()
            if edit.removes_secret:
                credentials.save_handover(edit.db, [])
            return edit.removes_secret

        def forget_handover(finished: bool) -> None:
            if finished:
                vault.handover = []
                log.info("rekey_finished")

        if vault.handover:
            await self._edits.commit(write, needs_key=True, then=forget_handover)
        return m.KeyView(vault.source, bytes(vault.key_file), bool(vault.handover))


def open_credential(edit: Edit, name: str) -> OpenCredential:
    if (credential := credentials.load_all(edit.db).get(name)) is None:
        hint = "`mirrorctl credential list` shows them."
        raise NotFound(Code.NOT_FOUND, f"the credential {readable(name)[:80]} was not found", hint)
    return OpenCredential(credential, edit.key.credential_of(credential))


def ensure_token(edit: Edit, name: str, username: str | None, token: str) -> int | None:
    """Make a rule's own credential equal to its file. If it differed, counts its mirrors."""
    old, username = (
        credentials.load_all(edit.db).get(name),
        username or mirror_options.DEFAULT_USERNAME,
    )
    if old and (old.username, edit.key.credential_of(old)) == (username, token.encode()):
        return None
    return _set(edit, name, m.MirrorChanges(username=username, token=token))


def check_key(db: Connection, key: SecretKey) -> None:
    """Under a wrong key, a new secret would be lost as soon as the right one is back."""
    key.check()
    others: list[Mirror | Credential] = [
        *credentials.load_all(db).values(),
        *mirrors.load_all(db, 100),
    ]
    if others and not any(map(key.opens, others)):
        raise Failure(
            Code.WRONG_SECRET_KEY,
            "the secret key is not the one that the other mirrors were added with",
            "Put that one back. If it is lost, first give a mirror a new credential with "
            "`mirrorctl set`, or remove them all.",
        )


def _set(edit: Edit, name: str, given: m.MirrorChanges) -> int:
    """Returns the number of its mirrors."""
    old, users = credentials.load_all(edit.db).get(name), credentials.users(edit.db, name)
    if old is None:
        check_key(edit.db, edit.key)
    new, secret = _make(edit, name, given, old)
    if old and users and old.auth != new.auth:
        raise _in_use(name, users, f"so it must stay a credential for {old.auth}")
    credentials.save(edit.db, new)
    edit.removes_secret |= old is not None
    for mirror in filter(None, [mirrors.get(edit.db, user) for user in users]):
        renewed = replace(
            mirror,
            sealed_secret=edit.key.seal(secret, binding_of(mirror)),
            username=new.username or mirror.username,
            public_key=new.public_key,
            credential_worked=False,
        )
        edit.update(mirror, renewed)
    return len(users)


def _make(
    edit: Edit, name: str, given: m.MirrorChanges, old: Credential | None
) -> tuple[Credential, bytes]:
    if given.token is None:
        kind = given.key_type or keys.type_of(old.public_key if old else None)
        secret, public_key = edit.new_ssh_key(kind)
        new = Credential(name, "ssh", "", "", public_key)
    else:
        username = given.username or (old and old.username) or mirror_options.DEFAULT_USERNAME
        mirror_options.check_login(username, given.token, name)
        secret, new = given.token.encode(), Credential(name, "token", username, "", None)
    return replace(new, sealed_secret=edit.key.seal(secret, binding_of(new))), secret


def _in_use(name: str, users: list[int], consequence: str) -> Failure:
    return Failure(
        Code.CREDENTIAL_IN_USE,
        f"{name} is the credential of {count(len(users), 'mirror')}, {consequence}",
        f"Remove them first, or give them another; one is mirror {users[0]}.",
    )
