"""Tokens that a program prints, and the example of such a program for a GitHub App."""

import base64
import json
import os
import subprocess
import time
from pathlib import Path

import pytest
import trio
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from mirrord.errors import Failure
from mirrord.transport import token_command
from mirrord.transport.token_command import TokenCommand
from tests.conftest import require
from tests.support import lfs
from tests.support.daemon import SECRET_KEY, code
from tests.support.repos import noise
from tests.support.servers import TOKEN, USERNAME, find_program
from tests.support.waiting import wait_for

EXAMPLE = Path(__file__).parents[3] / "contrib/github-app/github-app-token"


class Program:
    """A token command that counts its runs."""

    def __init__(self, directory, script):
        self.path, self._runs = directory / "print token", directory / "runs"
        self._runs.touch()
        self.write(script)

    def write(self, script):
        self.path.write_text(f"#!/bin/sh\necho >> {self._runs}\n{script}\n")
        self.path.chmod(0o755)

    def runs(self):
        return len(self._runs.read_text())

    def command(self, timeout=30):
        return TokenCommand("acme", bytes(self.path), lambda: timeout)


def start_with(fleet, path):
    daemon = fleet.write().daemon.start()
    daemon.ctl("credential", "set", "acme", "--username", USERNAME, "--token-command", path)
    return daemon


def test_one_run_serves_all_mirrors_and_a_refusal_causes_one_more(fleet, https, directory):
    repos = [fleet.repo(f"app{number}") for number in range(5)]
    program = Program(directory, f"env > {directory}/env; echo '{TOKEN}'")
    daemon = start_with(fleet, program.path)
    fleet.until_synced(*repos)
    assert program.runs() == 1
    assert SECRET_KEY not in (directory / "env").read_text()

    https.token = "the-next-token"
    program.write("echo the-next-token")
    for repo in repos:
        repo.source.commit()
    daemon.ctl("sync", "--all", "--wait")
    assert program.runs() == 2
    assert not any(attempt["error"] for repo in repos for attempt in repo.attempts())
    assert str(program.path) in daemon.ctl("credential", "list").stdout

    https.fault = lambda request: request.answer(401, b"not the-next-token")
    view = repos[0].sync()
    assert (code(view), program.runs()) == ("auth_failed", 3)
    assert str(program.path) in view["error"]["hint"]
    assert "the-next-token" not in daemon.log() + json.dumps(view)


def test_a_token_that_expires_between_lfs_requests_is_renewed(fleet, https, directory):
    app, api = fleet.repo("app"), lfs.BatchApi(https)
    lfs.commit_objects(app.source, b"large")
    https.token, program = "first", Program(directory, "echo first")

    def expire(request):
        https.token = TOKEN
        program.write(f"echo '{TOKEN}'")

    api.fault = expire
    start_with(fleet, program.path)
    fleet.until_synced(app)
    assert (api.holds(b"large"), program.runs()) == (True, 2)


def test_a_token_that_expires_before_a_streamed_push_is_renewed(fleet, https, directory):
    app, program = fleet.repo("app"), Program(directory, f"echo '{TOKEN}'")
    start_with(fleet, program.path)
    fleet.until_synced(app)

    def expire(request):
        if request.headers["Transfer-Encoding"]:
            https.token = "the-next-token"
            program.write("echo the-next-token")

    https.fault = expire
    app.source.commit(files=noise(12))
    assert code(app.sync()) in (None, "target_error")
    assert (app.sync()["state"], program.runs()) == ("synced", 2)


def test_a_failing_command_is_not_run_for_every_mirror_nor_quoted(fleet, directory):
    repos = [fleet.repo(f"app{number}") for number in range(8)]
    program = Program(directory, "echo private-out; echo private-err >&2; exit 7")
    daemon = start_with(fleet, program.path)
    daemon.wait(lambda: [view["state"] for view in fleet.views()] == ["retrying"] * 8)
    # A mirror whose command has failed is paused too, if noticing its new source queues it again.
    assert {code(view) for view in fleet.views()} - {"token_command_failed"} == {
        "credential_paused"
    }
    assert "code=token_command_failed" in daemon.log()
    assert program.runs() <= 2
    assert "exited with status 7" in daemon.log()
    assert "private-" not in daemon.log() + json.dumps(fleet.views())
    program.write(f"echo '{TOKEN}'")
    daemon.ctl("sync", 1)
    fleet.until_synced(*repos)


