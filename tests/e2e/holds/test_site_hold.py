"""Many default branches that are rewound together hold further drops on the whole site."""

import re
import subprocess

import pytest

from tests.e2e.monitoring.test_alerts import Inbox
from tests.support.daemon import BIN, as_user, code
from tests.support.repos import OWNER


@pytest.fixture
def site(fleet, directory):
    """Fourteen repositories under one rule, all in sync, and an alert channel."""
    fleet.inbox, fleet.repos = Inbox(directory), [fleet.repo(f"app{n}") for n in range(14)]
    fleet.daemon.configure(socket_mode="0666")
    fleet.start().until_synced(*fleet.repos)
    # The rule refuses everything until its credential is set, which must raise no alert.
    fleet.write(top=f'alert_command = "{fleet.inbox.command}"').daemon.ctl("reload")
    return fleet


def rewind(site, repos):
    """Rewinds each default branch, syncs them all at once, and returns the held repositories."""
    for repo in repos:
        repo.source.amend()
    site.daemon.run("sync", "--all", "--wait")
    return [repo for repo in repos if repo.target.tip() != repo.source.tip()]


def test_one_alert_and_one_approval_for_the_whole_site(root, site, source, https):
    daemon, [*attacked, bystander] = site.daemon, site.repos
    source.commit("topic")
    by_hand = daemon.add(source, https).until_synced()
    held = rewind(site, attacked)
    assert len(held) >= len(attacked) - 9
    assert {code(repo.view()) for repo in held} == {"site_hold"}
    assert "`mirrorctl approve`" in site.inbox.expect(daemon, "held")["text"]

    # The hold outlasts a restart and the hour. It stops any drop, and nothing else.
    daemon.sql("UPDATE default_branch_drop SET at = at - 3600")
    daemon.restart()
    source.set({"topic": None})
    source.commit()
    assert re.search("delete +held", daemon.ctl("sync", by_hand.id, "--dry-run").stdout)
    assert (code(by_hand.sync()), by_hand.target.tip()) == ("site_hold", source.tip())
    bystander.source.push_commit()
    bystander.until_synced()
    assert [c["code"] for c in daemon.json("health", status=3)["concerns"]] == ["site_hold"]
    for command in (("approve", by_hand.id, "--yes"), ("approve", "--yes")):
        refused = daemon.ctl(*command, status=1, prefix=as_user(OWNER))
        assert "only an administrator" in refused.stderr
    assert by_hand.target.tip("topic")

    approved = {plan["id"] for plan in daemon.json("approve", "--yes")}
    assert approved == {repo.id for repo in (*held, by_hand)}
    site.until_synced(*site.repos)
    by_hand.until_synced()
    assert rewind(site, [bystander]) == []
    daemon.ctl("health")
    daemon.ctl("approve", "--yes", status=2)
    site.inbox.expect(daemon, "held", "recovered")


def approve_after(daemon, meanwhile):
    """Runs `meanwhile` while `approve` waits for its answer. Returns its exit status and errors."""
    with subprocess.Popen(
        [BIN / "mirrorctl", "approve"],
        env=daemon.env,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as asking:
        assert asking.stderr.read(len("Let this through?")) == "Let this through?"
        meanwhile()
        _, said = asking.communicate("y\n")
    return asking.returncode, said


def test_a_plan_that_has_changed_stays_held_and_the_others_are_approved(site):
    changed, *others = held = rewind(site, site.repos)
    status, said = approve_after(site.daemon, lambda: rewind(site, [changed]))
    assert status == 1
    assert f"{len(others)} of {len(held)} mirrors were approved" in said
    assert f"`mirrorctl approve {changed.id}`" in said
    site.until_synced(*others)
    assert code(changed.sync()) == "site_hold"


def test_the_approval_covers_only_what_was_shown(site):
    daemon, [*attacked, late] = site.daemon, site.repos
    held = rewind(site, attacked)
    status, said = approve_after(daemon, lambda: rewind(site, [late]))
    assert (status, "1 mirror since then" in said) == (1, True)
    site.until_synced(*held)
    assert code(late.sync()) == "site_hold"
    assert rewind(site, held[:1]) == held[:1]

    daemon.ctl("approve", "--rule", "all", "--yes")
    site.until_synced(*site.repos)
    daemon.ctl("health")
    site.inbox.expect(daemon, "held", "recovered")


def test_nine_rewinds_pass_and_a_hold_with_all_undone_can_be_ended(site):
    daemon, tenth = site.daemon, site.repos[9]
    assert rewind(site, site.repos[:9]) == []
    daemon.ctl("health")
    assert rewind(site, [tenth]) == [tenth]
    tenth.source.set({"main": tenth.target.tip()})
    assert code(tenth.sync()) is None
    daemon.ctl("health", status=3)
    assert daemon.json("approve", "--yes") == []
    daemon.ctl("health")
