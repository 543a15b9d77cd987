"""The changes in each journal, in the order in which they were seen."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from mirrord.model.journal import HEAD, ChangeAction, Journal, RefChange
from mirrord.model.outcome import Change
from mirrord.model.refs import TAGS, Update, action_of
from mirrord.store.database import Connection
from mirrord.store.queue import ROUTINE

_SELECT = "SELECT id, at, name, old, new, action, bundle FROM ref_change"
# Changes that are closer than this many milliseconds get times of their own, in their order.
_CROWDED = 1000


def add(db: Connection, journal: Journal, updates: Sequence[Update], at: int) -> None:
    """Add the changes that one reading has shown."""
    if not updates:
        return
    newest = "SELECT at FROM ref_change WHERE journal_id = ? ORDER BY id DESC LIMIT 1"
    [last] = db.execute(newest, (journal.id,)).fetchone() or [journal.begins_at]
    if 0 <= last - at < _CROWDED:
        at = last + 1
    db.executemany(
        """INSERT INTO ref_change (journal_id, at, name, old, new, action, pending)
           VALUES (?, ?, ?, ?, ?, ?, ?)""",
        (
            (journal.id, at, u.name, u.old, u.new, _action(u), bool(u.old) and u.name != HEAD)
            for u in updates
        ),
    )


def _action(update: Update) -> ChangeAction | None:
    if update.name == HEAD:
        return "switch"
    action = action_of(update, ())
    return None if action == "rewind" and not update.name.startswith(TAGS) else action


def _load(db: Connection, where: str, *values: object) -> list[RefChange]:
    rows = db.execute(f"{_SELECT} {where}", values)
    # One push may change very many refs. Their equal times and actions are in memory once.
    seen: dict[Any, Any] = {}
    shared = seen.setdefault
    return [
        RefChange(number, shared(at, at), Update(name, old, new), shared(action, action), bundle)
        for number, at, name, old, new, action, bundle in rows
    ]


def page(
    db: Connection, journal_id: int, name: bytes | None, since: int, before: int, most: int
) -> list[RefChange]:
    """Changes from the time `since` on, with ids below `before`. Newest first."""
    where = """WHERE journal_id = ? AND coalesce(name = ?, 1) AND at >= ? AND id < ?
               ORDER BY id DESC LIMIT ?"""
    return _load(db, where, journal_id, name, since, before, most)


def has_name(db: Connection, journal_id: int, name: bytes) -> bool:
    query = "SELECT 1 FROM ref_change WHERE journal_id = ? AND name = ?"
    return bool(db.execute(query, (journal_id, name)).fetchone())


def pending(db: Connection, journal_id: int) -> list[RefChange]:
    return _load(db, "WHERE journal_id = ? AND pending ORDER BY id", journal_id)


class Pending(Struct, frozen=True):
    """What a journal's pending changes are."""

    count: int
    # One of them is known not to be a fast-forward.
    has_drop: bool
    # One of the source's mirrors has a sync requested, and its last attempt went well.
    is_sync_queued: bool

    @property
    def may_wait(self) -> bool:
        return self.is_sync_queued and not self.has_drop


def summarise_pending(db: Connection, journal_ids: Iterable[int]) -> dict[int, Pending]:
    """Leaves out the journals that have no pending change."""
    rows = db.execute(
        f"""SELECT journal_id, count(*), count(action), EXISTS (
                SELECT 1 FROM journal j JOIN repository r ON r.path = CAST(j.path AS TEXT)
                    JOIN push_mirror m ON repository_id = r.id
                    JOIN mirror_sync ON mirror_id = m.id AND state = 'PENDING'
                WHERE j.id = journal_id AND enabled AND requests AND ({ROUTINE}))
            FROM ref_change WHERE pending AND journal_id IN (SELECT value FROM json_each(?))
            GROUP BY journal_id""",
        (msgspec.json.encode(list(journal_ids)).decode(),),
    )
    return {each: Pending(n, bool(drops), bool(queued)) for each, n, drops, queued in rows}