def test_a_command_must_be_an_executable_file(daemon, directory):
    (directory / "text").touch()
    for path in (directory, directory / "text", "echo secret"):
        done = daemon.ctl("credential", "set", "x", "--token-command", path, status=2)
        assert "not a file that the daemon may run" in done.stderr


@pytest.mark.parametrize("script", ["true", "echo a; echo b", "echo 'a b'", "yes", "kill -9 $$"])
def test_output_that_is_not_one_token_is_a_failure(directory, script):
    with pytest.raises(Failure, match="token command"):
        trio.run(Program(directory, script).command().token)


def test_a_command_that_hangs_is_ended_with_its_children(directory):
    program = Program(directory, f"sleep 600 & echo $! > {directory}/child; echo token; wait")
    with pytest.raises(Failure, match="did not finish within 1 s"):
        trio.run(program.command(timeout=1).token)
    command_line = Path("/proc", (directory / "child").read_text().strip(), "cmdline")
    wait_for(lambda: not (command_line.exists() and command_line.read_bytes()))


def test_an_old_token_is_replaced_before_it_is_refused(directory, monkeypatch):
    monkeypatch.setattr(token_command, "MAX_AGE", 0)
    command = Program(directory, "echo $$").command()

    async def two_tokens():
        return {await command.token(), await command.token()}

    assert len(trio.run(two_tokens)) == 2


def decode(part):
    return base64.urlsafe_b64decode(part + "==")


@pytest.fixture
def github_app(https, directory, authority):
    """Makes `https` issue installation tokens. Returns the example's environment."""
    require(find_program("curl"), "curl")
    key = rsa.generate_private_key(65537, 2048)
    formats = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL
    (directory / "app.pem").write_bytes(key.private_bytes(*formats, serialization.NoEncryption()))
    https.token = "ghs_17_issued.by-the.stand-in"

    def issue(request):
        if not request.path.startswith("/app/"):
            return False
        if (request.command, request.path) != ("POST", "/app/installations/42/access_tokens"):
            return request.answer(404, b'{"message": "Not Found"}')
        jwt = request.headers["Authorization"].removeprefix("Bearer ")
        header, claims, signature = jwt.split(".")
        signed = f"{header}.{claims}".encode()
        key.public_key().verify(decode(signature), signed, padding.PKCS1v15(), hashes.SHA256())
        said = json.loads(decode(claims))
        assert not set(jwt) & set("+/=")
        assert (json.loads(decode(header))["alg"], said["iss"]) == ("RS256", "Iv1.abc")
        assert said["iat"] < time.time() < said["exp"] < time.time() + 600
        answer = {"expires_at": "2030-01-01T00:00:00Z", "token": https.token, "permissions": {}}
        return request.answer(201, json.dumps(answer, indent=2).encode())

    https.fault = issue
    return {
        "GITHUB_APP_ID": "Iv1.abc",
        "GITHUB_APP_INSTALLATION": "42",
        "GITHUB_APP_KEY": str(directory / "app.pem"),
        "GITHUB_API_URL": f"https://127.0.0.1:{https.port}",
        "CURL_CA_BUNDLE": str(authority.ca_file),
    }


def test_the_github_app_example_gives_a_token_that_syncs(fleet, github_app):
    app = fleet.repo("app")
    fleet.daemon.env |= github_app
    start_with(fleet, EXAMPLE)
    fleet.until_synced(app)


def test_the_github_app_example_says_why_it_has_no_token(github_app):
    env = github_app | {"PATH": os.environ["PATH"], "GITHUB_APP_INSTALLATION": "43"}
    done = subprocess.run([EXAMPLE], env=env, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert "404" in done.stderr
    assert "Not Found" in done.stderr
