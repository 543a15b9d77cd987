"""Each schema has a sample in tests/databases/, which later releases must open."""

import sqlite3
from contextlib import closing

from mirrord.store.database import migrations
from tests.support.daemon import RELEASED_DATABASES


def test_the_newest_released_database_has_the_current_schema():
    with closing(sqlite3.connect(f"file:{RELEASED_DATABASES[-1]}?immutable=1", uri=True)) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (len(migrations()),)
