"""Colour and width."""

import os
import sys
import unicodedata

import click

_USUAL_WIDTH = 80
_NARROWEST = 60


def paint(text: str, colour: str | None) -> str:
    wanted = colour and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return click.style(text, fg=colour) if wanted and sys.stdout.isatty() else text


def width() -> int:
    import shutil

    return max(_NARROWEST, shutil.get_terminal_size((_USUAL_WIDTH, 24)).columns)


def columns(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in text)


def end_of(text: str, room: int) -> str:
    """Padded or cut to fill `room`. The end of a path or URL says the most."""
    if columns(text) > room:
        text = text[-room:]
        while columns(text) > room - 3:
            text = text[1:]
        text = f"...{text}"
    return text + " " * (room - columns(text))


def wrap(text: str, first: str, rest: str) -> list[str]:
    import textwrap

    # As narrow as if every letter were as wide as the widest.
    room = width() if columns(text) == len(text) else width() // 2
    return textwrap.wrap(
        text, room, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False
    )
