"""doctor, rekey, backup, restoring, and the databases of earlier releases."""

import json
import os
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import msgspec
import pytest
import trio

from mirrord.control import messages
from mirrord.store import credentials, ledgers, mirrors
from mirrord.store.database import Database, migrations
from mirrord.vault import Vault
from tests.support.daemon import RELEASED_DATABASES, SECRET_KEY, bound_by_file_modes, code
from tests.support.fleet import Fleet
from tests.support.repos import Repo, Source, owned_by
from tests.support.servers import TOKEN


def codes(daemon, status=1):
    return sorted(finding["code"] for finding in daemon.json("doctor", status=status))


def test_doctor_finds_the_usual_mistakes_and_pushes_nothing(new_daemon, source, https, ssh, folder):
    daemon = new_daemon(prefix=bound_by_file_modes()).start()
    well = daemon.add(source, https).settled()
    assert "No mistakes" in daemon.ctl("doctor").stdout
    unhooked, closed = (Source(folder / name) for name in ("unhooked.git", "closed.git"))
    daemon.add(unhooked, https, "--no-hook").settled()
    daemon.add(closed, https).settled()
    daemon.json("add", unhooked, ssh.url(ssh.new_repo()), "--no-hook")
    daemon.add(unhooked, https, "--no-hook", url="https://127.0.0.1:1/nobody.git")
    closed.path.chmod(0)
    source.commit()
    https.requests.clear()
    expected = ["connect_failed", "deploy_key_pending", "hook_missing", "source_unreadable"]
    assert [found for found in codes(daemon) if found in expected] == expected
    assert daemon.ctl("doctor", status=1).stdout.count("To mend:") >= 4
    assert "POST" not in {method for method, _, _ in https.requests}
    assert well.target.tip() != source.tip()
    closed.path.chmod(0o755)


def test_doctor_finds_a_missing_key_with_the_daemon_or_without(new_daemon):
    daemon = new_daemon(secret_key="")
    assert "daemon_unreachable" in codes(daemon, 5)
    assert codes(daemon.start()) == ["no_secret_key"]


def test_doctor_finds_a_socket_that_the_owner_cannot_reach(new_daemon, source, https, root):
    daemon = new_daemon().start()
    daemon.add(owned_by(4001, source), https).until("synced")
    assert codes(daemon) == ["socket_closed"]


@pytest.fixture
def keyed(new_daemon, folder, source, https, ssh):
    daemon = new_daemon(secret_key="", secret_key_file=folder / "keys/secret.key")
    daemon.ctl("init", program="mirrord")
    daemon.start().ctl("credential", "set", "spare", "--ssh")
    daemon.mirrors = [daemon.add(source, server).settled() for server in (https, ssh)]
    daemon.key_file = folder / "keys/secret.key"
    return daemon


def all_open(daemon):
    return {mirror.sync()["state"] for mirror in daemon.mirrors} == {"synced"}


def sealed(daemon):
    query = "SELECT encrypted_secret FROM push_mirror UNION SELECT encrypted_secret FROM credential"
    return [row[0].encode() for row in daemon.sql(query)]


def test_rekey_moves_every_secret_and_the_old_key_opens_none(keyed):
    old_key, old_secrets = keyed.key_file.read_text(), sealed(keyed)
    result = keyed.json("rekey")
    assert (result["secrets"], result["needs_restart"]) == (3, False)
    assert Path(result["old_key_file"]).read_text() == old_key != keyed.key_file.read_text()
    assert keyed.key_file.stat().st_mode & 0o777 == 0o600
    stored = b"".join(path.read_bytes() for path in (keyed.folder / "state").glob("mirrord.db*"))
    assert [secret for secret in old_secrets if secret in stored] == []
    keyed.restart()
    assert all_open(keyed)
    keyed.restart(secret_key=old_key)
    assert {code(mirror.sync()) for mirror in keyed.mirrors} == {"wrong_secret_key"}
    assert (
        "nothing was changed"
        in keyed.ctl("rekey", "--key-file", keyed.folder / "k", status=1).stderr
    )


