"""Restores a repository, or one ref, as mirrord saw it at a past moment.

pool.py collects the objects. The destination gets only those that the restored refs need.
"""

import os

from msgspec.structs import replace

from mirrord.control.messages import SourceView
from mirrord.errors import Failure
from mirrord.model.codes import Code
from mirrord.model.outcome import Behind
from mirrord.model.refs import BRANCHES, Refs, Update
from mirrord.policy.refs import omissions
from mirrord.policy.refs.scope import OWN_NAMESPACE, is_journaled
from mirrord.restore import encrypted_target
from mirrord.restore.context import Context
from mirrord.restore.damage import ObjectFiles
from mirrord.restore.encrypted_target import opened, ordinary_refs
from mirrord.restore.git import Repo
from mirrord.restore.lfs import LfsRestore
from mirrord.restore.merging import RECOVERED, Merge, visibility_under
from mirrord.restore.pool import ObjectPool
from mirrord.restore.repair import CheckedRepo, Repair
from mirrord.restore.unpacking.contents import Contents
from mirrord.text import readable, shell_word

_NEEDS_CLONE = "A bundle needs the ancestors of its commits. If a clone has those, add --to CLONE."


class PastRestore:
    def __init__(self, context: Context) -> None:
        self._context = context
        _, self._view, self._options, self._destination, self._report, _ = context

    def run(self, at: int) -> None:
        _, view, options, destination, report, encrypted = self._context
        chosen = None
        if not (destination.existing or options.one_ref or options.dry_run):
            chosen = encrypted_target.choose(encrypted, at, report)
            if encrypted and not chosen:
                report.notes.append("No snapshot has its files of that time.")
        with opened(chosen) as snapshot:
            if snapshot:
                others = {n: v for n, v in ordinary_refs(snapshot).items() if not is_journaled(n)}
                view = replace(view, refs=others | view.refs)
        # The view has past values, which cannot be used to repair the present refs.
        existing = Repair(self._context).run({}) if destination.existing else None
        hide_rules = () if options.one_ref else view.traits.hide_rules
        merge = Merge(existing, hide_rules, report) if existing else None
        wanted = merge.differing(view.refs) if merge else view.refs
        if not (existing or options.one_ref or chosen or (encrypted and options.dry_run)):
            # The history has the hidden refs, so any that cannot come back are named one by one.
            report.note_omissions(set(view.traits.omissions) - {omissions.HIDDEN})
        if options.dry_run:
            report.differing = sorted(map(readable, wanted)) if merge else []
            report.created = 0 if merge else len(wanted)
            return
        haves = merge.whole if merge else set()
        pool = ObjectPool(self._context, self._local_objects(existing))
        lost = pool.collect(set(view.refs.values()) - haves, haves)
        reason = "its commits are not all in the source, the kept history or a target"
        report.missing += [Behind(readable(n), reason) for n in sorted(wanted) if wanted[n] in lost]
        if wanted and lost.issuperset(wanted.values()):
            by_path = f"To use the source and all its mirrors, name {shell_word(view.path)}."
            raise Failure(
                Code.RESTORE_FAILED,
                f"{report.missing[-1].ref}: {reason}",
                by_path if options.one_target else _NEEDS_CLONE,
            )
        wanted = {name: value for name, value in wanted.items() if value not in lost}
        # Refs from an earlier run may still lack their LFS objects, so only the source's own are
        # assumed to have them.
        own = existing.whole if existing and destination.in_place else {}
        complete = {value for name, value in own.items() if not name.startswith(OWN_NAMESPACE)}
        if tips := set(view.refs.values()) - lost - complete:
            LfsRestore(self._context).run(pool.repo, tips, complete)
        if merge:
            # Dropped work may be a secret, and nobody can fetch it at present.
            is_private = destination.is_public or (options.one_ref and _has_hidden(view))
            merge.apply(pool.repo, wanted, wanted, private=[RECOVERED] if is_private else [])
            recovered = {each.ref for each in report.recovered}
            for name in sorted(wanted.keys() & merge.refs.keys()):
                if readable(name) in recovered and destination.in_place:
                    newer = pool.repo.count_commits([merge.refs[name]], [wanted[name]])
                    report.note_newer_commits(name, newer)
        else:
            with opened(chosen) as snapshot:
                self._create(pool.repo, wanted, snapshot)

    def _create(self, work: Repo, wanted: Refs, snapshot: Contents | None) -> None:
        repo = Repo.create(self._destination.scratch(), self._view.traits.hash)
        work.copy_objects_to(repo, set(wanted.values()), set())
        repo.update([Update(name, None, value) for name, value in wanted.items()])
        if not repo.is_connected(wanted.values()):
            raise Failure(
                Code.RESTORE_FAILED, "the restored repository lacks objects", "Try again."
            )
        default_branch = self._view.traits.default_branch
        if len(wanted) == 1 and (only := min(wanted)).startswith(BRANCHES):
            default_branch = only
        self._destination.publish(repo, default_branch, wanted, self._report, snapshot=snapshot)
        self._report.created = len(wanted)

    def _local_objects(self, existing: CheckedRepo | None) -> list[ObjectFiles]:
        """The objects of the destination, and those of the source if it may be used."""
        view, local = self._view, [existing.files] if existing else []
        is_readable = os.access(view.path + b"/objects", os.R_OK | os.X_OK, effective_ids=True)
        if is_readable and not (self._destination.in_place or self._options.one_target):
            local.append(ObjectFiles(view.path, view.traits.hash))
        return local


def _has_hidden(view: SourceView) -> bool:
    return not all(map(visibility_under(view.traits.hide_rules), view.refs))
