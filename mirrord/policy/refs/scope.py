"""Which refs a mirror covers. A ref out of scope is neither sent nor deleted."""

import fnmatch
import re
from collections.abc import Collection, Iterable

from mirrord.errors import BadInput
from mirrord.model.codes import Code
from mirrord.model.mirror import Options
from mirrord.model.refs import Snapshot
from mirrord.text import readable

OWN_NAMESPACE = b"refs/mirrord/"
MAX_PATTERNS = 200

# Refs that GitHub, Bitbucket, GitLab, Gitea, Gerrit or git itself manages.
_SERVER_NAMESPACE = re.compile(
    rb"refs/(pull|pull-requests|merge-requests|pipelines|environments|keep-around|tmp|remotes"
    rb"|for|changes|meta|users|groups|sequences|draft-comments|starred-changes|cache-automerge"
    rb"|workloads|namespaces|stash)(/|$)"
)
# What git strips from a name when it serves a namespace. Namespaces can be nested.
_GIT_NAMESPACES = re.compile(rb"^(?:refs/namespaces/[^/]+/)+")


def is_servers_own(name: bytes) -> bool:
    """Whether the ref is in a namespace that a git server manages, such as refs/pull/."""
    return bool(_SERVER_NAMESPACE.match(name))


def is_journaled(name: bytes) -> bool:
    """Whether a source's journal records this ref. It leaves out a server's own, and mirrord's."""
    return not (name.startswith(OWN_NAMESPACE) or is_servers_own(name))


class Scope:
    """Decides by a ref's name whether a mirror covers it. The first rule that applies wins:

    1. Symbolic, hidden and excluded refs, and mirrord's own, are out.
    2. A ref that matches `include` is in.
    3. Refs that a server manages are out.
    4. Any other ref is in, unless `only` is set and does not match it.

    An encrypted mirror covers every ref that is not symbolic, unless `only` or `exclude` say no.
    """

    def __init__(
        self, options: Options, source: Snapshot, target_symrefs: Collection[bytes] = ()
    ) -> None:
        self._only = _compile(options.only) if options.only else None
        self._include = _compile(options.include) if options.include else None
        self._exclude = _compile(options.exclude) if options.exclude else None
        self._is_encrypted = options.encrypt
        self._hide_rules = source.hide_rules
        self.target_symrefs = frozenset(target_symrefs)
        self.symbolic = source.symbolic | self.target_symrefs

    def covers(self, name: bytes) -> bool:
        return name not in self.symbolic and self.wants(name)

    def wants(self, name: bytes) -> bool:
        """Whether the ref would be covered if it were not symbolic."""
        if self._is_encrypted:
            return self.passes_filters(name)
        if name.startswith(OWN_NAMESPACE) or self.excludes(name):
            return False
        if self._hide_rules and self.hides(name):
            return False
        if self._include and self._include.match(name):
            return True
        return not _SERVER_NAMESPACE.match(name) and (
            self._only is None or bool(self._only.match(name))
        )

    def passes_filters(self, name: bytes) -> bool:
        """Whether `only` and `exclude` allow the ref. An encrypted mirror has no other rule."""
        return not self.excludes(name) and (self._only is None or bool(self._only.match(name)))

    def may_cover_below(self, directory: bytes) -> bool:
        """Whether a ref in this directory could be in scope. If in doubt, the answer is yes."""
        return not directory.startswith(OWN_NAMESPACE) and (
            self._include is not None or not _SERVER_NAMESPACE.match(directory)
        )

    def excludes(self, name: bytes) -> bool:
        return bool(self._exclude and self._exclude.match(name))

    def hides(self, name: bytes) -> bool:
        """Whether the source hides the ref from clones of the repository, or of its namespace."""
        inner = _GIT_NAMESPACES.sub(b"", name)
        return self._is_hidden(name, name) or (inner != name and self._is_hidden(name, inner))

    def _is_hidden(self, full_name: bytes, served_as: bytes) -> bool:
        """Apply git's hideRefs: whole path components match, the last rule wins, `!` reveals.

        A rule matches the name under which the ref is served, or with `^` its full name.
        """
        for rule in reversed(self._hide_rules):
            pattern = rule.removeprefix(b"!")
            name = full_name if pattern.startswith(b"^") else served_as
            prefix = pattern.removeprefix(b"^").rstrip(b"/")
            if name == prefix or name.startswith(prefix + b"/"):
                return not rule.startswith(b"!")
        return False


def check_patterns(options: Options) -> None:
    """Raise BadInput if there are too many patterns, or if a pattern can match no ref."""
    patterns = options.only + options.include + options.exclude
    if len(patterns) > MAX_PATTERNS:
        raise BadInput(Code.BAD_PATTERN, f"a mirror can have at most {MAX_PATTERNS} patterns")
    for pattern in patterns:
        shown = readable(pattern)[:300]
        if not re.fullmatch(r"[^\x00-\x20\x7f?\[\\:^~]{1,300}", pattern):
            fault, hint = "cannot match a ref name", "The only wildcard is *."
        elif not pattern.startswith(("refs/", "*")):
            fault, hint = "is not a full ref name", f"For a branch, write refs/heads/{shown}."
        elif pattern.endswith("/") or re.fullmatch(r"refs/[^/*]+(?<!stash)", pattern):
            fault, hint = (
                "names a directory of refs",
                f"For all refs in it, write {shown.rstrip('/')}/*.",
            )
        else:
            continue
        raise BadInput(Code.BAD_PATTERN, f"the pattern '{shown}' {fault}", hint)


def _compile(patterns: Iterable[str]) -> re.Pattern[bytes]:
    # fnmatch's translation does not backtrack, however many stars a pattern has.
    return re.compile("|".join(map(fnmatch.translate, patterns)).encode())