@pytest.mark.parametrize("crash_after", ["the draft", "the database", "the file"])
def test_rekey_survives_a_crash_between_any_two_steps(keyed, crash_after):
    keyed.key_file.with_name("secret.key.new").write_text("the-next-key\n")
    if crash_after != "the draft":
        keyed.ask(messages.Rekey("the-next-key", keyed.key_file.read_bytes()))
    if crash_after == "the file":
        keyed.key_file.with_name("secret.key.new").replace(keyed.key_file)
    keyed.kill()
    assert all_open(keyed.start())
    unfinished = crash_after == "the database"
    assert codes(keyed, int(unfinished)) == ["rekey_unfinished"] * unfinished
    keyed.ctl("rekey")
    keyed.restart()
    assert (all_open(keyed), keyed.sql("SELECT * FROM key_handover")) == (True, [])


def test_rekeys_that_run_at_once_take_turns(keyed):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: keyed.ctl("rekey"), range(4)))
    keyed.restart()
    assert all_open(keyed)


def test_rekey_under_systemd_or_with_a_variable_ends_with_a_restart(keyed, folder):
    loaded = folder / "credentials/secret_key"
    loaded.parent.mkdir()
    shutil.copy(keyed.key_file, loaded)
    keyed.env["CREDENTIALS_DIRECTORY"] = str(loaded.parent)
    keyed.restart(secret_key_file="")
    (folder / "other").write_text("not the key")
    keyed.ctl("rekey", "--key-file", folder / "other", status=1)
    for _ in range(2):
        assert keyed.json("rekey", "--key-file", keyed.key_file)["needs_restart"]
    keyed.restart(secret_key=keyed.key_file.read_text())
    assert (all_open(keyed), keyed.sql("SELECT * FROM key_handover")) == (True, [])

    assert "--key-file" in keyed.ctl("rekey", status=2).stderr
    assert "MIRRORD_SECRET_KEY" in keyed.ctl("rekey", "--key-file", folder / "next").stdout
    keyed.restart(secret_key=(folder / "next").read_text())
    assert (all_open(keyed), codes(keyed, 0)) == (True, [])


def test_a_backup_is_private_says_what_it_lacks_and_replaces_only_a_backup(keyed, folder):
    for _ in range(2):
        assert "secret key is not in it" in keyed.ctl("backup", folder / "copy.db").stdout
    assert (folder / "copy.db").stat().st_mode & 0o777 == 0o600
    content = (folder / "copy.db").read_bytes()
    assert keyed.key_file.read_bytes().strip() not in content
    assert TOKEN.encode() not in content
    with closing(sqlite3.connect(folder / "copy.db")) as copy:
        assert copy.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    for precious in (keyed.key_file, keyed.folder / "state/mirrord.db"):
        keyed.ctl("backup", precious, status=2)
    assert [path.name for path in folder.glob("*copy*")] == ["copy.db"]


@pytest.mark.parametrize("restored", ["repository", "database", "repository and database"])
def test_no_restore_loses_work_on_a_target(new_daemon, source, https, ssh, folder, restored):
    daemon = new_daemon().start()
    both = [daemon.add(source, server).settled() for server in (https, ssh)]
    daemon.ctl("backup", folder / "night.db")
    shutil.copytree(source, folder / "night.git")
    today = {source.push_commit(), source.push_commit("topic")}
    for mirror in both:
        mirror.settled()
    daemon.stop()
    if "repository" in restored:
        shutil.rmtree(source)
        (folder / "night.git").rename(source)
    if "database" in restored:
        shutil.rmtree(daemon.folder / "state")
        (daemon.folder / "state").mkdir()
        shutil.copy(folder / "night.db", daemon.folder / "state/mirrord.db")
    daemon.start()
    for mirror in both:
        mirror.until("held" if restored == "repository" else "synced")
        assert today <= set(mirror.target.git("rev-list", "--all").split())
        assert len(mirror.target.rescued()) == (2 if "and" in restored else 0)