def note_fast_forwards(db: Connection, mirror_id: int, changes: Iterable[Change]) -> None:
    """Take an attempt's word for these, which saves reading their commits again."""
    if pairs := {(c.old, c.new) for c in changes if c.action == "forward"}:
        moves = db.execute(
            """SELECT c.id, CAST(old AS TEXT), CAST(new AS TEXT)
               FROM push_mirror m JOIN repository r ON r.id = repository_id
                   JOIN journal j ON j.path = CAST(r.path AS BLOB)
                   JOIN ref_change c ON journal_id = j.id
               WHERE m.id = ? AND pending AND action IS NULL""",
            (mirror_id,),
        )
        set_actions(db, {number: "forward" for number, old, new in moves if (old, new) in pairs})


def journals_with_pending(db: Connection) -> list[int]:
    return [
        row[0] for row in db.execute("SELECT DISTINCT journal_id FROM ref_change WHERE pending")
    ]


def since_it_had(db: Connection, journal_id: int, name: bytes, value: bytes) -> list[RefChange]:
    """The changes of a ref since it last had this value, oldest first."""
    # Left to itself, SQLite goes through the later changes of all the journal's refs.
    where = """INDEXED BY ref_change_by_name WHERE journal_id = ?1 AND name = ?2 AND id >= (
                   SELECT max(id) FROM ref_change WHERE journal_id = ?1 AND name = ?2 AND old = ?3)
               ORDER BY id"""
    return _load(db, where, journal_id, name, value)


def old_values_since(db: Connection, journal_id: int, at: int) -> list[tuple[bytes, bytes | None]]:
    """The name of each ref that has changed after that moment, with the value that it had then."""
    rows = db.execute(
        """SELECT name, old, min(id) FROM ref_change WHERE journal_id = ?1 AND id > coalesce(
               (SELECT max(id) FROM ref_change WHERE journal_id = ?1 AND at <= ?2), 0)
           GROUP BY name""",
        (journal_id, at),
    )
    return [(name, old) for name, old, _ in rows]


def former_values(db: Connection, journal_id: int) -> set[bytes]:
    """The values that the source has dropped, or may have."""
    query = """SELECT old FROM ref_change
               WHERE journal_id = ? AND coalesce(action IN ('rewind', 'delete'), 1)"""
    return {row[0] for row in db.execute(query, (journal_id,))}


def set_actions(db: Connection, actions: Mapping[int, ChangeAction]) -> None:
    db.executemany(
        "UPDATE ref_change SET action = ?1, pending = ?1 != 'forward' WHERE id = ?2",
        ((action, change_id) for change_id, action in actions.items()),
    )


def set_bundle(db: Connection, changes: Iterable[RefChange], bundle: str | None) -> None:
    """End these changes' wait. With no bundle, what they dropped is not kept."""
    db.executemany(
        "UPDATE ref_change SET bundle = ?, pending = 0 WHERE id = ?",
        ((bundle, change.id) for change in changes),
    )


def disown_bundles(db: Connection, journal_id: int, bundles: Iterable[str]) -> None:
    """Stop counting on bundles that lean on lost commits."""
    db.executemany(
        "UPDATE ref_change SET bundle = NULL WHERE journal_id = ? AND bundle = ?",
        ((journal_id, bundle) for bundle in bundles),
    )


def expire(db: Connection, journal_id: int, cutoff: int, oldest_file: str | None) -> None:
    """Delete the changes ahead of the first that is from after `cutoff`, or still has its file."""
    [first_to_stay] = db.execute(
        """SELECT coalesce(min(id), 1 << 62) FROM ref_change
           WHERE journal_id = ? AND (at >= ? OR bundle >= ?)""",
        (journal_id, cutoff, oldest_file),
    ).fetchone()
    outdated = "FROM ref_change WHERE journal_id = ?1 AND id < ?2"
    last_time = f"SELECT at {outdated} ORDER BY id DESC LIMIT 1"
    values = journal_id, first_to_stay
    db.execute(
        f"UPDATE journal SET begins_at = coalesce(({last_time}), begins_at) WHERE id = ?1", values
    )
    db.execute(f"DELETE {outdated}", values)


def forget(db: Connection, journal_id: int, at: int) -> int:
    """Delete all of a journal's changes. Returns their number."""
    db.execute("UPDATE journal SET begins_at = ? WHERE id = ?", (at, journal_id))
    return db.execute("DELETE FROM ref_change WHERE journal_id = ?", (journal_id,)).rowcount
