"""When a target is read again while an update is open."""

from mirrord.policy.refs.open_updates import next_rereading


def test_rereadings_come_soon_and_then_more_slowly():
    age, waits = 0, []
    while (wait := next_rereading([age], 600)) is not None:
        waits.append(round(wait))
        age += wait
    assert waits == [1, 1, 2, 4, 8, 16, 32, 64, 128, 256, 88]
