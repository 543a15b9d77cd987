"""The table that `mirrorctl status` prints."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from mirrord.cli.output import render, terminal
from mirrord.control.messages import MirrorView
from mirrord.model.outcome import Problem
from mirrord.text import count

_HEADINGS = ("ID", "STATE", "LAG", "NEXT TRY")
_CAUSE_LINES = 3


def status(mirrors: Sequence[MirrorView]) -> str:
    ordered = render.by_urgency(mirrors)
    cells = [(str(m.id), m.state, render.lag(m), _next_try(m)) for m in ordered]
    widths = [max(map(len, column)) for column in zip(_HEADINGS, *cells, strict=True)]
    room = terminal.width() - sum(widths) - 2 * (len(widths) + 1)
    repos, targets, top = _shortened([m.repo for m in ordered], [m.url for m in ordered], room)
    for_repo = max(map(terminal.columns, ["REPOSITORY", *repos]))
    for_repo = min(for_repo, max(room // 2, room - max(map(terminal.columns, targets))))

    def line(row: Sequence[str], repo: str, target: str, colour: str | None = None) -> str:
        padded = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        padded[1] = terminal.paint(padded[1], colour)
        padded += [terminal.end_of(repo, for_repo), terminal.end_of(target, room - for_repo)]
        return "  ".join(padded).rstrip()

    lines = [line(_HEADINGS, "REPOSITORY", "TARGET")]
    above: list[str] = []
    for mirror, row, repo, target in zip(ordered, cells, repos, targets, strict=True):
        lines.append(line(row, repo, target, render.COLOURS.get(mirror.state)))
        remark = _remark(mirror)
        lines += ["    (as above)"] if remark and remark == above else remark
        above = remark
    tally = Counter(mirror.state for mirror in ordered)
    states = ", ".join(f"{number:,} {state}" for state, number in tally.items())
    summary = f"{count(len(ordered), 'mirror')}{top and f' under {top}'}: {states}"
    return "\n".join([*lines, *terminal.wrap(summary, "", "  ")])


def warnings(mirrors: Sequence[MirrorView], concerns: Sequence[Problem]) -> Iterator[str]:
    texts = [concern.message for concern in concerns[:1]]
    texts += [f"and {len(concerns) - 1:,} more; see `mirrorctl doctor`"] if concerns[1:] else []
    if unhooked := sorted({m.repo for m in mirrors if m.hook == "missed" and m.enabled}):
        others = f" and {len(unhooked) - 1:,} more" if unhooked[1:] else ""
        texts.append(
            f"changes in {unhooked[0]}{others} are only found by the sweep, so no hook reports "
            "them. See `mirrorctl doctor`."
        )
    for text in texts:
        yield from terminal.wrap(text, "warning: ", "  ")


def _shortened(repos: list[str], urls: list[str], room: int) -> tuple[list[str], list[str], str]:
    """Where they do not fit whole, without the folder that they share, and without the user."""
    if max(map(terminal.columns, repos)) + max(map(terminal.columns, urls)) <= room:
        return repos, urls, ""
    repos = [repo.removesuffix("/.git") for repo in repos]
    top = os.path.commonpath(map(os.path.dirname, (min(repos), max(repos)))).rstrip("/")
    bare = [re.sub(r"^(\w+://)?([^/@]*@)?|\.git$", "", url) for url in urls]
    return [repo.removeprefix(top and f"{top}/") for repo in repos], bare, top


def _next_try(mirror: MirrorView) -> str:
    waits = mirror.next_attempt_at and mirror.state in ("retrying", "partial", "held")
    return render.moment(mirror.next_attempt_at or "") if waits else "-"


def _remark(mirror: MirrorView) -> list[str]:
    if mirror.progress and mirror.progress.phase != "comparing":
        return terminal.wrap(render.describe_progress(mirror.progress), "    ", "    ")
    if mirror.waiting_for and not mirror.error:
        return terminal.wrap(f"waits for {mirror.waiting_for}", "    ", "    ")
    if not (mirror.error and mirror.enabled):
        return []
    lines = terminal.wrap(mirror.error.message, "    ", "    ")
    if len(lines) > _CAUSE_LINES:
        lines[_CAUSE_LINES:] = [f"    ... (more in `mirrorctl show {mirror.id}`)"]
    return lines
