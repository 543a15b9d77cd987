"""Each mirror's ledger."""

import msgspec

from mirrord.model import Entry, Ledger, Notes
from mirrord.store.database import Connection


def load(db: Connection, mirror_id: int) -> Ledger:
    key = (mirror_id,)
    confirmed = db.execute("SELECT name, object_id FROM confirmed_ref WHERE mirror_id = ?", key)

    def timed(table: str) -> dict[tuple[bytes, bytes], float]:
        rows = db.execute(f"SELECT * FROM {table} WHERE mirror_id = ? ORDER BY 4", key)
        return {(name, value): at for _, name, value, at in rows}

    return Ledger(
        dict(confirmed), timed("sent_ref"), timed("former_ref"), load_notes(db, mirror_id)
    )


def load_notes(db: Connection, mirror_id: int) -> Notes:
    row = db.execute("SELECT notes FROM target_notes WHERE mirror_id = ?", (mirror_id,)).fetchone()
    return msgspec.msgpack.decode(row[0], type=Notes) if row else Notes()


def record(db: Connection, mirror_id: int, entry: Entry) -> None:
    confirmed = [(mirror_id, name, value) for name, value in entry.confirmed.items()]
    db.executemany(
        "DELETE FROM confirmed_ref WHERE mirror_id = ? AND name = ?",
        (row[:-1] for row in confirmed if row[-1] is None),
    )
    db.executemany(
        "INSERT OR REPLACE INTO confirmed_ref VALUES (?, ?, ?)",
        (row for row in confirmed if row[-1] is not None),
    )
    for table, changes in (("sent_ref", entry.sent), ("former_ref", entry.former)):
        db.executemany(
            f"DELETE FROM {table} WHERE mirror_id = ? AND name = ? AND object_id = ?",
            ((mirror_id, *key) for key, at in changes.items() if at is None),
        )
        db.executemany(
            f"INSERT OR REPLACE INTO {table} VALUES (?, ?, ?, ?)",
            ((mirror_id, *key, at) for key, at in changes.items() if at is not None),
        )
    if entry.notes is not None:
        db.execute(
            "INSERT OR REPLACE INTO target_notes VALUES (?, ?)",
            (mirror_id, msgspec.msgpack.encode(entry.notes)),
        )


def forget(db: Connection, mirror_id: int) -> None:
    for table in ("confirmed_ref", "sent_ref", "former_ref", "target_notes"):
        db.execute(f"DELETE FROM {table} WHERE mirror_id = ?", (mirror_id,))