def as_stored_by_schema_2(database):
    """Rewrites the database with only the columns and notes that 0.2.0 had."""
    today = database.rename(database.with_name("today.db"))
    with closing(sqlite3.connect(database, isolation_level=None)) as db:
        db.executescript(f"{';'.join(migrations()[:2])}; PRAGMA user_version = 2")
        db.execute("ATTACH ? AS today", [str(today)])
        for table in ("repository", "credential", "push_mirror", "confirmed_ref", "target_notes"):
            names = ",".join(row[1] for row in db.execute(f"PRAGMA main.table_info({table})"))
            db.execute(f"INSERT INTO main.{table} SELECT {names} FROM today.{table}")
        for mirror_id, notes in db.execute("SELECT * FROM main.target_notes").fetchall():
            old = msgspec.msgpack.decode(notes)
            del old["folder"], old["visibility"]
            query = "UPDATE main.target_notes SET notes = ? WHERE mirror_id = ?"
            db.execute(query, (msgspec.msgpack.encode(old), mirror_id))


def test_an_upgrade_holds_only_what_is_private_or_replaced(new_daemon, https, folder):
    fleet = Fleet(new_daemon(), https, folder)
    app, copied, private, replaced = repos = [fleet.repo(name) for name in "acpr"]
    off = fleet.repo("off")
    fleet.start().settled(*repos, off)
    off.ctl("disable")
    fleet.daemon.stop()
    as_stored_by_schema_2(fleet.daemon.folder / "state/mirrord.db")
    https.public |= {repo.target.path.name for repo in (app, copied, private)}
    shutil.copytree(copied.source.path.rename(folder / "old-disk"), copied.source)
    (private.source.path / "hooks/post-receive.d").mkdir(parents=True)
    (private.source.path / "hooks/post-receive.d/gitea").touch()
    shutil.rmtree(replaced.source)
    for repo in repos:
        Repo(repo.source.path).commit()
    fleet.daemon.start()
    assert [code(repo.sync()) for repo in repos] == [None, None, "would_publish", "source_replaced"]
    fleet.daemon.wait(lambda: off.view()["source_public"] is not None)
    shutil.copytree(off.source.path.rename(folder / "original"), off.source)
    off.source.commit("fork")
    off.ctl("enable")
    assert code(off.sync()) == "source_replaced"


@pytest.mark.parametrize("fixture", RELEASED_DATABASES, ids=lambda path: path.stem)
def test_a_released_database_opens_whole(new_daemon, folder, fixture):
    expected = json.loads(fixture.with_suffix(".json").read_text())
    daemon = new_daemon(config=os.devnull, deny_hosts="*")
    (daemon.folder / "state").mkdir()
    with closing(Database(Path(shutil.copy(fixture, daemon.folder / "state/mirrord.db")))) as db:
        key, stored = (
            trio.run(Vault(SECRET_KEY, folder).read_key),
            trio.run(db.run, mirrors.load_all),
        )
        named = trio.run(db.run, credentials.load_all)
        secrets = [key.credential_of(holder) for holder in (*stored, *named.values())]
        kept = [trio.run(db.run, ledgers.load, mirror.id) for mirror in reversed(stored)]
    assert all(secret == TOKEN.encode() or b"PRIVATE KEY" in secret for secret in secrets)
    assert [len(ledger.confirmed) for ledger in kept] == expected["confirmed"]
    assert [bool(ledger.notes.hold) for ledger in kept] == expected["held"]
    daemon.start()
    for before, now in zip(expected["mirrors"], daemon.json("status"), strict=True):
        assert before.pop("options").items() <= now["options"].items()
        assert before.items() <= now.items()
        assert daemon.json("log", now["id"])
