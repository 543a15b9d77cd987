-- Times are seconds since the Unix epoch.

CREATE TABLE repository (
    id              INTEGER PRIMARY KEY AUTOINCREMENT,
    path            TEXT NOT NULL UNIQUE,
    owner_uid       INTEGER NOT NULL,
    inode           INTEGER NOT NULL,
    -- The state that was last queued, and what stat said of it.
    refs_digest     BLOB,
    stamp           BLOB,
    has_packed_refs    INTEGER NOT NULL DEFAULT 0,
    packed_refs_losses INTEGER NOT NULL DEFAULT 0,
    -- Counted while the daemon runs, so that neither downtime nor a wrong clock adds to it.
    missing_seconds REAL NOT NULL DEFAULT 0
);

-- AUTOINCREMENT: an id is never used twice, since secrets are bound to it.
CREATE TABLE push_mirror (
    id                INTEGER PRIMARY KEY AUTOINCREMENT,
    repository_id     INTEGER NOT NULL REFERENCES repository ON DELETE CASCADE,
    remote_url        TEXT NOT NULL,
    -- The URL in one spelling. Two mirrors with one target would undo each other's work.
    target            TEXT NOT NULL UNIQUE,
    auth_type         TEXT NOT NULL CHECK (auth_type IN ('token', 'ssh')),
    username          TEXT NOT NULL,
    encrypted_secret  TEXT NOT NULL,
    public_key        TEXT,
    host_key          TEXT,
    enabled           INTEGER NOT NULL DEFAULT 1,
    credential_worked INTEGER NOT NULL DEFAULT 0,
    options           TEXT NOT NULL,
    behind_since      REAL,
    audited_at        REAL NOT NULL,
    last_attempt_at   REAL,
    last_success_at   REAL,
    -- After the last attempt, pushes cause no other for this long.
    quiet_from        REAL,
    quiet_seconds     REAL NOT NULL DEFAULT 0,
    last_result       TEXT,
    last_error        TEXT,
    last_error_code   TEXT,
    last_error_hint   TEXT,
    refs_behind       TEXT,
    coverage          TEXT
);
CREATE INDEX push_mirror_by_repository ON push_mirror (repository_id);

CREATE TABLE mirror_sync (
    id              INTEGER PRIMARY KEY,
    mirror_id       INTEGER NOT NULL REFERENCES push_mirror ON DELETE CASCADE,
    state           TEXT NOT NULL DEFAULT 'PENDING' CHECK (state IN ('PENDING', 'SYNCED', 'FAILED')),
    attempts        INTEGER NOT NULL DEFAULT 0,
    -- NULL on a PENDING row: held until approved.
    next_attempt_at REAL,
    last_error      TEXT,
    -- The wait that gave next_attempt_at. A clock that is set back cannot lengthen it.
    wait_seconds    REAL NOT NULL DEFAULT 0,
    -- Rises with each request, which shows an attempt that one came in while it ran.
    requests        INTEGER NOT NULL DEFAULT 1,
    finished_at     REAL
);
CREATE UNIQUE INDEX one_pending_sync_per_mirror ON mirror_sync (mirror_id) WHERE state = 'PENDING';
CREATE INDEX mirror_sync_by_mirror ON mirror_sync (mirror_id, id);

CREATE TABLE sync_attempt (
    id           INTEGER PRIMARY KEY,
    mirror_id    INTEGER NOT NULL REFERENCES push_mirror ON DELETE CASCADE,
    started_at   REAL NOT NULL,
    seconds      REAL NOT NULL,
    result       TEXT NOT NULL,
    error        TEXT,
    changes      TEXT NOT NULL,
    change_count INTEGER NOT NULL,
    bytes_sent   INTEGER NOT NULL
);
CREATE INDEX sync_attempt_by_mirror ON sync_attempt (mirror_id, id);

-- The ledger: which values on a target are mirrord's own, and what the safety rules remember.
CREATE TABLE confirmed_ref (
    mirror_id INTEGER NOT NULL REFERENCES push_mirror ON DELETE CASCADE,
    name      BLOB NOT NULL,
    object_id BLOB NOT NULL,
    PRIMARY KEY (mirror_id, name)
) WITHOUT ROWID;

CREATE TABLE sent_ref (
    mirror_id INTEGER NOT NULL REFERENCES push_mirror ON DELETE CASCADE,
    name      BLOB NOT NULL,
    object_id BLOB NOT NULL,
    sent_at   REAL NOT NULL,
    PRIMARY KEY (mirror_id, name, object_id)
) WITHOUT ROWID;

CREATE TABLE former_ref (
    mirror_id   INTEGER NOT NULL REFERENCES push_mirror ON DELETE CASCADE,
    name        BLOB NOT NULL,
    object_id   BLOB NOT NULL,
    replaced_at REAL NOT NULL,
    PRIMARY KEY (mirror_id, name, object_id)
) WITHOUT ROWID;

CREATE TABLE target_notes (
    mirror_id INTEGER PRIMARY KEY REFERENCES push_mirror ON DELETE CASCADE,
    notes     BLOB NOT NULL
);
