"""Sources that use SHA-256 or reftables."""

import os
import random
import subprocess
import threading
from pathlib import Path

import pytest

from mirrord.repo.refs.reftable import Reftables
from tests.conftest import require
from tests.support import lfs
from tests.support.daemon import code
from tests.support.repos import ENV, Source, owned_by

SHA256, REFTABLE = "--object-format=sha256", "--ref-format=reftable"
# `.ci/newer-git` puts one there.
NEWER = ENV | {"PATH": f"{Path(__file__).parents[2]}/.venv/git/bin:{ENV['PATH']}"}


@pytest.fixture
def tabled(folder):
    probe = ["git", "init", "-q", "--template=", REFTABLE, folder / "probe"]
    require(subprocess.run(probe, env=NEWER, check=False).returncode == 0, "git 2.45")

    def make(*options):
        made = Source(folder / "tabled.git", REFTABLE, *options, env=NEWER)
        made.commit()
        return made

    return make


@pytest.fixture
def newer_daemon(new_daemon):
    daemon = new_daemon()
    daemon.env["PATH"] = NEWER["PATH"]
    return daemon.start()


def read(repo):
    git_dir = os.open(repo, os.O_RDONLY)
    try:
        return Reftables(git_dir, follow_links=False).read(())
    finally:
        os.close(git_dir)


def as_text(refs):
    return {name.decode(): value.decode() for name, value in refs.items()}


def go_through_every_change(mirror):
    source, target = mirror.source, mirror.target
    source.push_commit("topic")
    source.push_commit()
    mirror.settled()
    source.git("tag", "-a", "-m", "release", "v1", "main")
    source.set({"twin": source.tip("topic")})
    source.git("pack-refs", "--all")
    mirror.sync()
    theirs = target.commit()
    source.amend()
    source.set({"topic": None})
    assert mirror.sync()["state"] == "synced"
    assert (target.mirrored_refs(), target.rescued()) == (
        source.refs(),
        [("refs/heads/main", theirs)],
    )
    target.fsck()


def test_a_sha256_source_is_mirrored(daemon, server, folder):
    source = Source(folder / "new.git", SHA256)
    source.commit()
    go_through_every_change(daemon.add(source, server, target=server.new_repo(None, SHA256)))


@pytest.mark.parametrize("options", [(), (SHA256,)])
def test_a_reftable_source_is_mirrored(newer_daemon, tabled, https, options):
    target = https.new_repo(None, *options)
    go_through_every_change(newer_daemon.add(tabled(*options), https, target=target))


def test_another_users_sha256_source_goes_in_steps_with_its_lfs(daemon, https, folder, root):
    source, target = Source(folder / "new.git", SHA256), https.new_repo(None, SHA256)
    target.git("config", "receive.maxInputSize", "300k")
    api = lfs.BatchApi(https)
    lfs.commit_objects(source, b"content")
    source.grow(4, 100_000)
    view = daemon.add(owned_by(12345, source), https, target=target).sync()
    assert (view["state"], target.refs(), api.holds(b"content")) == ("synced", source.refs(), True)


@pytest.mark.parametrize("sha256_side", ["source", "target"])
def test_a_target_with_another_hash_is_named(daemon, https, folder, sha256_side):
    source = Source(folder / "new.git", *[SHA256] * (sha256_side == "source"))
    source.commit()
    target = https.new_repo(None, *[SHA256] * (sha256_side == "target"))
    view = daemon.add(source, https, target=target).sync()
    assert code(view) == "hash_mismatch"
    assert {"source": "source uses SHA-256", "target": "a SHA-256 repo"}[sha256_side] in str(view)


def test_a_sha256_source_that_lost_its_config_drops_nothing(daemon, https, folder):
    source = Source(folder / "new.git", SHA256)
    source.commit()
    mirror = daemon.add(source, https, target=https.new_repo(None, SHA256)).settled()
    before = source.refs()
    (source.path / "config").unlink()
    assert mirror.sync()["state"] != "synced"
    assert mirror.target.refs() == before


