"""Whether a source is marked public, by git's own file for "anyone may read this"."""

import os

from mirrord.model.refs import PublicMark
from mirrord.repo.config import gitea

_MARK = b"/git-daemon-export-ok"
_SOFT_SERVE_HOOK = b"/hooks/post-receive.d/soft-serve"


def is_marked(repo: bytes) -> bool:
    return os.path.exists(repo + _MARK)


def read_mark(repo: bytes) -> PublicMark:
    """Tell whether the source is public, known to be private, or neither."""
    if is_marked(repo):
        return "public"
    # These servers keep the mark in exactly their public repositories.
    server_marks = (
        gitea.has_own_hook(repo)
        or os.path.lexists(repo + _SOFT_SERVE_HOOK)
        or gitea.home_with_central_hooks(repo)
    )
    return "private" if server_marks else "unmarked"
