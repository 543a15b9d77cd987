"""Faults that mirrord has had, and safety rules taken out. put_back.py applies them.

Each is a list of patches: a file below mirrord/, its present text, and the faulty text.
"""

_HOLDS, _PLAN = "policy/refs/holds.py", "policy/refs/plan.py"
_TARGETS, _CHAIN = "daemon/history/targets.py", "policy/chain.py"

KNOWN_FAULTS = {
    # Faults of earlier releases.
    "a new repository at a source's path is mirrored": [
        ("sync/planning.py", "not await self.is_same_source(source)\n", "False\n")
    ],
    "an unrelated history replaces the target's": [(_HOLDS, " or any(unapproved)", "")],
    "a rule publishes a private repository": [
        (
            "policy/visibility.py",
            "(known.by_rule and (replaced or not known.synced_unchecked))",
            "False",
        )
    ],
    "a rule's mirrors sync at a start before the rules are in force": [
        ("daemon/app.py", "paused(await self._db.run(mirrors.ruled_ids))", "paused([])")
    ],
    "an attempt goes on under settings that have been changed": [
        (
            "daemon/engine/scheduler.py",
            "{i: self._tasks[i] for i in mirror_ids if i in self._tasks}",
            "{}",
        )
    ],
    "a repository with a hidden name is left out in silence": [
        ("policy/rules.py", "for part in parts[:-1] if", "for part in parts if")
    ],
    "a reading that lags is taken as proof": [
        (
            "policy/refs/open_updates.py",
            "(is_older or not sent.acknowledged)",
            "not sent.acknowledged",
        )
    ],
    "a push with no answer is forgotten": [
        ("sync/push/request.py", "elif whole and not turned_down:", "elif False:")
    ],
    "pushes to the source use up the retries": [
        ("policy/retry.py", "if attempts and retry_in is not None:", "if False:")
    ],
    "nothing tries a host that was down": [
        ("daemon/timers.py", "await engine.queue.add(outages.probe)", "pass")
    ],
    "each push repeats a large upload that was rejected": [
        ("sync/push/refs.py", "return answer.bytes_sent >= COSTLY_BYTES", "return False")
    ],
    "a hold names only the gravest of the causes that its approval lifts": [
        ("policy/refs/summary.py", "{code for code, _ in hold.causes} - {hold.code}", "set()")
    ],
    "kept work relies on a ref that the target has rejected": [
        (_TARGETS, "import confirmations, ledgers", "import confirmations, journals, ledgers"),
        (
            _TARGETS,
            "tips = few | await self._shared_history()",
            "tips = set((await self._db.run(journals.seen_refs, self._journal.id)).values())",
        ),
    ],
    "kept work relies on a mirror that has been removed": [
        (
            "daemon/history/review_state.py",
            "        return await compute(size, Bundles, self.bundles, self.targets.confirmed,",
            """\
        from mirrord.model.journal import ChangeState, Confirmation
        from mirrord.store import ref_changes
        changes = await self.db.run(ref_changes.bundled, self.journal.id)
        kept = {change.bundle for change in changes if change.state is ChangeState.KEPT}
        once = {Confirmation(c) for b in self.bundles if b.name in kept for c in b.prerequisites}
        return await compute(size, Bundles, self.bundles, self.targets.confirmed | once,""",
        )
    ],
    "a drop that is refused again and again keeps later work from expiring": [
        (
            "daemon/history/review.py",
            "    not_kept = set(drops) - ",
            """\
    import os
    first = min((change.bundle for change in behind.values() if change.bundle), default="~")
    for name in (bundle.name for bundle in state.bundles if bundle.name >= first):
        path = state.archives._root / state.journal.archive / name
        os.utime(path, (state.times.date_after(()),) * 2)
    not_kept = set(drops) - """,
        )
    ],
    "a mirror that catches up late changes what `restore --at` gives": [
        ("model/journal.py", 'return LAGGING + name.removeprefix(b"refs/")', "return name")
    ],
    # Safety rules.
    "kept work relies on a disabled mirror": [(_TARGETS, "mirror.active and not", "not")],
    "kept work relies on LFS objects that the target has refused": [
        (_TARGETS, "_lfs_gaps(check) if found.wants_lfs else LfsGaps()", "LfsGaps()")
    ],
    "an owner may forget the history of an administrator's mirror": [
        ("daemon/admin/history.py", "if not permissions.may_manage(peer, mirror):", "if False:")
    ],
    "other people's work is not rescued": [
        (_PLAN, 'if inputs.divergent == "overwrite" or waived:', "if True:")
    ],
    "work is dropped before it is kept": [("sync/keeping.py", "if not untried:", "if True:")],
    "commits that the source has lost are dropped": [
        (_HOLDS, "for u in own if u.old not in inputs.facts.present}", "for u in ()}")
    ],
    "a mass removal is not held": [(_HOLDS, "if lost < MASS_MINIMUM:", "if True:")],
    "a first contact is not held": [(_HOLDS, "codes.append(Code.FIRST_CONTACT)", "pass")],
    "an approval covers a greater loss than was shown": [
        (_HOLDS, "shown.new in (None, step.update.new) or", "True or")
    ],
    "a hold is approved though it has changed since it was shown": [
        ("daemon/admin/holds.py", "if plan.digest != digest:", "if False:")
    ],
    "an approval covers holds that were not shown": [
        (_HOLDS, "(code == Code.MASS_REMOVAL or (code, name) in shown)", "True")
    ],
    "a ref that cannot be read is deleted": [
        (_PLAN, "return inputs.source.damage_at(name)", "return None")
    ],
    "a hidden ref is sent": [
        ("policy/refs/scope.py", "if self._hide_rules and self.hides(name):", "if False:")
    ],
    "a push relies on a day-old test of whether its target is public": [
        ("policy/visibility.py", "REUSE_FOR = 45.0", "REUSE_FOR = 86400.0")
    ],
    "drops on the whole site are not held": [
        ("policy/refs/site_hold.py", "MIN_SOURCES = 10", "MIN_SOURCES = 10**6")
    ],
    "mirrors that lose their rule cause no alert": [
        ("daemon/alerts/review.py", "*self._stoppage_news(db), ", "")
    ],
    "watching does not pass a change on": [
        ("daemon/sources/watch/repos.py", "self._notify(path)", "pass")
    ],
    "a change during an attempt is not queued": [
        ("store/queue.py", "if asked_again:", "if False:")
    ],
    "a refused credential does not pause its mirrors": [
        ("daemon/engine/login_breaker.py", "return len(self._refused) > 1", "return False")
    ],
    "pushes to the source repeat a refused login": [
        ("policy/retry.py", "FREE_REFUSED_LOGINS = 3", "FREE_REFUSED_LOGINS = 10**6")
    ],
    "a hold is announced again and again": [
        ("policy/alerts.py", "if has_ended or", "if has_ended or case.due or")
    ],
    "a restore test that could not run counts as passed": [
        ("store/restore_tests.py", 'if result.verdict == "not_run":', "if False:")
    ],
    "a mirror that has passed a restore test gets no further one": [
        (
            "policy/restore_schedule.py",
            "(interval > 0 or",
            "((interval and not record.tested_at) or",
        )
    ],
    "a repair after a restore test leaves out what the target lists": [
        (
            "sync/repair.py",
            "target = TargetObjects(reading)",
            "target = TargetObjects(reading, tips)",
        )
    ],
    "kept work relies on a target that has failed its restore test": [
        (_TARGETS, "not restore_tests.is_target_damaged(db, mirror.id)", "True")
    ],
    "a snapshot's pieces are sent as they are": [
        (
            "encrypted/keys.py",
            "return bytes(pyrage.encrypt(plain, [self._recipient]))",
            "return plain",
        )
    ],
    "a snapshot replaces a commit that someone else has added": [
        (
            "encrypted/writing/upload.py",
            "            if tip != self.tip:\n",
            """\
            if tip and tip != update.old:
                update = Update(update.name, tip, update.new)
                continue
            if tip != self.tip:\n""",
        )
    ],
    "a generation goes on after a second daemon's snapshot": [
        (
            _CHAIN,
            "    if current and not is_listed(current, tips):\n",
            """\
    if current and current.number in tips:
        current = replace(current, tip=tips[current.number])
    elif current:\n""",
        )
    ],
    "a snapshot counts as soon as it is sent": [
        (_CHAIN, "return tips.get(generation.number) == generation.tip", "return True")
    ],
    "a generation is deleted as soon as it is replaced": [
        (_CHAIN, "former.replaced_at + keep_history", "former.replaced_at")
    ],
    "a damaged generation goes on": [
        ("encrypted/writing/writer.py", "self._renews = terms.renew", "self._renews = False")
    ],
    "a hold is not announced": [("policy/alerts.py", 'else ("held", None)', "else None")],
}