@pytest.mark.parametrize(
    "config",
    ["repositoryformatversion = 1\n[extensions]\nfuture = 1", "repositoryformatversion = 2"],
)
def test_a_source_too_new_for_git_says_so(mirror, source, config):
    (source.path / "config").write_text(f"[core]\n{config}\n")
    view = mirror.sync()
    assert code(view) == "source_unsupported"
    assert "too new for the installed git" in view["error"]["message"]


@pytest.mark.parametrize("options", [(), (SHA256,)])
@pytest.mark.parametrize("block_size", ["256", "4096"])
def test_reftables_read_as_git_reads_them(tabled, options, block_size):
    source, dice = tabled(*options), random.Random(5)
    source.git("config", "reftable.blockSize", block_size)
    source.git("config", "core.logAllRefUpdates", "always")
    source.git("tag", "-a", "-m", "peeled", "v1", "main")
    source.git("symbolic-ref", "refs/heads/alias", "refs/heads/dangling")
    values = [source.commit() for _ in range(3)] + [source.tip("refs/tags/v1"), None]
    for count in (3000, 1, 5, 300, 2, 40, 1):
        source.set(
            {f"refs/tags/é/{dice.randrange(4000)}": dice.choice(values) for _ in range(count)}
        )
        snapshot = read(source)
        assert (as_text(snapshot.refs), snapshot.damage) == (source.refs(), {})
    source.git("reflog", "expire", "--expire=all", "refs/heads/main")
    snapshot = read(source)
    assert (as_text(snapshot.refs), snapshot.default_branch) == (source.refs(), b"refs/heads/main")
    assert snapshot.symbolic == {b"refs/heads/alias"}


def test_no_reading_is_fooled_while_git_compacts(tabled):
    source = tabled()
    steady = {f"refs/tags/t{number}": source.tip() for number in range(300)}
    source.set(steady)
    writer = threading.Thread(target=lambda: [source.commit() for _ in range(40)])
    writer.start()
    while writer.is_alive():
        assert steady.items() <= as_text(read(source).refs).items()


DAMAGE = {
    "list empty": lambda listing, tables: listing.write_text(""),
    "list gone": lambda listing, tables: listing.unlink(),
    "last line gone": lambda listing, tables: listing.write_text(f"{tables[0].name}\n"),
    "first line gone": lambda listing, tables: listing.write_text(f"{tables[-1].name}\n"),
    "table empty": lambda listing, tables: tables[0].write_text(""),
    "table gone": lambda listing, tables: tables[-1].unlink(),
    "table cut": lambda listing, tables: os.truncate(tables[0], 8192),
    "block zeroed": lambda listing, tables: tables[0].write_bytes(
        (data := tables[0].read_bytes())[:4096] + bytes(4096) + data[8192:]
    ),
    "config gone": lambda listing, tables: (listing.parents[1] / "config").unlink(),
}


def test_damaged_reftables_drop_nothing(newer_daemon, tabled, https):
    source = tabled()
    source.set({f"b{number}": source.tip() for number in range(400)})
    source.git("pack-refs")
    source.commit()
    mirror, before = newer_daemon.add(source, https).settled(), source.refs()
    listing = source.path / "reftable/tables.list"
    tables = [listing.with_name(name) for name in listing.read_text().split()]
    sound = {path: path.read_bytes() for path in (listing, *tables, source.path / "config")}
    for name, damage in DAMAGE.items():
        damage(listing, tables)
        assert (name, code(mirror.sync()), mirror.target.refs()) == (name, "source_damaged", before)
        for path, content in sound.items():
            path.write_bytes(content)
    assert mirror.sync()["state"] == "synced"


def test_the_sweep_follows_a_source_through_its_migration(new_daemon, source, tabled, https):
    daemon = new_daemon(sweep_interval="100ms")
    daemon.env["PATH"], source.env = NEWER["PATH"], NEWER
    source.commit("old")
    source.git("pack-refs", "--all")
    mirror = daemon.start().add(source, https, "--no-hook").settled()
    source.git("refs", "migrate", REFTABLE)
    source.set({"old": None})
    source.commit()
    mirror.settled()
