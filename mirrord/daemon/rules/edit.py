"""Writes what the rules have planned, inside one transaction."""

import functools
from collections.abc import Mapping, Sequence
from typing import Self

from msgspec.structs import replace

from mirrord import tally
from mirrord.control.messages import MirrorChanges
from mirrord.daemon.admin import named_credentials, recovery_keys
from mirrord.daemon.admin.edits import Edit
from mirrord.daemon.admin.mirror_options import OpenCredential, validate
from mirrord.daemon.admin.rekey import check_key
from mirrord.errors import Failure
from mirrord.model.mirror import Mirror, Repository, Rule
from mirrord.model.outcome import Problem
from mirrord.policy import identity
from mirrord.policy.net.url import parse_url
from mirrord.policy.rules import Placement
from mirrord.repo.identity import Found
from mirrord.store import disabled_rules, ledgers, mirrors
from mirrord.store.recovery_keys import of_rules
from mirrord.transport.ssh import keys
from mirrord.vault import SecretKey


class Outdated(Exception):
    """The mirrors have changed since the plan was made, so it must be made again."""


class RuleEdit:
    def __init__(
        self,
        edit: Edit,
        ruleset: Sequence[Rule],
        roots: Mapping[str, bytes],
        found: Mapping[bytes, Found | None],
    ) -> None:
        """`found` has, by path, the repositories that will get a mirror."""
        # The result of each placement.
        self.done: dict[Placement, Placement] = {}
        # The credentials that got a new token, each with its number of mirrors.
        self.renewed_credentials: dict[str, int] = {}
        self.unstored_tokens: dict[Rule, str] = {}
        self.token_problems: list[Problem] = []
        # By the value of a rule's `recovery_key`: the stored key's recipient.
        self._recipients: dict[str, str] = {}
        self._edit = edit
        self._rules = {rule.name: rule for rule in ruleset}
        self._roots = roots
        self._found = found
        self._open_credential = functools.cache(
            functools.partial(named_credentials.open_credential, edit.db, edit.key)
        )
        self._disabled = disabled_rules.load(edit.db)
        self._check_key = functools.cache(functools.partial(check_key, edit.db, edit.key))

    def write(self, due: Sequence[Placement], tokens: Mapping[Rule, str], is_reload: bool) -> Self:
        """Store the tokens and carry out the placements. One that fails becomes a refusal."""
        for rule, token in tokens.items():
            self._store_token(rule, token, is_reload)
        self._store_recovery_keys()
        for placement in tally.each(due, "mirrors written"):
            old = self._present_mirror(placement)
            try:
                with mirrors.all_or_nothing(self._edit.db):
                    self.done[placement] = self._carry_out(placement, old)
            except Failure as failure:
                reason = failure.problem.message
                self.done[placement] = replace(placement, action="refuse", reason=reason)
                if old and not old.retired:
                    # The mirror must not sync with options that its rule no longer has.
                    self._edit.update(old, replace(old, retired=True))
        return self

    def _store_token(self, rule: Rule, token: str, is_reload: bool) -> None:
        try:
            users = named_credentials.ensure_token(self._edit, rule, token, is_reload=is_reload)
            if users is not None:
                self.renewed_credentials[rule.credential or ""] = users
        except Failure as failure:
            self.unstored_tokens[rule] = token
            self.token_problems.append(failure.problem)

    def _store_recovery_keys(self) -> None:
        """Seal the keys that are in the rules' files, so that the files may be taken away."""
        self._recipients = of_rules(self._edit.db)
        for rule in self._rules.values():
            if rule.recovery_key and rule.key_in_file:
                name, identity = rule.recovery_key, rule.key_in_file.identity
                # No mirror may get the key that the file had before.
                self._recipients.pop(name, None)
                try:
                    self._check_key()
                    recipient = recovery_keys.store_for_rules(self._edit, identity, name)
                    self._recipients[name] = recipient
                except Failure as failure:
                    self.token_problems.append(failure.problem)

    def _present_mirror(self, placement: Placement) -> Mirror | None:
        if (planned := placement.mirror) is None:
            return None
        present = mirrors.get(self._edit.db, planned.id)
        if present is None or _place_of(present) != _place_of(planned):
            raise Outdated
        return present

    def _carry_out(self, placement: Placement, old: Mirror | None) -> Placement:
        edit, found = self._edit, self._found.get(placement.repo)
        if old and placement.action == "retire":
            # `moved_from` on a retired mirror says that the move has retired it, and not the rule.
            moved_from = None if old.enabled else old.moved_from
            edit.update(old, replace(old, retired=True, moved_from=moved_from))
            return placement
        if not found and not (old and old.repo.path == placement.repo):
            return replace(placement, action="none", reason="it has just gone", mirror=None)
        self._check_key()
        rule = self._rules[placement.rule]
        given = _changes_for(rule, placement.url or "", old)
        named = self._open_credential(given.credential) if given.credential else None
        recipient = self._recipients.get(rule.recovery_key or "")
        checked = validate(given, old, named, edit.new_ssh_key, recipient)
        if old is None:
            assert found
            # Renaming a repository must not undo `mirrorctl disable`.
            enabled = not mirrors.was_disabled_before_move(edit.db, placement.repo, rule.name)
            enabled &= rule.name not in self._disabled

            def build(mirror_id: int, repo: Repository) -> Mirror:
                built = checked.build(mirror_id, repo, edit.key)
                return replace(built, rule=rule.name, enabled=enabled, by_admin=bool(recipient))

            mirror = edit.add(found, build)
            return replace(placement, mirror=mirror)
        new = checked.build(old.id, old.repo, edit.key, old)
        new = replace(new, rule=rule.name, retired=False, by_admin=bool(recipient))
        if rule.name in self._disabled and (old.retired or old.rule != rule.name):
            new = replace(new, enabled=False)
        if found and old.repo.path != placement.repo:
            new = self._hand_over(new, found, self._roots[rule.name])
        edit.update(old, new)
        return placement

    def _hand_over(self, mirror: Mirror, found: Found, root: bytes) -> Mirror:
        """Give a mirror to the repository for which the rule now yields the mirror's target.

        It is a different repository, so the mirror is held. But if the rule's root has changed,
        the repository may be a copy on a new disk, and the next attempt compares the histories.
        """
        if mirror.moved_from or mirror.repo.path.startswith(root + b"/"):
            ledgers.set_directory_id(self._edit.db, mirror.id, identity.OTHER_REPOSITORY)
        return replace(self._edit.relocate(mirror, found), moved_from=None)


