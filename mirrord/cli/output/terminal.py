"""Colour, width, tables and line wrapping."""

import os
import sys
from collections.abc import Sequence

import click

USUAL_WIDTH = 80
_NARROWEST = 60
# Between two columns of a table.
GAP = "  "


def paint(text: str, colour: str | None) -> str:
    """Colour the text, if stdout is a terminal that wants colour."""
    wanted = colour and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return click.style(text, fg=colour) if wanted and sys.stdout.isatty() else text


def width() -> int:
    import shutil

    return max(_NARROWEST, shutil.get_terminal_size((USUAL_WIDTH, 24)).columns)


def columns(text: str) -> int:
    """Return how many terminal columns the text takes. Colour takes none."""
    if "\x1b" in text:
        text = click.unstyle(text)
    if text.isascii():
        return len(text)
    import unicodedata

    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in text)


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return the rows as lines with aligned columns. A column that is all empty is left out."""
    padded = []
    for cells in zip(*rows, strict=True):
        widths = {cell: columns(cell) for cell in set(cells)}
        if widest := max(widths.values()):
            padded.append([cell + " " * (widest - widths[cell]) for cell in cells])
    return [GAP.join(row).rstrip() for row in zip(*padded, strict=True)]


def end_of(text: str, room: int) -> str:
    """Cut the text's start to fit `room` columns. The end of a path or URL says the most."""
    if columns(text) <= room:
        return text
    text = text[-room:]
    while columns(text) > room - 3:
        text = text[1:]
    return f"...{text}"


def wrap(text: str, first: str, rest: str) -> list[str]:
    """Wrap the text to the terminal. `first` and `rest` are the lines' prefixes."""
    import textwrap

    # textwrap counts letters, not columns, so text with wide letters gets half the room.
    room = width() if columns(text) == len(text) else width() // 2
    return textwrap.wrap(
        text, room, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False
    )
