"""Whether a source is marked public, by git's own file for "anyone may read this"."""

import os

from mirrord.model import PublicMark

_MARK = b"/git-daemon-export-ok"
# These servers keep the mark in exactly their public repositories. Each is known by its hook.
_MARKING_SERVERS = (b"gitea", b"forgejo", b"soft-serve")


def is_marked(repo: bytes) -> bool:
    return os.path.exists(repo + _MARK)


def read_mark(repo: bytes) -> PublicMark:
    if is_marked(repo):
        return "public"
    hooks = (repo + b"/hooks/post-receive.d/" + server for server in _MARKING_SERVERS)
    return "private" if any(map(os.path.lexists, hooks)) else "unmarked"
