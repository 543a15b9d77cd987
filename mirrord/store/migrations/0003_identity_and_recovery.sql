-- The folder's id, and public, private or unmarked, as last read. Each source is read once more.
ALTER TABLE repository ADD COLUMN folder TEXT;
ALTER TABLE repository ADD COLUMN public_mark TEXT;
UPDATE repository SET stamp = NULL;

-- When the next attempt that counts is due, and the wait that gave that time. Attempts that come
-- sooner change neither.
ALTER TABLE mirror_sync ADD COLUMN retry_at REAL;
ALTER TABLE mirror_sync ADD COLUMN retry_seconds REAL NOT NULL DEFAULT 0;
UPDATE mirror_sync SET retry_at = next_attempt_at, retry_seconds = wait_seconds
WHERE state = 'PENDING' AND wait_seconds > 0;
-- On a PENDING row: retries have stopped, and this is one more try.
ALTER TABLE mirror_sync ADD COLUMN gave_up INTEGER NOT NULL DEFAULT 0;

-- Not NULL while the mirror's last failure looks like an outage of its host; see outages.py.
ALTER TABLE push_mirror ADD COLUMN outage TEXT CHECK (outage IN ('stopped', 'woken', 'alone'));
UPDATE push_mirror SET outage = 'stopped' WHERE last_error_code IN (
    'dns_failed', 'connect_failed', 'timeout', 'connection_lost', 'tls_untrusted', 'tls_failed',
    'target_unavailable', 'rate_limited', 'target_not_allowed',
    'proxy_unreachable', 'proxy_auth_failed', 'proxy_refused'
);
CREATE INDEX push_mirror_by_outage
    ON push_mirror (substr(target, 1, instr(target, '/') - 1), outage) WHERE outage IS NOT NULL;

-- The path that its repository had before it last moved.
ALTER TABLE push_mirror ADD COLUMN moved_from BLOB;
-- When its target last acknowledged a push.
ALTER TABLE push_mirror ADD COLUMN pushed_at REAL;
-- Its target was found empty, and that has had no alert yet.
ALTER TABLE push_mirror ADD COLUMN emptied INTEGER NOT NULL DEFAULT 0;

-- Copies of two of the notes, for queries.
ALTER TABLE target_notes ADD COLUMN source_folder TEXT;
ALTER TABLE target_notes ADD COLUMN target_public INTEGER;
CREATE INDEX target_notes_by_source_folder ON target_notes (source_folder);

-- Updates that were sent, and that no reading of the target has shown yet. An absent id is empty.
CREATE TABLE open_update (
    mirror_id    INTEGER NOT NULL REFERENCES push_mirror ON DELETE CASCADE,
    name         BLOB NOT NULL,
    old_id       BLOB NOT NULL,
    new_id       BLOB NOT NULL,
    ended_at     REAL,
    acknowledged INTEGER NOT NULL,
    repeated     INTEGER NOT NULL,
    PRIMARY KEY (mirror_id, name, old_id, new_id)
) WITHOUT ROWID;

-- Confirmed refs that mirrord found on the target, and that may be symbolic there.
CREATE TABLE possible_symref (
    mirror_id INTEGER NOT NULL REFERENCES push_mirror ON DELETE CASCADE,
    name      BLOB NOT NULL,
    PRIMARY KEY (mirror_id, name)
) WITHOUT ROWID;
INSERT INTO possible_symref
SELECT mirror_id, name FROM (
    SELECT mirror_id, name, count(*) OVER (PARTITION BY mirror_id, object_id) AS alike
    FROM confirmed_ref
) WHERE alike > 1
-- The log of attempts still shows some of the refs that mirrord created.
EXCEPT SELECT mirror_id, CAST(json_extract(value, '$.ref') AS BLOB)
FROM sync_attempt, json_each(changes) WHERE json_extract(value, '$.old') IS NULL;
