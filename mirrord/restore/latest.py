"""Restores a repository from its targets. policy/restore.py decides which refs it gets."""

from mirrord.errors import Failure
from mirrord.model.codes import Code
from mirrord.model.journal import HEAD
from mirrord.model.mirror import Options
from mirrord.model.refs import BRANCHES, Refs, Snapshot, Update
from mirrord.policy.refs import copies, omissions
from mirrord.policy.refs.scope import OWN_NAMESPACE
from mirrord.policy.restore import Choice
from mirrord.restore import encrypted_target, snapshot_files, source_files
from mirrord.restore.context import Context
from mirrord.restore.encrypted_target import opened
from mirrord.restore.git import Repo
from mirrord.restore.lfs import LfsRestore
from mirrord.restore.merging import RECOVERED, Merge
from mirrord.restore.repair import Repair
from mirrord.restore.report import some_of
from mirrord.restore.target_reader import TargetReader
from mirrord.restore.unpacking import objects
from mirrord.text import count, readable, shell_word


class LatestRestore:
    def __init__(self, context: Context) -> None:
        self._context = context
        _, self._view, self._options, self._destination, self._report, self._encrypted = context

    def run(self) -> bool:
        """Returns whether the repository may replace the source without an approval."""
        existing = (
            Repair(self._context).run(self._view.refs) if self._destination.existing else None
        )
        merge = Merge(existing, self._view.traits.hide_rules, self._report) if existing else None
        reader = TargetReader(self._context, existing)
        reader.run()
        if not (self._encrypted or (existing and self._destination.is_source)):
            # With the database lost, the restored refs can still show that it uses git-annex.
            annex = {omissions.ANNEX} & set(omissions.find(Snapshot(reader.choice.refs), Options()))
            self._report.note_omissions({*self._view.traits.omissions, *annex})
        may_resume = True
        if self._options.dry_run and merge:
            merge.preview(reader.choice.refs)
        elif self._options.dry_run:
            self._count(reader.choice.refs)
        elif reader.work and merge:
            may_resume = self._merge(reader.work, merge, reader.choice)
        elif reader.work:
            self._create(reader.work, reader)
        return may_resume and not reader.choice.purged

    def _create(self, work: Repo, reader: TargetReader) -> None:
        choice, report = reader.choice, self._report
        if report.missing and not choice.picks:
            first = report.missing[0]
            raise Failure(Code.RESTORE_FAILED, f"no ref came back. {first.ref}: {first.reason}")
        own = choice.named_for("targets_own")
        wanted = {
            RECOVERED + name.removeprefix(b"refs/") if name in own else name: value
            for name, value in choice.refs.items()
        }
        fetched = reader.cloned_refs or work.refs()
        # Deletions go first, since a ref that is left out may be in the way of one that is wanted.
        work.update([Update(name, fetched[name], None) for name in fetched.keys() - wanted.keys()])
        work.update([Update(n, fetched.get(n), v) for n, v in wanted.items() - fetched.items()])
        self._restore_lfs(work, choice, set())
        default_branch = self._view.traits.default_branch
        if default_branch is None:
            usual = [reader.head, BRANCHES + b"main", BRANCHES + b"master", *sorted(wanted)]
            branches = [name for name in usual if name and name.startswith(BRANCHES)]
            default_branch = next((name for name in branches if name in wanted), branches[0])
        hidden = [p for p in _private_prefixes(choice) if any(n.startswith(p) for n in wanted)]
        with opened(encrypted_target.choose(self._encrypted, None, report)) as snapshot:
            if snapshot and (detached := snapshot.refs.get(HEAD)) and work.is_connected([detached]):
                work.git("update-ref", "--no-deref", HEAD, detached)
                default_branch = None
            if not (reader.cloned_refs and set(wanted.values()).issuperset(fetched.values())):
                objects.repack(work)
            self._destination.publish(work, default_branch, wanted, report, hidden, snapshot)
        self._count(wanted)
        if own:
            report.notes.append("The target's own refs are under refs/mirrord/recovered/.")
        if not wanted:
            report.notes.append("The target is empty, and so is the repository.")

    def _merge(self, work: Repo, merge: Merge, choice: Choice) -> bool:
        destination, view, wanted, may_resume = self._destination, self._view, choice.refs, True
        report, is_successor = self._report, destination.in_place and not destination.is_source
        if is_successor:
            may_resume = self._check_is_successor(work, merge, wanted)
        self._restore_lfs(work, choice, merge.whole)
        private = _private_prefixes(choice)
        if is_successor:
            source_files.hide_as_before(destination.path + b"/config", view.traits.hide_rules)
            # These go first, since the next snapshot is taken as soon as it has refs.
            self._add_absent_files()
        elif not destination.in_place:
            # A target still has the refs that the source began to hide after they were mirrored.
            private += merge.hidden_among(wanted)
        merge.apply(work, wanted, choice.named_for("targets_own"), private)
        merge.repair_head(view.traits.default_branch)
        if destination.in_place and not is_successor and (report.repaired or report.created):
            self._add_absent_files()
        if is_successor and view.files:
            source_files.add_absent(destination.path, view.files, self._report)
        elif destination.in_place and view.files:
            source_files.add_deleted(destination.path, view.files, self._report)
        return may_resume

    def _add_absent_files(self) -> None:
        with opened(encrypted_target.choose(self._encrypted, None, self._report)) as snapshot:
            if snapshot:
                snapshot_files.add_absent(self._destination.path, snapshot, self._report)

    def _check_is_successor(self, work: Repo, merge: Merge, wanted: Refs) -> bool:
        """Refuse another repository at the source's path, unless it is empty or from a backup.

        A stranger's repository would get the source's work, and the target would get its work.
        Returns whether its mirrors may resume without an approval.
        """
        view, shown = self._view, readable(self._destination.path)
        theirs = {n: v for n, v in merge.refs.items() if not n.startswith(OWN_NAMESPACE)}
        known = {*wanted.values(), *view.refs.values()}
        unknown = work.count_commits(theirs.values(), known | set(view.former_values))
        if unknown and unknown == work.count_commits(theirs.values()):
            cause = f"another repository, with no commit in common, is at {shown} now"
            raise Failure(Code.SOURCE_REPLACED, cause, "Move it aside, or add --to DIR.")
        if unknown and not self._options.named:
            raise Failure(
                Code.SOURCE_REPLACED,
                f"another directory is at {shown} now, with {count(unknown, 'commit')} of its own",
                f"If it is the same repository: mirrorctl restore {shell_word(view.path)}",
            )
        if unknown and any(target.forgotten_at for target in view.targets):
            self._report.notes.append(
                "It has commits that the targets lack, and may be from before a purge. So its "
                "mirrors wait for `mirrorctl approve`, which shows what they would send."
            )
            return False
        if surplus := theirs.keys() - wanted.keys() - view.refs.keys():
            self._report.notes.append(f"These refs are new to its mirrors: {some_of(surplus)}")
        return True

    def _restore_lfs(self, work: Repo, choice: Choice, present: set[bytes]) -> None:
        """Restore the LFS objects of the chosen refs, and of the mirrored ones among `present`."""
        view = self._view
        mirrored = {value for target in view.targets for value in target.confirmed.values()}
        without_lfs = {v for t in view.targets if t.has_no_lfs for v in t.confirmed.values()}
        if tips := (set(choice.refs.values()) | (mirrored & present)) - without_lfs:
            LfsRestore(self._context).run(work, tips, set())

    def _count(self, wanted: Refs) -> None:
        report = self._report
        report.created = sum(not name.startswith(OWN_NAMESPACE) for name in wanted)
        report.rescued = len(copies.listed_in(wanted, copies.RESCUED))
        if kept := copies.listed_in(wanted, copies.KEPT):
            report.notes.append(
                f"The target's {count(len(kept), 'kept ref')} came along, under "
                "refs/mirrord/history/. Clones do not see them. They stay until you delete them."
            )


def _private_prefixes(choice: Choice) -> list[bytes]:
    """The prefixes of the refs that must be hidden, since only the target's readers saw them."""
    return [copies.RESCUED, copies.KEPT, *([RECOVERED] if choice.named_for("targets_own") else [])]
