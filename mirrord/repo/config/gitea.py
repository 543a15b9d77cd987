"""Finds the HOME that Gitea or Forgejo gives git. The .gitconfig there can hide refs.

The server's hook in each repository names app.ini, and app.ini gives the home: HOME_PATH, under
APP_DATA_PATH, under WORK_PATH. In a container these paths are not the host's. There the files are
found from the one folder that is known on both sides, the root of the repositories.
"""

import os
import re
import shlex
from collections.abc import Iterator

from mirrord.repo.config.files import Closed, ConfigFiles, undecided
from mirrord.text import readable

_HOOKS = (b"/hooks/post-receive.d/gitea", b"/hooks/post-receive.d/forgejo")
_MAX_HOOK = 16 * 1024
_MAX_APP_INI = 2**20
_MAX_PATH = 4096
# From the root of the repositories: by default, in the rootless image, and in the other image.
_USUAL_HOMES = (b"../home", b"../../home", b"../../gitea/home")


def find_home(files: ConfigFiles) -> bytes | None:
    """Find the HOME that Gitea or Forgejo gives git for this repository.

    Returns None for a repository of any other server, or if the server's files are not on this
    machine. Raises a Failure if app.ini is here, and the home cannot be found.
    """
    scripts = (files.read(files.repo.path + hook, _MAX_HOOK) for hook in _HOOKS)
    app_ini = next(filter(None, (_named_in(script) for script in scripts if script)), None)
    if app_ini is None:
        return home_with_central_hooks(files.repo.path)
    # The server writes .gitconfig at each start, which tells its home from any other folder.
    usual = (home for home in _usual_homes(files.repo.path) if files.exists(home + b"/.gitconfig"))
    try:
        configured = list(_configured_homes(files, app_ini, _root_of(files.repo.path)))
    except Closed:
        # app.ini contains the server's secrets. It may stay closed if the home is in a usual place.
        if home := next(usual, None):
            return home
        raise
    home = next(filter(files.exists, configured), None) or next(usual, None)
    if home or not configured:
        return home
    raise undecided(
        b"the .gitconfig of Gitea or Forgejo",
        f"the server's home was not found from {readable(app_ini)}, which its hook names",
        f"Make {shlex.quote(readable(configured[0]))} a link to the folder that the server's "
        "HOME_PATH is on this machine.",
    )


def home_with_central_hooks(repo: bytes) -> bytes | None:
    """Find the home of a newer Forgejo, which keeps its hooks there and not in repositories."""
    homes = filter(os.path.isdir, _usual_homes(repo))
    return next((h for h in homes if any(os.path.lexists(h + hook) for hook in _HOOKS)), None)


def has_own_hook(repo: bytes) -> bool:
    """Whether the repository has Gitea's or Forgejo's hook."""
    return any(os.path.lexists(repo + hook) for hook in _HOOKS)


def _usual_homes(repo: bytes) -> list[bytes]:
    return [_resolve(_root_of(repo), home) for home in _USUAL_HOMES]


def _root_of(repo: bytes) -> bytes:
    """Repositories are at ROOT/owner/name.git."""
    return os.path.dirname(os.path.dirname(repo))


def _named_in(script: bytes) -> bytes | None:
    """The path of app.ini, from a line such as `/usr/bin/gitea hook --config=PATH post-receive`."""
    option = re.search(rb"--config[= ]([^\s\0][^\n\0]*)", script)
    try:
        return (
            _resolve(b"/", os.fsencode(shlex.split(os.fsdecode(option[1]))[0])) if option else None
        )
    except ValueError:  # an unclosed quote, so the script does not run either
        return None


def _configured_homes(files: ConfigFiles, app_ini: bytes, root: bytes) -> Iterator[bytes]:
    """Where app.ini puts the home, the likelier place first. Nothing if app.ini is not found."""
    # Such as gitea/conf/app.ini or custom/conf/app.ini, in the volume with the repositories.
    in_volume = app_ini.split(b"/")[-3:]
    for path in (app_ini, *(_resolve(root, up, *in_volume) for up in (b"../..", b".."))):
        if (content := files.read(path, _MAX_APP_INI)) is not None:
            settings = _parse_ini(content)
            # Without WORK_PATH, app.ini is taken to be in its default place, custom/conf.
            work = _resolve(app_ini, settings.get((b"", b"WORK_PATH"), b"../../.."))
            data = _resolve(work, settings.get((b"server", b"APP_DATA_PATH"), b"data"))
            home = _resolve(data, settings.get((b"git", b"HOME_PATH"), b"home"))
            default_root = data + b"/gitea-repositories"
            their_root = _resolve(work, settings.get((b"repository", b"ROOT"), default_root))
            on_host = _resolve(root, os.path.relpath(home, their_root))
            yield from (home, on_host) if path == app_ini else (on_host, home)
            return


def _parse_ini(content: bytes) -> dict[tuple[bytes, bytes], bytes]:
    """Values by section and key. configparser can be made to hang, and its errors quote lines."""
    settings, section = {}, b""
    for line in map(bytes.strip, content.removeprefix(b"\xef\xbb\xbf").splitlines()):
        if line.startswith(b"["):
            section = line[1:].partition(b"]")[0].strip()
        elif len(line) < _MAX_PATH and (entry := re.match(rb"(\w+)\s*[=:]\s*([^\0]*)", line)):
            quoted = re.match(rb"""(["'`])(.*?)\1""", entry[2])
            if value := quoted[2] if quoted else re.split(rb"[#;]", entry[2])[0].strip():
                settings[section, entry[1]] = value
    return settings


def _resolve(base: bytes, *paths: bytes) -> bytes:
    return os.path.normpath(os.path.join(base, *paths))
