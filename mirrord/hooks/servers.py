"""Installs and removes our hook at the path where each kind of git server looks for it."""

import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import Struct

from mirrord import tally
from mirrord.errors import BadInput, Failure, NotFound
from mirrord.hooks import script
from mirrord.model.codes import Code
from mirrord.repo.config import gitea
from mirrord.repo.config.files import ConfigFiles
from mirrord.repo.locate import find_git_dir, gerrit_site_above
from mirrord.repo.search import find_repositories
from mirrord.repo.servers import gitolite, soft_serve
from mirrord.text import quote, readable
from mirrord.users import acting_as

_NAME = "post-receive"
# The name sorts first, because GitLab stops at the first hook that fails.
_AMONG_OTHERS = "post-receive.d/00-mirrord"
_DISPATCHERS = ("gitea", "forgejo", "soft-serve")
_NO_HOME = b"/nonexistent"
_HOOKS_DONE = "hooks done"
_MAY_MOVE_HOOKS = re.compile(rb"hookspath|include", re.IGNORECASE)


class Report(Struct):
    """What a change to a whole server did."""

    # The hooks that were written or removed.
    hooks: list[Path] = []
    notes: list[str] = []
    failures: list[Failure] = []


def install(repo: bytes, socket: Path) -> Path:
    """Install a repository's hook, and return the hook's path."""
    with _hook_paths_of(repo) as (hook, *others):
        for other in others:
            script.remove(other)
        script.install(hook, socket)
    return hook


def remove(repo: bytes) -> tuple[Path, bool]:
    """Remove a repository's hook. Return its path, and whether our hook was there."""
    with _hook_paths_of(repo) as paths:
        removed = [script.remove(hook) for hook in paths]
        return paths[0], any(removed)


def socket_of(repo: bytes) -> str | None:
    """Return the socket that the repository's own hook notifies, or soft-serve's global one."""
    with _hook_paths_of(repo) as paths:
        hooks = paths + soft_serve.global_hooks_for(repo)
        return next(filter(None, map(script.socket_in, hooks)), None)


def may_have_a_global_hook(repo: bytes) -> bool:
    """Return whether the server may run a hook that is not in the repository."""
    git_dir = Path(os.fsdecode(repo))
    return _is_gitlabs(git_dir) or bool(gerrit_site_above(repo)) or not (git_dir / "hooks").exists()


def change_server(kind: str, path: Path, socket: Path | None) -> Report:
    """Install the hooks for a whole server, or remove them if `socket` is None."""
    if not path.is_dir():
        raise NotFound(Code.NOT_FOUND, f"the directory {readable(str(path))} was not found")
    if kind == "gitolite":
        return _change_gitolite(path, socket)
    if kind == "gitlab":
        return _change_one(path, path / _AMONG_OTHERS, socket)
    if kind == "gerrit":
        return _change_one(path, _gerrit_hook(path), socket)
    if kind == "soft-serve" and (data := soft_serve.data_directory_at(path)):
        return _change_soft_serve(data, socket)
    has_central_hooks = kind == "forgejo" and (path / "hooks/post-receive.d").is_dir()
    if has_central_hooks and not find_git_dir(bytes(path)):
        return _change_one(path, path / "hooks" / _AMONG_OTHERS, socket)
    report = Report()
    found = find_repositories(bytes(path))
    if not found.repos:
        raise NotFound(Code.NOT_FOUND, f"no repository was found under {readable(str(path))}")
    for directory, why in found.unreadable.items():
        report.notes.append(f"{readable(directory)} was not searched: {why}")
    for repo in tally.each(sorted(found.repos), _HOOKS_DONE):
        with _recording_failure(report):
            _change_repository(repo, socket, report)
    if socket:
        report.notes.append(
            "Run this again for new repositories; until then they rely on watching or the sweep."
        )
    return report


def _change_repository(repo: bytes, socket: Path | None, report: Report) -> None:
    hook, changed = (install(repo, socket), True) if socket else remove(repo)
    # With core.hooksPath, repositories can share a hook.
    if changed and hook not in report.hooks[-1:]:
        report.hooks.append(hook)


def _change_one(server: Path, hook: Path, socket: Path | None, *, common: bool = False) -> Report:
    with _as_owner_of(server):
        if socket:
            script.install(hook, socket, common=common)
            return Report([hook])
        return Report([hook] if script.remove(hook) else [])


def _change_soft_serve(data: Path, socket: Path | None) -> Report:
    """Change the global hook, and those hooks of ours that repositories already have."""
    report = _change_one(data, data / soft_serve.GLOBAL_HOOK, socket)
    for repo in sorted(find_repositories(bytes(data / soft_serve.REPOSITORIES)).repos):
        if os.path.lexists(Path(os.fsdecode(repo), "hooks", _AMONG_OTHERS)):
            with _recording_failure(report):
                _change_repository(repo, socket, report)
    return report


