"""What `mirrorctl verify --restore` prints about its restore tests."""

from collections.abc import Sequence

from mirrord.cli.output import causes, render
from mirrord.cli.output.synced import Report
from mirrord.control.messages import RestoredPlanView, RestoreTestUpdate
from mirrord.text import count, size

_RESULTS = {"failed": "failed", "not_run": "could not run", "passed": "passed"}
_PHASES = {
    "waiting": "waiting for another restore test",
    "target": "restoring from the target",
    "lfs": "checking LFS objects",
    "history": "checking kept history",
    "source": "reading the source",
}


def activity(update: RestoreTestUpdate) -> str:
    received = update.progress.bytes_received
    amount = f", {size(received)}" if received else ""
    return f"mirror {update.mirror}: {_PHASES[update.progress.phase]}{amount}"


def report(plans: Sequence[RestoredPlanView], *, long: bool, errors_only: bool) -> Report:
    errors = [render.error_text(p.id, error) for p in plans for error in p.restore_test.errors]
    if errors_only:
        return Report([], errors, [])
    rows = list(map(_row, plans)) if long or len(plans) <= causes.HANDFUL else []
    results: list[str] = [plan.restore_test.result for plan in plans]
    parts = [f"{n:,} {text}" for result, text in _RESULTS.items() if (n := results.count(result))]
    return Report(rows, errors, [f"Restore tests: {', '.join(parts)}."] if len(plans) > 1 else [])


def _row(plan: RestoredPlanView) -> str:
    test = plan.restore_test
    line = f"mirror {plan.id}: the restore test {_RESULTS[test.result]}"
    if test.result == "passed":
        amounts = [count(test.refs, "ref")]
        amounts += [count(test.lfs_objects, "LFS object")] if test.lfs_objects else []
        amounts += [count(test.kept_changes, "kept change")] if test.kept_changes else []
        line += f" ({', '.join(amounts)})"
    return "\n".join([line, *(f"  note: {note}" for note in test.notes)])
