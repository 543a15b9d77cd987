"""Each has its own code and hint. The forges' wordings were not tried against the forges."""

import pytest

from mirrord.transport import errors
from tests.support.daemon import code
from tests.support.repos import Source


def test_gitolites_refusals_are_told_apart(daemon, source, shared_server, folder):
    gitolite = shared_server("gitolite")
    guarded = daemon.add(source, gitolite, target=gitolite.new_repo("guarded.git")).settled()
    source.amend()
    views = [guarded.sync()]
    for name in ("readonly", "absent"):
        url = gitolite.url(guarded.target).replace("guarded", name)
        mirror = daemon.add(Source(folder / name), gitolite, url=url)
        views.append(mirror.sync())
    assert list(map(code, views)) == ["branch_protected", "access_denied", "target_not_found"]
    assert len({view["error"]["hint"] for view in views}) == 3


def test_an_expired_token_is_named(mirror, https):
    https.fault = lambda request: request.answer(401, b"Your token has expired.\n")
    view = mirror.sync()
    assert code(view) == "token_expired"
    assert f"mirrorctl set {mirror.id} --token-file" in view["error"]["hint"]


@pytest.mark.parametrize(
    "words",
    [
        "GH006: Protected branch update failed for refs/heads/main.",
        "GitLab: You are not allowed to push code to protected branches on this project.",
        "TF402455: Pushes to this branch are not permitted",
    ],
)
def test_a_protected_branch_is_named(mirror, source, words):
    mirror.target.hook("pre-receive", f"echo '{words}'; exit 1")
    source.commit()
    assert code(mirror.sync()) == "branch_protected"


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (
            "ERROR: The key you are authenticating with has been marked as read only.",
            "access_denied",
        ),
        ("This deploy key does not have write access to this project.", "access_denied"),
        ("Gitea: Deploy Key: 1:key is not authorized to write to acme/app.", "access_denied"),
        ("ERROR: Repository not found.", "target_not_found"),
        ("Gitea: Push to create is not enabled for organizations.", "target_not_found"),
        ("TF401019: The Git repository does not exist or you lack permissions", "target_not_found"),
    ],
)
def test_a_forges_words_over_ssh_give_the_code(words, expected):
    assert errors.from_ssh(words).problem.code == expected


def test_a_token_that_may_be_wrong_in_any_way_is_not_called_expired():
    words = (
        "HTTP Basic: Access denied. The token was either incorrect, expired, or improperly scoped"
    )
    assert errors.from_http(401, words, "").problem.code == "auth_failed"
