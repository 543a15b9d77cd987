"""The progress line of a long command, with the time that is left. Only a terminal gets it."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

import click

from mirrord import tally
from mirrord.cli.output.terminal import USUAL_WIDTH
from mirrord.text import span

T = TypeVar("T")

_ERASE_LINE = "\r\x1b[K"
# In seconds. Before this, the rate says too little for an estimate.
_FIRST_ESTIMATE = 2.0
# In seconds. An estimate that is overdue by this much is withdrawn.
_OVERDUE = 10.0
_is_wanted = ContextVar("is_wanted", default=True)
# Draws the line of the `each` that is under way.
_draw = ContextVar[Callable[[], None] | None]("draw", default=None)


@contextmanager
def for_command(*, as_json: bool) -> Iterator[None]:
    """Show the tallies of the work in the block. With `as_json`, no line is shown at all."""
    previous, line = _is_wanted.set(not as_json), _TallyLine()
    try:
        with tally.listening(line.update if is_shown() else None):
            yield
    finally:
        line.update(None)
        _is_wanted.reset(previous)


class _TallyLine:
    """Draws a few times a second at most. Quick work gets no line, nor does a single item."""

    def __init__(self) -> None:
        self._shown: tally.Tally | None = None
        self._describer = Describer()

    def update(self, new: tally.Tally | None) -> None:
        shown = self._shown
        if new is None or new.total < 2:
            self._shown, self._describer = None, Describer()
            if shown:
                show("")
        elif abs(new.seconds - (shown.seconds if shown else 0)) >= tally.INTERVAL / 2:
            self._shown = new
            show(self._describer.describe(new))


class Describer:
    """Describes one tally after another, and notices if the count stands still."""

    def __init__(self) -> None:
        # The first tally that had the present count.
        self._first: tally.Tally | None = None

    def describe(self, counted: tally.Tally) -> str:
        first = self._first
        if first is None or (first.what, first.done) != (counted.what, counted.done):
            self._first = first = counted
        return describe(counted, unchanged_for=counted.seconds - first.seconds)


def each(items: Iterable[T], total: int, what: str) -> Iterator[T]:
    """Yield the items, and show the line while waiting for the next. `what` is a plural noun.

    The line is erased while the caller has an item, so the caller may print. Items that are slow
    to come must call `redraw` meanwhile.
    """
    if total < 2:
        yield from items
        return
    began, done, describer = time.monotonic(), 0, Describer()

    def draw() -> None:
        show(describer.describe(tally.Tally(what, done, total, time.monotonic() - began)))

    _draw.set(draw)
    try:
        draw()
        for item in items:
            show("")
            yield item
            done += 1
            draw()
    finally:
        _draw.set(None)
        show("")


def redraw() -> None:
    """Bring the line of `each` up to date, so that an estimate can become overdue."""
    if draw := _draw.get():
        draw()


def describe(counted: tally.Tally, unchanged_for: float = 0) -> str:
    """The line for a tally. It assumes that the rest goes at the same rate.

    That is disproved once the count has not changed for longer than all the rest was to take. The
    last items are often the largest, and "about 1s left" must not stand for an hour.
    """
    done, total, seconds = counted.done, counted.total, counted.seconds
    line = f"{done:,} of {total:,} {counted.what}"
    if 0 < done < total and seconds >= _FIRST_ESTIMATE:
        still_to_do = (total - done) / done
        if unchanged_for < (seconds - unchanged_for) * still_to_do + _OVERDUE:
            left = min(seconds * still_to_do, counted.time_limit - seconds)
            line += f", about {span(max(1, left))} left"
    return line


def is_shown() -> bool:
    return _is_wanted.get() and sys.stderr.isatty()


def show(line: str) -> None:
    """Replace the progress line, if there is one. An empty line erases it."""
    if is_shown():
        # A line that wraps cannot be erased. stdout may be a file, so it says nothing of the width.
        room = (os.get_terminal_size(sys.stderr.fileno()).columns or USUAL_WIDTH) - 1
        click.echo(_ERASE_LINE + line[:room], err=True, nl=False)
