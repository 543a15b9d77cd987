"""The progress line of long commands."""

import itertools
import os
import sys
import time
from types import SimpleNamespace

import pytest

from mirrord import tally
from mirrord.cli.output import countdown
from mirrord.restore import batch
from tests.support.terminal import Terminal

PROGRAM = """
from mirrord.cli.output import countdown
for name in countdown.each("ab", 2, "things"):
    print(name, flush=True)
"""


@pytest.mark.parametrize(
    ("done", "seconds", "line"),
    [
        (0, 60, "0 of 1,000 things"),
        (10, 0.5, "10 of 1,000 things"),
        (250, 100, "250 of 1,000 things, about 5m left"),
        (999, 100, "999 of 1,000 things, about 1s left"),
        (1000, 100, "1,000 of 1,000 things"),
    ],
)
def test_the_time_left_follows_from_the_rate(done, seconds, line):
    assert countdown.describe(tally.Tally("things", done, 1000, seconds)) == line


def test_work_with_a_time_limit_has_no_more_time_left():
    line = countdown.describe(tally.Tally("things", 10, 1000, 5, time_limit=20))
    assert line == "10 of 1,000 things, about 15s left"


def test_an_overdue_estimate_is_withdrawn_until_the_count_moves_again(monkeypatch):
    drawn = []
    monkeypatch.setattr(countdown, "is_shown", lambda: True)
    monkeypatch.setattr(countdown, "show", drawn.append)
    with countdown.for_command(as_json=False):
        for done, seconds in (500, 30), (500, 60), (998, 61), (998, 65), (998, 90), (999, 91):
            tally.listener.get()(tally.Tally("things", done, 1000, seconds))
        assert ["left" in line for line in drawn] == [True, True, True, True, False, True]


def test_an_estimate_is_withdrawn_while_the_last_restore_runs(monkeypatch, tmp_path):
    drawn, clock, withdrawn = [], itertools.count(step=20), tmp_path / "withdrawn"

    def show(line):
        drawn.append(line)
        if line == "1 of 2 things":
            withdrawn.touch()

    def restore(is_huge):
        deadline = time.monotonic() + 30
        while is_huge and not withdrawn.exists() and time.monotonic() < deadline:
            time.sleep(0.01)

    monkeypatch.setattr(countdown, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    monkeypatch.setattr(countdown, "show", show)
    monkeypatch.setattr(tally, "INTERVAL", 0.01)
    results = batch.run_all(restore, None, [False, True], 1, countdown.redraw)
    assert len(list(countdown.each(results, 2, "things"))) == 2
    countdown.redraw()
    lines = [line for line in drawn if line.startswith("1 of")]
    assert ("left" in lines[0], lines[-1], drawn[-1]) == (True, "1 of 2 things", "")


def test_the_line_is_erased_before_other_output_and_at_the_end():
    with Terminal([sys.executable, "-c", PROGRAM], os.environ) as terminal:
        assert terminal.finish() == 0
    drawn = [part.split(b",")[0].strip() for part in terminal.screen.split(b"\r\x1b[K")]
    assert drawn == [b"", b"0 of 2 things", b"a", b"1 of 2 things", b"b", b"2 of 2 things", b""]


def test_the_line_fits_a_narrow_terminal_when_stdout_is_redirected():
    """A line that wraps cannot be erased."""
    program = "from mirrord.cli.output import countdown; countdown.show('x' * 100)"
    script = 'stty cols 40; "$0" -c "$1" >/dev/null'
    env = {"PATH": os.environ["PATH"]}
    with Terminal(["sh", "-c", script, sys.executable, program], env) as terminal:
        assert terminal.finish() == 0
    assert terminal.screen == b"\r\x1b[K" + b"x" * 39


def test_only_a_terminal_gets_the_line(capsys):
    assert list(countdown.each("ab", 2, "things")) == ["a", "b"]
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(("pause", "is_drawn"), [(0.3, True), (0, False)])
def test_only_slow_work_shows_its_tally(monkeypatch, pause, is_drawn):
    drawn, clock = [], itertools.count(step=pause)
    monkeypatch.setattr(tally, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    monkeypatch.setattr(countdown, "is_shown", lambda: True)
    monkeypatch.setattr(countdown, "show", drawn.append)
    with countdown.for_command(as_json=False):
        assert list(tally.each("ab", "things")) == ["a", "b"]
        assert drawn == ["1 of 2 things", "2 of 2 things", ""] * is_drawn
