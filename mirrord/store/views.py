"""Mirrors and their history as `mirrorctl` shows them."""

import time
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal

import msgspec

from mirrord.control.messages import AttemptView, MirrorView, State
from mirrord.model.codes import Code
from mirrord.model.fixes import Addressee, Parts
from mirrord.model.mirror import Options
from mirrord.model.outcome import Behind, Change, Coverage, Problem
from mirrord.policy import restore_schedule
from mirrord.store import restore_tests
from mirrord.store.database import Connection
from mirrord.text import readable

_Row = Mapping[str, Any]

_OPTIONS = msgspec.json.Decoder(Options)
_BEHIND = msgspec.json.Decoder(tuple[Behind, ...])
_COVERAGE = msgspec.json.Decoder(Coverage | None)
_CHANGES = msgspec.json.Decoder(tuple[Change, ...])
_FIX = msgspec.json.Decoder(Parts)
_PROBLEM = msgspec.json.Decoder(Problem | None)


def mirrors(
    db: Connection,
    mirror_ids: Collection[int],
    now: float,
    is_watched: Callable[[bytes], bool] = lambda path: False,
) -> list[MirrorView]:
    rows = db.execute(
        """SELECT m.*, CAST(r.path AS BLOB) AS path, s.state, s.attempts, s.next_attempt_at,
                  s.wait_seconds, s.gave_up, r.hook_heard, r.unreported_changes, r.public_mark,
                  n.target_public, n.head_note, n.omissions, n.target_internal,
                  t.*
           FROM push_mirror m JOIN repository r ON r.id = m.repository_id
           LEFT JOIN target_notes n ON n.mirror_id = m.id
           LEFT JOIN restore_test t ON t.mirror_id = m.id
           LEFT JOIN mirror_sync s
               ON s.id = (SELECT max(id) FROM mirror_sync WHERE mirror_id = m.id)
           WHERE m.id IN (SELECT value FROM json_each(?)) ORDER BY m.id""",
        (msgspec.json.encode(list(mirror_ids)).decode(),),
    )
    # A sqlite3.Row searches all its columns for each name, which a dict need not.
    names = [column[0] for column in rows.description]
    named = (dict(zip(names, row, strict=True)) for row in rows)
    return [_mirror(row, now, is_watched(row["path"])) for row in named]


def attempts(db: Connection, mirror_id: int, limit: int = -1) -> list[AttemptView]:
    """Newest first."""
    mirror = db.execute("SELECT * FROM push_mirror WHERE id = ?", (mirror_id,)).fetchone()
    rows = db.execute(
        "SELECT * FROM sync_attempt WHERE mirror_id = ? ORDER BY id DESC LIMIT ?",
        (mirror_id, limit),
    )
    return [
        AttemptView(
            started_at=timestamp(row["started_at"]),
            seconds=round(row["seconds"], 3),
            result=row["result"],
            error=_addressed(_PROBLEM.decode(row["error"] or "null"), mirror),
            changes=_CHANGES.decode(row["changes"]),
            change_count=row["change_count"],
            bytes_sent=row["bytes_sent"],
        )
        for row in rows
    ]


def damage(db: Connection, mirror_id: int) -> tuple[Problem, ...]:
    """What restore tests have found since the mirror last passed one."""
    query = "SELECT * FROM restore_test JOIN push_mirror ON id = mirror_id WHERE mirror_id = ?"
    row = db.execute(query, (mirror_id,)).fetchone()
    return _damage(row) if row else ()


def public_targets(db: Connection) -> dict[int, bool]:
    """Whether each mirror's target is public, where that is known."""
    rows = db.execute("SELECT mirror_id, target_public FROM target_notes")
    return {mirror_id: bool(public) for mirror_id, public in rows if public is not None}


def timestamp(at: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(at))


def _addressed(problem: Problem | None, row: _Row) -> Problem | None:
    """Word the hint for the mirror in `row`, which has the columns of push_mirror."""
    rule = row["rule"] if row["retired"] is None else None
    login = row["credential"], row["auth_type"], row["username"]
    return problem and problem.addressed(Addressee(row["id"], rule, *login))


def _damage(row: _Row) -> tuple[Problem, ...]:
    found = restore_tests.findings_in(row)
    return tuple(filter(None, (_addressed(p, row) for p in found.problems))) if found else ()


def _mirror(row: _Row, now: float, watched: bool) -> MirrorView:
    def time_of(column: str) -> str | None:
        return None if row[column] is None else timestamp(row[column])

    options, problem = _OPTIONS.decode(row["options"]), None
    if row["last_error"] is not None:
        code, fix = Code(row["last_error_code"]), _FIX.decode(row["last_error_fix"] or "[]")
        problem = Problem(code, row["last_error"], row["last_error_hint"], fix)
    state, found = _state(row), _damage(row)
    return MirrorView(
        id=row["id"],
        repo=readable(row["path"]),
        url=row["remote_url"],
        auth=row["auth_type"],
        enabled=bool(row["enabled"]),
        # Equal refs are not enough for `synced` if a restore test has failed.
        state="failed" if found and state == "synced" else state,
        attempts=row["attempts"] if row["state"] in ("PENDING", "FAILED") else 0,
        lag_seconds=round(max(0.0, now - (row["behind_since"] or now)), 1),
        last_attempt_at=time_of("last_attempt_at"),
        last_success_at=time_of("last_success_at"),
        next_attempt_at=time_of("next_attempt_at"),
        error=_addressed(problem, row) or next(iter(found), None),
        refs_behind=_BEHIND.decode(row["refs_behind"] or "[]"),
        public_key=row["public_key"],
        old_public_key=row["old_public_key"],
        host_key=row["host_key"],
        client_cert=row["client_cert"],
        recipient=row["recipient"],
        username=row["username"],
        options=options,
        refs=_COVERAGE.decode(row["coverage"] or "null"),
        credential=row["credential"],
        rule=row["rule"],
        retired=row["retired"] is not None,
        default_branch_note=row["head_note"],
        hook=_hook(row),
        # `include` names a server's own refs, whose directories are not watched.
        watched=watched and not options.include,
        source_public=row["public_mark"] and row["public_mark"] == "public",
        target_public=None if row["target_public"] is None else bool(row["target_public"]),
        target_internal=bool(row["target_internal"]),
        omissions=tuple((row["omissions"] or "").split()),
        restorable=None if row["tested_at"] is None else not found,
        last_restore_test_at=time_of("tested_at"),
        damage=found,
        restore_test_error=_addressed(_PROBLEM.decode(row["obstacle"] or "null"), row),
        restore_test_overdue=restore_schedule.is_overdue(restore_tests.record_in(row), now),
    )


def _hook(row: _Row) -> Literal["heard", "unheard", "missed"]:
    # Some servers delete branches without running a hook, so a working hook may miss a few.
    if row["unreported_changes"] >= (3 if row["hook_heard"] else 1):
        return "missed"
    return "heard" if row["hook_heard"] else "unheard"


def _state(row: _Row) -> State:
    if not row["enabled"]:
        return "disabled"
    if row["state"] != "PENDING":
        return "synced" if row["state"] == "SYNCED" else "failed"
    if row["gave_up"]:
        return "failed"
    if row["next_attempt_at"] is None or (row["last_result"] == "held" and row["wait_seconds"]):
        return "held"
    if row["attempts"] == 0 or row["last_result"] == "held":
        return "pending"
    return "partial" if row["last_result"] == "partial" else "retrying"
