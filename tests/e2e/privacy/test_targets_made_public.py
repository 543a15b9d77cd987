"""No push of a source that may be private relies on a test of its target from over a minute ago."""

import os

import pytest

from tests.e2e.logins.test_token_commands import Program, start_with
from tests.e2e.syncing.test_preparing import push_in_its_checks
from tests.support import lfs
from tests.support.daemon import code
from tests.support.servers import TOKEN
from tests.support.shifted_clock import ShiftedClock


@pytest.fixture
def clock(fleet):
    return ShiftedClock(fleet.daemon)


@pytest.fixture
def app(fleet, clock):
    """A rule's mirror that is in sync with its private target."""
    app = fleet.repo("app")
    fleet.start(top='max_push_size = "1MiB"').until_synced(app)
    fleet.daemon.wait(lambda: app.view()["watched"])
    return app


def is_test(method, path):
    return method == "GET" and path.endswith("service=git-upload-pack")


@pytest.mark.parametrize("seconds", [61, -3600])
def test_a_target_that_was_made_public_gets_no_further_push(app, https, clock, seconds):
    before = app.target.refs()
    https.public.add("app.git")
    clock.jump(seconds)
    app.source.push_commit()
    assert (code(app.until("held")), app.target.refs()) == ("would_publish", before)
    assert app.view()["target_public"] is True


@pytest.mark.unwatched("only the command may send the commits")
def test_a_sync_that_is_asked_for_relies_on_no_earlier_test(fleet, https):
    app = fleet.repo("app")
    fleet.start().until_synced(app)
    tip = app.source.commit()
    https.requests.clear()
    assert (app.sync()["state"], app.target.tip()) == ("synced", tip)
    first, second = (request[:2] for request in https.requests[:2])
    assert (is_test(*first), second[0]) == (True, "POST")
    https.public.add("app.git")
    app.source.commit()
    assert (code(app.sync()), app.target.tip()) == ("would_publish", tip)


def test_no_test_outlasts_a_restart(app, https):
    before = app.target.refs()
    app.daemon.stop()
    https.public.add("app.git")
    app.source.commit()
    app.daemon.start()
    assert (code(app.until("held")), app.target.refs()) == ("would_publish", before)


def test_an_old_answer_does_not_stand_in_for_a_missing_one(app, https, clock):
    before = app.target.refs()
    https.fault = lambda request: not request.headers["Authorization"] and request.answer(503)
    clock.jump(61)
    app.source.commit()
    assert (code(app.sync()), app.target.refs()) == ("visibility_unknown", before)


def test_a_refusal_that_proves_nothing_does_not_lift_the_hold(app, https, clock):
    before = app.target.refs()
    https.public.add("app.git")
    clock.jump(61)
    app.source.push_commit()
    app.until("held")
    https.fault = lambda request: not request.headers["Authorization"] and request.answer(403)
    assert (code(app.sync()), app.target.refs()) == ("would_publish", before)


@pytest.mark.parametrize("is_public", [True, False])
def test_a_small_push_is_tested_again_after_a_slow_token_command(
    fleet, https, clock, directory, is_public
):
    """The target refuses the push's token, and a minute passes while the command gets a new one."""
    app, slow = fleet.repo("app"), directory / "slow"
    waiting = f"until [ -e {directory}/done ]; do sleep 0.02; done"
    script = f"[ -e {slow} ] && : > {directory}/running && {waiting}"
    program = Program(directory, f"{script}\necho '{TOKEN}'")
    daemon = start_with(fleet, program.path)
    fleet.until_synced(app)
    before = app.target.refs()

    def refuse_first_push(request):
        if request.command != "POST" or slow.exists():
            return False
        slow.touch()
        request.read_body()
        return request.answer(401)

    https.fault = refuse_first_push
    clock.jump(3600)
    app.source.commit()
    daemon.wait((directory / "running").exists)
    https.public.update(["app.git"] if is_public else [])
    clock.jump(61)
    (directory / "done").touch()
    if is_public:
        assert (code(app.until("held")), app.target.refs()) == ("would_publish", before)
    else:
        assert app.until_synced().target.refs() == app.source.refs()


def test_a_target_that_is_down_is_reported_as_that(app, https, clock):
    https.fault = lambda request: request.answer(503)
    clock.jump(61)
    app.source.commit()
    assert code(app.until("retrying")) == "target_unavailable"


def test_a_long_sync_stops_between_two_chunks(app, https, clock):
    def publish_at_first_push(request):
        if request.path.endswith("/git-receive-pack") and not https.public:
            answer = request.run_git(request.read_body())
            https.public.add("app.git")
            clock.jump(61)
            return request.answer(*answer)
        return False

    https.fault = publish_at_first_push
    app.source.grow(4, 400_000)
    assert code(app.until("held")) == "would_publish"
    assert any(name.startswith("refs/mirrord/tmp/") for name in app.target.refs())
    assert not app.target.has(app.source.tip())


def test_lfs_uploads_stop_too(app, https, clock):
    api = lfs.BatchApi(https)

    def publish_at_first_batch(request):
        if not https.public:
            https.public.add("app.git")
            clock.jump(61)

    api.fault = publish_at_first_batch
    lfs.commit_objects(app.source, b"secret", os.urandom(2**20))
    view = app.until("held")
    assert (code(view), api.uploads, bool(api.asked)) == ("would_publish", [], True)
    https.public.clear()
    api.fault = None
    assert (app.sync()["state"], len(api.uploads)) == ("synced", 2)


@pytest.mark.parametrize("kind", ["pack", "lfs"])
@pytest.mark.parametrize("is_public", [True, False])
def test_a_long_upload_is_tested_again_before_its_end(fleet, https, clock, kind, is_public):
    """The content is larger than the socket's buffers, so it is still being read at the jump."""
    app, api, content = fleet.repo("app"), lfs.BatchApi(https), os.urandom(24 * 2**20)
    fleet.start().until_synced(app)
    before = app.target.refs()

    def jump_during_upload(request):
        if request.command == "PUT" or request.headers["Transfer-Encoding"]:
            https.public.update(["app.git"] if is_public else [])
            clock.jump(61)
        return api.serve(request)

    https.fault = jump_during_upload
    if kind == "lfs":
        lfs.commit_objects(app.source, content)
    else:
        app.source.git("config", "core.compression", "0")
        app.source.commit(files={"large": content})
    if is_public:
        assert code(app.until("held")) == "would_publish"
        assert (app.target.refs(), len(api.uploads)) == (before, 0)
    else:
        assert {attempt["result"] for attempt in app.until_synced().attempts()[:1]} == {"synced"}


def test_the_test_is_over_before_a_prepared_push_begins(app, https, clock, directory):
    clock.jump(61)
    https.requests.clear()
    with push_in_its_checks(app.source, directory):
        app.daemon.wait(lambda: https.requests)
    app.until_synced()
    assert [(is_test(method, path), method) for method, path, _ in https.requests] == [
        (True, "GET"),
        (False, "POST"),
        (False, "GET"),
    ]
    assert len({port for *_, port in https.requests}) == 1


def test_a_source_that_may_be_published_costs_no_test(fleet, https, clock):
    app = fleet.repo("app")
    fleet.start("publish = true").until_synced(app)
    clock.jump(61)
    https.requests.clear()
    app.source.push_commit()
    app.until_synced()
    assert [method for method, *_ in https.requests] == ["POST", "GET"]
