"""Installs and removes the post-receive hook, since the daemon never writes to a source.

A hook that is already there moves to the folder `hooks.before-mirrord`, among links to its former
neighbours. So it keeps its name, which dispatchers go by, and still finds the files beside it.
"""

import os
import pwd
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mirrord import hook
from mirrord.errors import Failure, NotFound
from mirrord.repo.locate import find_git_dir
from mirrord.text import quote, readable

NAME = "post-receive"
_SHEBANG = "#!/bin/sh\n"
_OUR_PART = re.compile(r"# >>> mirrord.*?# <<< mirrord\n", re.DOTALL)
# Read now: while it acts as a repository's owner, root may be unable to read its own files.
_CLIENT = re.sub(r"\n+", "\n", Path(hook.__file__).read_text().rpartition('"""')[2])


def script(socket: str, python: str = "python3", earlier: Path | None = None) -> str:
    """`python` is for a machine without /usr/bin/python3; `earlier` is from the hook's folder."""
    lines = [
        "# >>> mirrord",
        "# Tells mirrord of the push from the background, so the push never waits or fails.",
        f"socket={shlex.quote(socket)}",
        "python=/usr/bin/python3",
        f'[ -x "$python" ] || python={shlex.quote(python)}',
        f'"$python" -IS -c {shlex.quote(_CLIENT)} "$socket" </dev/null >/dev/null 2>&1 &',
    ]
    if earlier:
        lines += [
            "# The hook that was here before. `mirrorctl hook remove` puts it back.",
            f'earlier="${{0%/*}}"/{shlex.quote(str(earlier))}',
            'if [ -x "$earlier" ]; then exec "$earlier" "$@"; fi',
        ]
    return "\n".join([*lines, "# <<< mirrord\n"])


def install(repo: bytes, socket: Path) -> Path:
    # Not the virtual environment's: whoever pushes may be unable to reach it.
    python = os.path.realpath(sys.executable)
    with _hook_file(repo) as path:
        path.parent.mkdir(parents=True, exist_ok=True)
        text = _text_if_ours(path)
        if text is None and os.path.lexists(path):
            _set_aside(path)
        aside = _aside(path)
        earlier = Path("..", aside.parent.name, NAME) if os.path.lexists(aside) else None
        part = script(str(socket), python, earlier)
        updated = _OUR_PART.sub(lambda _: part, text) if text else _SHEBANG + part
        if updated != text or not os.access(path, os.X_OK):
            _write(path, updated)
        if earlier:
            _link_neighbours(path)
    return path


def remove(repo: bytes) -> tuple[Path, bool]:
    """The hook's path, and whether ours was there."""
    with _hook_file(repo) as path:
        text, aside = _text_if_ours(path), _aside(path)
        if text is None:
            return path, False
        rest = _OUR_PART.sub("", text)
        if rest.strip() == _SHEBANG.strip():
            if os.path.lexists(aside):
                _put_back(path)
            else:
                path.unlink()
        elif os.path.lexists(aside):
            raise _conflict(path, "has lines of someone's own")
        else:
            _write(path, rest)
    return path, True


def _aside(path: Path) -> Path:
    return Path(f"{path.parent}.before-mirrord", NAME)


def _text_if_ours(path: Path) -> str | None:
    text = os.fsdecode(path.read_bytes()) if path.is_file() else ""
    return text if _OUR_PART.search(text) else None


def _set_aside(path: Path) -> None:
    aside = _aside(path)
    if aside.exists() and path.exists() and aside.read_bytes() == path.read_bytes():
        return  # the server has written its own hook again
    if os.path.lexists(aside):
        raise _conflict(path, "is not mirrord's hook")
    aside.parent.mkdir(exist_ok=True)
    aside.parent.chmod(path.parent.stat().st_mode)
    # Linked, not moved, so that no push finds the place empty.
    os.link(path, aside, follow_symlinks=False)
    _link_neighbours(path)


def _link_neighbours(path: Path) -> None:
    for neighbour in path.parent.iterdir():
        link = _aside(path).with_name(neighbour.name)
        if neighbour.suffix != ".sample" and not os.path.lexists(link):
            link.symlink_to(Path("..", path.parent.name, neighbour.name))


def _put_back(path: Path) -> None:
    folder = _aside(path).parent
    for entry in list(folder.iterdir()):
        home = path.with_name(entry.name)
        if entry.is_symlink() and entry.readlink() == Path("..", path.parent.name, entry.name):
            entry.unlink()
        elif entry.name == NAME or not os.path.lexists(home):
            entry.replace(home)
    if not any(folder.iterdir()):
        folder.rmdir()


def _write(path: Path, text: str) -> None:
    draft = path.with_name(f".{NAME}.{os.getpid()}")
    try:
        with open(draft, "xb") as file:
            file.write(os.fsencode(text))
            os.fchmod(file.fileno(), 0o755)
        draft.replace(path.resolve() if _text_if_ours(path) else path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def _hook_file(repo: bytes) -> Iterator[Path]:
    """Root works as the repository's owner, whose links and config could lead anywhere."""
    found = find_git_dir(repo)
    if found is None:
        raise NotFound("not_found", f"the repository {readable(repo)} was not found")
    git_dir = Path(os.fsdecode(found))
    try:
        owner = git_dir.stat()
        switch = os.geteuid() == 0 and owner.st_uid != 0
        folder = _hooks_folder(git_dir, owner if switch else None)
        with _acting_as(owner if switch else None):
            yield folder.resolve() / NAME
    except OSError as error:
        raise Failure(
            "hook_failed",
            f"cannot change the hook of {readable(found)}: {readable(str(error))}",
            "The repository's owner must be able to write to its hooks folder. "
            "Without a hook, changes are mirrored within sweep_interval.",
        ) from None


def _hooks_folder(git_dir: Path, owner: os.stat_result | None) -> Path:
    home = os.path.expanduser("~")
    if owner:
        home = next((u.pw_dir for u in pwd.getpwall() if u.pw_uid == owner.st_uid), "/nonexistent")
    asked = subprocess.run(
        [
            "git",
            f"--git-dir={git_dir}",
            "config",
            "--type=path",
            "--default=hooks",
            "core.hooksPath",
        ],
        env={"PATH": os.environ.get("PATH", os.defpath), "HOME": home},
        cwd="/",
        capture_output=True,
        timeout=20,
        check=False,
    )
    if asked.returncode:
        raise OSError(quote(asked.stderr))
    # For a push, git takes a relative path from the git directory.
    folder = git_dir / os.fsdecode(asked.stdout.removesuffix(b"\n"))
    if folder.exists() and not folder.is_dir():
        raise OSError(f"core.hooksPath is {folder}, which turns hooks off")
    return folder


@contextmanager
def _acting_as(owner: os.stat_result | None) -> Iterator[None]:
    """For this thread alone, since `mirrord run REPO URL` does this beside the running daemon."""
    if owner is None:
        yield
        return
    import ctypes

    libc = ctypes.CDLL(None)
    libc.setfsgid(owner.st_gid)
    libc.setfsuid(owner.st_uid)
    try:
        yield
    finally:
        libc.setfsuid(0)
        libc.setfsgid(os.getegid())


def _conflict(path: Path, fault: str) -> Failure:
    return Failure(
        "hook_failed",
        readable(f"{path} {fault}, and an earlier hook is kept as {_aside(path)}"),
        "Merge the two by hand, remove the earlier one, and try again.",
    )
