"""What the steps of one `restore --from` share: its options, its one question, and its results."""

from collections.abc import Callable, Iterable

from mirrord.cli.client import Client
from mirrord.cli.output import countdown, restored
from mirrord.cli.session import Session
from mirrord.cli.setup.dialogue import Dialogue
from mirrord.model.outcome import Problem
from mirrord.restore import batch
from mirrord.restore.report import Report, RestoreOptions
from mirrord.setup.change import Change
from mirrord.text import readable


class Run(Dialogue):
    def __init__(
        self, session: Session, client: Client, options: RestoreOptions, jobs: int, yes: bool
    ) -> None:
        super().__init__(session, yes, None)
        self.client, self.options = client, options
        self.reports: list[Report] = []
        # Paragraphs on what is left to do, which are printed last.
        self.advice: list[str] = []
        self.jobs = jobs
        # The questions of setup's steps are not asked. The URL itself allows its network, for this
        # command alone, and the one question covers the rest.
        self._never_asks, self.yes = yes, True

    def confirm(self) -> None:
        self.session.confirm("Restore this?", self._never_asks)

    def offer(self, change: Change) -> None:
        """A change that lets in others than the daemon needs an answer of its own."""
        self.yes = self._never_asks or not change.also_admits
        super().offer(change)

    def restore_each(self, restore: Callable[[bytes], Report], paths: Iterable[bytes]) -> None:
        def failed(path: bytes, problem: Problem) -> Report:
            return Report(readable(path), readable(path), "failed", error=problem)

        jobs = list(paths)
        self.show(batch.run_all(restore, failed, jobs, self.jobs, countdown.redraw), len(jobs))

    def show(self, reports: Iterable[Report], total: int = 1) -> None:
        self.reports += restored.show_each(reports, total, self.tell)
