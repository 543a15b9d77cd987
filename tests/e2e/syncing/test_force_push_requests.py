"""The requests that a force-push takes. bench/ measures the time."""

import pytest

from tests.e2e.syncing.test_cached_target_refs import PUSH, READ, requests_since


@pytest.mark.parametrize("has_twin", [False, True])
def test_the_target_is_asked_about_symrefs_only_if_another_ref_has_the_dropped_id(
    daemon, source, https, has_twin
):
    source.commit()
    source.set({"twin": source.tip() if has_twin else source.commit("other")})
    mirror = daemon.add(source, https).until_synced()
    requests_since(https)
    source.amend()
    mirror.until_synced()
    seen = requests_since(https)
    assert [request for request in seen if "receive-pack" in request[1]][:3] == [READ, PUSH, READ]
    assert (("POST", "git-upload-pack") in seen) == has_twin
