"""Settings: a TOML file, overridden by MIRRORD_* variables. No file is needed."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from mirrord.config import values
from mirrord.errors import BadInput
from mirrord.files import read_small_file
from mirrord.model.codes import Code
from mirrord.model.mirror import Rule
from mirrord.text import as_text, readable

SYSTEM_CONFIG = Path("/etc/mirrord")
SYSTEM_SOCKET = Path("/run/mirrord/mirrord.sock")
MAX_TOKEN_FILE = 64 * 1024
_FILE = "mirrord.toml"


class Settings(Struct, frozen=True):
    """Durations are in seconds."""

    socket: Path
    state_dir: Path
    secret_key_file: Path
    # Where a client looks for the daemon, in order.
    client_sockets: tuple[Path, ...] = ()
    max_attempts: int = 8
    retry_base: float = 60
    retry_cap: float = 3600
    outage_probe: float = 300
    allow_insecure: bool = False
    allow_networks: tuple[str, ...] = ()
    allow_hosts: tuple[str, ...] = ()
    deny_hosts: tuple[str, ...] = ()
    # None: this machine's host name and FQDN.
    own_hosts: tuple[str, ...] | None = None
    ca_file: Path | None = None
    socket_mode: int = 0o660
    socket_group: str | None = None
    admin_group: str | None = None
    sweep_interval: float = 60
    stall_timeout: float = 600
    audit_interval: float = 86400
    missing_grace: float = 30 * 86400
    concurrency: int = 256
    concurrency_per_host: int = 64
    pushes_per_minute: tuple[tuple[str, int], ...] = values.PUBLISHED_RATES
    max_push_size: int = 2**30
    # May hold a password.
    proxy: str | None = None
    no_proxy: tuple[str, ...] = ()
    proxy_resolves: tuple[str, ...] = ()
    lfs_store: Path | None = None
    lfs_store_trusted: tuple[str, ...] = ()
    lfs_store_check: Path | None = None
    http_listen: tuple[str, int] | None = None
    http_token_file: Path | None = None
    alert_command: Path | None = None
    # Often a secret too.
    alert_webhook: str | None = None
    log_format: str = "text"
    rules: tuple[Rule, ...] = ()
    # Where they were read from.
    file: Path | None = None
    # There is no file, or it sets nothing.
    blank: bool = False

    def __repr__(self) -> str:
        return "Settings(...)"

    @property
    def database(self) -> Path:
        return self.state_dir / "mirrord.db"


_READERS: dict[str, Callable[[object], object]] = {
    "socket": values.path,
    "state_dir": values.path,
    "secret_key_file": values.path,
    "max_attempts": values.count,
    "retry_base": values.interval,
    "retry_cap": values.interval,
    "outage_probe": values.interval,
    "allow_insecure": values.switch,
    "allow_networks": values.networks,
    "allow_hosts": values.hosts,
    "deny_hosts": values.hosts,
    "own_hosts": values.hosts,
    "ca_file": values.path,
    "socket_mode": values.mode,
    "socket_group": values.group,
    "admin_group": values.group,
    "sweep_interval": values.interval,
    "stall_timeout": values.interval,
    "audit_interval": values.parse_duration,
    "missing_grace": values.interval,
    "concurrency": values.count,
    "concurrency_per_host": values.count,
    "pushes_per_minute": values.rates,
    "max_push_size": values.size,
    "proxy": values.proxy,
    "no_proxy": values.proxy_exceptions,
    "proxy_resolves": values.named_hosts,
    "lfs_store": values.path,
    "lfs_store_trusted": values.repo_patterns,
    "lfs_store_check": values.path,
    "http_listen": values.address,
    "http_token_file": values.path,
    "alert_command": values.path,
    "alert_webhook": values.http_url,
    "log_format": values.choice("text", "json"),
}


def load_settings(file: str | None = None, env: Mapping[str, str] = os.environ) -> Settings:
    path = _find_file(file, env)
    return _assemble(path, _read_file(path) if path else {}, env)


def load_for_client(file: str | None) -> tuple[Settings, BadInput | None]:
    """A daemon that runs on its earlier settings can be reached while the file is wrong."""
    try:
        return load_settings(file), None
    except BadInput as fault:
        path, places = _find_file(file, os.environ), dict[str, Any]()
        with suppress(BadInput):
            content = _read_file(path) if path else {}
            places = {key: content[key] for key in ("socket", "state_dir") if key in content}
        settings = _assemble(path, places, os.environ)
        # Otherwise the fault may hide which daemon is meant.
        if path == SYSTEM_CONFIG / _FILE or len(settings.client_sockets) == 1:
            return settings, None if path and not os.access(path, os.R_OK) else fault
        raise


def read_token(file: Path) -> str:
    try:
        token = as_text(read_small_file(file, MAX_TOKEN_FILE)).strip()
        cause = "it must hold one line"
    except OSError as error:
        token, cause = "", str(error.strerror)
    except UnicodeError:
        token, cause = "", "it must be saved as UTF-8"
    if not (token and token.isprintable()):
        raise BadInput(Code.BAD_SETTING, f"cannot read a token from {readable(str(file))}: {cause}")
    return token


def _find_file(file: str | None, env: Mapping[str, str]) -> Path | None:
    if named := file or env.get("MIRRORD_CONFIG"):
        return Path(named).absolute()
    usual = (folder / _FILE for folder in (_user_config(env), SYSTEM_CONFIG))
    found = next(filter(os.path.exists, usual), None)
    # A service that cannot look into its folder must not run as if that were empty.
    closed = env.get("CONFIGURATION_DIRECTORY") and not os.access(SYSTEM_CONFIG, os.X_OK)
    return found or (SYSTEM_CONFIG / _FILE if closed and SYSTEM_CONFIG.exists() else None)


def _assemble(path: Path | None, content: dict[str, Any], env: Mapping[str, str]) -> Settings:
    given: dict[str, Any] = {}
    for key, value in content.items():
        assert path
        if key == "rule":
            from mirrord.config.rules import read_rules

            given["rules"] = read_rules(value, path)
        else:
            given[key] = _read(key, value, f"{key} in {readable(str(path))}", path.parent)
    for name, value in env.items():
        key = name.removeprefix("MIRRORD_").lower()
        if not name.startswith("MIRRORD_") or key in ("config", "secret_key") or not value:
            continue
        # The Kubernetes tool of the same name shares the prefix, so only a near miss is a typo.
        if key in _READERS or values.nearest(key, [*_READERS, "secret_key"], 0.8):
            given[key] = _read(key, value, readable(name), Path())
    return Settings(**_places(given, env) | given, file=path, blank=not content)


def _read_file(path: Path) -> dict[str, Any]:
    from mirrord.config.toml_file import read_toml

    return read_toml(path)


def _read(key: str, value: object, where: str, base: Path) -> object:
    if key == "secret_key":
        raise BadInput(
            Code.BAD_SETTING,
            f"{where}: the secret key does not belong in the settings file",
            "Use secret_key_file, or the variable MIRRORD_SECRET_KEY.",
        )
    return values.read(_READERS, key, value, where, base, also_known=["rule"])


def _places(given: Mapping[str, Any], env: Mapping[str, str]) -> dict[str, Any]:
    def folder(variable: str) -> Path | None:
        # systemd joins several folders with colons.
        return Path(env[variable].split(":")[0]) if env.get(variable) else None

    state_home = folder("XDG_STATE_HOME") or _home(env) / ".local/state"
    state_dir = given.get("state_dir") or folder("STATE_DIRECTORY") or state_home / "mirrord"
    session = folder("XDG_RUNTIME_DIR")
    socket_dir = folder("RUNTIME_DIRECTORY") or (session / "mirrord" if session else state_dir)
    socket = given.get("socket") or socket_dir / "mirrord.sock"

    system_wide = os.geteuid() == 0 and not env.get("XDG_CONFIG_HOME")
    key_file = (SYSTEM_CONFIG if system_wide else _user_config(env)) / "secret.key"
    if credentials := folder("CREDENTIALS_DIRECTORY"):
        key_file = credentials / "secret_key"

    # The last is where a daemon listens that was started outside a login session.
    candidates = (SYSTEM_SOCKET, socket, state_dir / "mirrord.sock")
    return {
        "socket": socket,
        "state_dir": state_dir,
        "secret_key_file": key_file,
        "client_sockets": (socket,) if "socket" in given else tuple(dict.fromkeys(candidates)),
    }


def _home(env: Mapping[str, str]) -> Path:
    return Path(env.get("HOME") or os.path.expanduser("~"))


def _user_config(env: Mapping[str, str]) -> Path:
    return Path(env.get("XDG_CONFIG_HOME") or _home(env) / ".config") / "mirrord"