def unstored_mirror(
    rule: Rule, path: bytes, url: str, named: OpenCredential | None, key: SecretKey
) -> Mirror:
    """The mirror that the rule would make, only for logging in. No stored mirror has its id, 0."""
    given = _changes_for(rule, url, None)
    checked = validate(given, None, named, keys.generate_key, rule.recovery_key)
    return replace(checked.build(0, Repository(0, path, 0, 0), key), rule=rule.name)


def _place_of(mirror: Mirror) -> object:
    return mirror.repo.path, mirror.url, mirror.rule, mirror.retired


def _changes_for(rule: Rule, url: str, old: Mirror | None) -> MirrorChanges:
    """What `mirrorctl add` or `set` would be given, to make the mirror as the rule describes it.

    An unchanged credential is left out, so that the mirror remembers that it has worked.
    """
    same = old and (old.credential, parse_url(old.url).origin) == (
        rule.credential,
        parse_url(url).origin,
    )
    cert_alone = rule.credential is None and rule.client_cert is not None
    own_key = not (rule.credential or cert_alone) and bool(old and old.credential)
    return MirrorChanges(
        url=url,
        credential=None if same else rule.credential,
        key_type=rule.key_type if own_key or not old else None,
        new_key=own_key,
        host_key=rule.host_key,
        token="" if cert_alone else None,
        client_cert=rule.client_cert.pem if rule.client_cert else "",
        options=rule.options,
    )