def _change_gitolite(home: Path, socket: Path | None) -> Report:
    """Change gitolite's common hook, and its link in each repository.

    The links are those that `gitolite setup --hooks-only` makes. Unlike that command, this does not
    replace a repository's own hook.
    """
    with _as_owner_of(home):
        rc = _gitolite_rc(home)
        admin_base = home / ".gitolite/hooks/common" / _NAME
        # gitolite links the hooks from both directories, and prefers those in its admin base.
        local = rc.get("LOCAL_CODE")
        common = local / "hooks/common" / _NAME if local and not admin_base.exists() else admin_base
        repos = find_repositories(bytes(rc.get("GL_REPO_BASE", home / "repositories"))).repos
    report = _change_one(home, common, socket, common=True)
    for repo in tally.each(sorted(repos), _HOOKS_DONE):
        link = Path(os.fsdecode(repo), "hooks", _NAME)
        with _recording_failure(report):
            with _as_owner_of(home):
                linked = link.is_symlink() and link.resolve() == common.resolve()
                own = not linked and script.has_foreign(link)
                if not (linked or own) and socket:
                    script.remove(link)
                    link.parent.mkdir(exist_ok=True)
                    link.symlink_to(common)
                elif linked and not socket:
                    script.unlink_common(link, local and local / "hooks/multi-hook-driver")
            if own or not (linked or socket):
                _change_repository(repo, socket, report)
    return report


def _gitolite_rc(home: Path) -> dict[str, Path]:
    """Return the paths that .gitolite.rc sets."""
    try:
        return gitolite.paths_in((home / ".gitolite.rc").read_bytes(), home)
    except FileNotFoundError:
        hint = "PATH is the home directory of gitolite's user."
        raise BadInput(Code.BAD_USAGE, f"{readable(str(home))} has no .gitolite.rc", hint) from None


def _gerrit_hook(site: Path) -> Path:
    config = site / "etc/gerrit.config"
    if not config.exists():
        cause = f"{readable(str(site))} has no etc/gerrit.config"
        raise BadInput(Code.BAD_USAGE, cause, "PATH is Gerrit's site.")
    option = f"--file={config}"
    with _explained(site):
        directory = _git("config", option, "--default=hooks", "hooks.path")
        name = _git("config", option, "--default=ref-updated", "hooks.refUpdatedHook")
    return site / directory / name


@contextmanager
def _hook_paths_of(repo: bytes) -> Iterator[list[Path]]:
    """Yield the path for a repository's hook, followed by other paths where ours may be.

    The block runs as the repository's owner.
    """
    found = find_git_dir(repo)
    if found is None:
        raise NotFound(Code.NOT_FOUND, f"the repository {readable(repo)} was not found")
    git_dir = Path(os.fsdecode(found))
    if gerrit_site_above(found):
        hint = "Run `mirrorctl hook install --server gerrit SITE` once."
        raise Failure(Code.HOOK_FAILED, "Gerrit does not run a repository's own hooks", hint)
    with _explained(git_dir):
        # Forgejo's central hook runs what is in hooks/post-receive.d, and nothing else.
        is_central = bool(gitea.home_with_central_hooks(found))
        directory = git_dir / "hooks" if is_central else _hooks_directory(git_dir)
    with _as_owner_of(git_dir):
        directory = directory.resolve()
        paths = [directory / _NAME]
        if _is_gitlabs(git_dir):
            paths.insert(0, git_dir / "custom_hooks" / _AMONG_OTHERS)
        elif is_central or any(
            (directory / "post-receive.d" / name).exists() for name in _DISPATCHERS
        ):
            paths.insert(0, directory / _AMONG_OTHERS)
        yield paths


def _is_gitlabs(git_dir: Path) -> bool:
    return bool({"@hashed", "@cluster"} & set(git_dir.parts)) or os.path.isdir(
        git_dir / "custom_hooks"
    )


def _hooks_directory(git_dir: Path) -> Path:
    """Return the directory where git looks for hooks, by the config of this process's user.

    Root uses the config of the repository's owner instead.
    """
    home = gitea.home_of_user(os.geteuid() or git_dir.stat().st_uid)
    # For a push, git takes a relative path from the git directory.
    directory = git_dir / _hooks_path(git_dir, home or _NO_HOME)
    if directory.exists() and not directory.is_dir():
        raise OSError(f"core.hooksPath is {directory}, which turns hooks off")
    return directory


def _hooks_path(git_dir: Path, home: bytes) -> str:
    """Return core.hooksPath. A server has thousands of repositories, so git is seldom started."""
    with suppress(Failure):  # git says what is wrong with a file
        if not ConfigFiles.at(bytes(git_dir)).may_contain(_MAY_MOVE_HOOKS, [home]):
            return "hooks"
    asked = ("--type=path", "--default=hooks", "core.hooksPath")
    return _git(f"--git-dir={git_dir}", "config", *asked, home=home)


def _git(*args: str, home: bytes = _NO_HOME) -> str:
    asked = subprocess.run(
        ["git", *args],
        env={"PATH": os.environ.get("PATH", os.defpath), "HOME": os.fsdecode(home)},
        cwd="/",
        capture_output=True,
        timeout=20,
        check=False,
    )
    if asked.returncode:
        raise OSError(quote(asked.stderr))
    return os.fsdecode(asked.stdout.removesuffix(b"\n"))


@contextmanager
def _as_owner_of(directory: Path) -> Iterator[None]:
    """Run the block with the permissions of the directory's owner, if this process is root."""
    with _explained(directory):
        status = directory.stat()
        with acting_as(status.st_uid, status.st_gid):
            yield


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    """Turn an OSError into a Failure that names `path`."""
    try:
        yield
    except OSError as error:
        hint = "Without a hook, changes are mirrored within sweep_interval."
        if isinstance(error, PermissionError):
            hint = f"Run this as root or its owner, who must be able to write the hooks. {hint}"
        cause = readable(f"cannot change the hook of {path}: {error}")
        raise Failure(Code.HOOK_FAILED, cause, hint) from None


@contextmanager
def _recording_failure(report: Report) -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        report.failures.append(failure)
