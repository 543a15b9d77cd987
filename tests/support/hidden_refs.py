"""Repositories with a secret ref, and the config files that hide it."""

from tests.support.repos import Repo

OWNER, STRANGER = 4001, 4002
HIDE = "[uploadpack]\nhideRefs = refs/secret\n"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def with_secret(path):
    repo = Repo(path)
    repo.commit()
    repo.commit("refs/secret/plan")
    return repo


def served_by_gitea(repo, app_ini, server="gitea"):
    """Installs the hook by which mirrord recognises Gitea or Forgejo and finds its app.ini."""
    line = f'/usr/local/bin/{server} hook --config="{app_ini}" post-receive'
    write(repo.path / "hooks/post-receive.d" / server, f"#!/usr/bin/env bash\n{line}\n")
    return repo
