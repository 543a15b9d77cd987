"""The stored state of the site-wide hold. policy/refs/site_hold.py has the rules."""

from mirrord.policy.refs.site_hold import WINDOW, are_many
from mirrord.store.database import Connection

_HELD = """SELECT mirror_id FROM target_notes CROSS JOIN push_mirror ON id = mirror_id
           WHERE site_held AND enabled"""


def note_drop(db: Connection, repo_id: int, now: float) -> None:
    """Count a source that has dropped its default branch, and forget those that no longer count."""
    if not _holds_a_mirror(db):
        db.execute("DELETE FROM default_branch_drop WHERE abs(at - ?) >= ?", (now, WINDOW))
    db.execute(
        "INSERT OR REPLACE INTO default_branch_drop SELECT id, ? FROM repository WHERE id = ?",
        (now, repo_id),
    )


def note_encrypted_drop(db: Connection, repo_id: int, now: float) -> None:
    """Leave the counting to a plain mirror if the source has one, since that knows of approvals."""
    query = "SELECT 1 FROM push_mirror WHERE repository_id = ? AND enabled AND recipient IS NULL"
    if not db.execute(query, (repo_id,)).fetchone():
        note_drop(db, repo_id, now)


def is_on(db: Connection, now: float) -> bool:
    """Once a mirror is held, nothing is counted, since each sync of a large site may ask."""
    if _holds_a_mirror(db):
        return True
    [sources] = db.execute("SELECT count(*) FROM repository").fetchone()
    return are_many(count_dropping(db, now), sources)


def count_dropping(db: Connection, now: float) -> int:
    query = "SELECT count(*) FROM default_branch_drop WHERE abs(at - ?) < ?"
    return int(db.execute(query, (now, WINDOW)).fetchone()[0])


def held_mirrors(db: Connection) -> list[int]:
    return sorted(mirror_id for (mirror_id,) in db.execute(_HELD))


def end_if_nothing_is_held(db: Connection) -> None:
    db.execute(f"DELETE FROM default_branch_drop WHERE NOT EXISTS ({_HELD})")


def _holds_a_mirror(db: Connection) -> bool:
    return db.execute(f"{_HELD} LIMIT 1").fetchone() is not None
