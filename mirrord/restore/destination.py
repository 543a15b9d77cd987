"""The directory that a restore writes to, and the user that it acts as.

All work is done in the hidden directory WORK inside it. A new repository's files are moved out of
WORK only once it is complete, HEAD last. So no server or rule ever sees half a repository, and an
interrupted restore leaves what it has fetched for the next one.
"""

import fcntl
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress

from msgspec.structs import replace

from mirrord import users
from mirrord.control.messages import SourceView
from mirrord.errors import Failure
from mirrord.model.codes import Code
from mirrord.model.journal import HEAD, SourceTraits
from mirrord.model.outcome import Behind
from mirrord.model.refs import Refs, directories_above
from mirrord.model.source_files import SourceFiles
from mirrord.repo.identity import directory_id_at
from mirrord.repo.locate import find_git_dir, is_git_dir
from mirrord.restore import snapshot_files, source_files
from mirrord.restore.git import PARTIAL_PACKS, Repo, hash_of, matching
from mirrord.restore.report import Report, RestoreOptions
from mirrord.restore.snapshot_files import PUBLIC_MARK
from mirrord.restore.unpacking.contents import Contents
from mirrord.text import readable, shell_word

WORK = b".mirrord-restore"
# Damaged files are moved here, in a directory for each restore.
ASIDE = b"mirrord-damaged"
_PARENT_MODE = 0o755
# Parallel restores hold a lock on this nameless file while they make directories.
_MAKING_DIRECTORIES = tempfile.TemporaryFile()  # noqa: SIM115 - it lasts as long as the process
_ELSEWHERE = "Restore it to another directory with --to."
# A directory's owner, group and mode.
_Like = tuple[int, int, int]


class Destination:
    """Its methods must be called inside the block of `opened`."""

    def __init__(self, view: SourceView, options: RestoreOptions) -> None:
        resolved = os.path.realpath(options.to or view.path)
        self.in_place = resolved == os.path.realpath(view.path)
        self.path = view.path if self.in_place else find_git_dir(resolved) or resolved
        self.work = os.path.join(self.path, WORK)
        # A finished repository, while its files are being moved into `path`.
        self._ready = os.path.join(self.work, b"ready")
        self._traits = view.traits if self.in_place else _as_private_as_before(view.traits)
        if view.is_superseded:
            # Its past may have been private, or have held a secret that was dropped since.
            self._traits = replace(self._traits, marked_public=False)
        nearest = os.stat(_nearest_directory(self.path))
        if not self.in_place and nearest.st_uid == _sudo_user():
            # A copy in an administrator's own directory is theirs.
            self._traits = replace(
                self._traits, owner=nearest.st_uid, group=nearest.st_gid, mode=0o700
            )
        self._dry_run = options.dry_run
        self._view = view
        self._aside: bytes | None = None

    @property
    def existing(self) -> Repo | None:
        return Repo(self.path) if is_git_dir(self.path) or self._is_source_in_part() else None

    @property
    def is_source(self) -> bool:
        """Whether it is the very directory that mirrord has read, and not a copy or a new one."""
        return directory_id_at(self.path) == self._view.directory_id

    @property
    def is_public(self) -> bool:
        """Whether it has the public mark, or will get it."""
        if self.existing:
            return os.path.lexists(os.path.join(self.path, PUBLIC_MARK))
        return self.in_place and self._traits.marked_public

    @property
    def has_group(self) -> bool:
        """Whether it has the source's group, through which the daemon may have to read it."""
        return os.stat(self.path).st_gid == self._traits.group

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Run the block as the right user, with the directory made and locked.

        The work directory stays if the block fails. A dry run makes nothing.
        """
        traits = self._traits
        is_new = self.existing is None
        self._refuse_other_user()
        with ExitStack() as stack:
            made = not self._dry_run and self._make_directories()
            uid, gid = self._choose_user(made)
            stack.callback(os.umask, os.umask(0o077 & ~traits.mode))
            if uid != traits.owner and os.geteuid() == uid == 0 and is_new and not self._dry_run:
                stack.callback(self._hand_over)
            stack.enter_context(users.acting_as(uid, gid))
            self._refuse_other_files()
            self._refuse_publishing()
            if not self._dry_run:
                stack.callback(self._remove_if_unused, made)
                self._lock(stack)
                self._move_up()
            yield
            if not self._dry_run:
                shutil.rmtree(self.work, ignore_errors=True)

    def scratch(self) -> bytes:
        """A random path in WORK, so that a git which outlives its restore disturbs no later one."""
        return os.path.join(self.work, b"scratch-" + os.urandom(4).hex().encode())

    def set_aside(self, path: bytes, report: Report, replacement: bytes | None = None) -> None:
        """Move a damaged file to ASIDE. With a `replacement`, its path always exists."""
        if self._aside is None:
            os.makedirs(top := os.path.join(self.path, ASIDE), 0o700, exist_ok=True)
            now = time.strftime("%Y%m%dT%H%M%SZ-", time.gmtime()).encode()
            self._aside = tempfile.mkdtemp(prefix=now, dir=top)
        new_path = os.path.join(self._aside, os.path.relpath(path, self.path))
        os.makedirs(os.path.dirname(new_path), exist_ok=True)
        if replacement:
            shutil.copy2(path, new_path, follow_symlinks=False)
            shutil.move(os.fsdecode(replacement), os.fsdecode(path))
        else:
            shutil.move(os.fsdecode(path), os.fsdecode(new_path))
        report.set_aside.append(readable(new_path))

    def publish(
        self,
        repo: Repo,
        default_branch: bytes | None,
        refs: Refs,
        report: Report,
        hidden: Sequence[bytes] = (),
        snapshot: Contents | None = None,
    ) -> None:
        """Move `repo`, which is in WORK and must have exactly `refs`, to the destination.

        Refs that begin with one of `hidden` are hidden from fetches and pushes. A `snapshot` gives
        the symbolic refs and the files, apart from LFS objects, in place of mirrord's record.
        """
        traits = replace(self._traits, hash=hash_of(refs.values()) if refs else repo.hash())
        if default_branch and default_branch != repo.head_in_file():
            repo.git("symbolic-ref", "HEAD", default_branch)
        if not os.path.exists(repo.path + b"/packed-refs"):
            repo.git("pack-refs", "--all")  # the daemon takes a missing file for a loss
        if repo.refs() != refs:
            raise _failed("git does not list the refs that were restored", "Try again.")
        # A later restore reuses a clone that it finds, which must not have the files below.
        os.rename(repo.path, staged := self.scratch())
        repo = Repo(staged)
        with suppress(FileNotFoundError):
            os.rename(self.work + b"/lfs", repo.path + b"/lfs")
        if snapshot:
            for name in snapshot.symbolic.keys() - refs.keys() - {HEAD}:
                if not repo.succeeds("symbolic-ref", name, snapshot.symbolic[name]):
                    report.missing.append(Behind(readable(name), "another ref is in its way"))
            files = self._write_files_of(snapshot, repo, report, with_lfs=False).config
        else:
            files = self._recorded_files(report)
        needs = source_files.ConfigNeeds(traits, self.path, self.in_place, hidden)
        self._put_in_place(repo, files, needs, report, was_public=self._view.traits.marked_public)
        report.default_branch = readable(default_branch) if default_branch else None

    def publish_snapshot(self, snapshot: Contents, report: Report) -> None:
        """Make the new repository from all of a snapshot, with no record of the source."""
        repo = snapshot.make_repository(self.scratch())
        held = self._write_files_of(snapshot, repo, report, with_lfs=True)
        needs = source_files.ConfigNeeds(self._traits, self.path, self.in_place)
        self._put_in_place(repo, held.config, needs, report, was_public=held.has_public_mark)
        report.created = len(snapshot.refs.keys() - {HEAD})
        report.default_branch = readable(snapshot.symbolic.get(HEAD, b"")) or None

    def _put_in_place(
        self,
        repo: Repo,
        files: SourceFiles,
        needs: source_files.ConfigNeeds,
        report: Report,
        *,
        was_public: bool,
    ) -> None:
        traits = needs.traits
        source_files.write_new(repo.path, files, needs, report)
        if was_public and self.in_place and not self._view.is_superseded:
            open(os.path.join(repo.path, PUBLIC_MARK), "wb").close()
        elif was_public and self.in_place:
            command = users.command_line("touch", os.path.join(self.path, PUBLIC_MARK))
            report.notes.append(
                "It has no public mark, since this earlier state may have work that must not be "
                f"published. To make it public again: {command}"
            )
        repo.delete_files(PARTIAL_PACKS)
        if os.getegid() != traits.group:
            with suppress(PermissionError):  # the group is not one of this user's; see `has_group`
                _chown_tree(repo.path, -1, traits.group)
        os.rename(repo.path, self._ready)
        self._move_up()

    def _is_source_in_part(self) -> bool:
        """Whether it is the source itself, which has lost its HEAD or its objects."""
        has_part = any(os.path.lexists(self.path + name) for name in (b"/HEAD", b"/objects"))
        return has_part and not os.path.isdir(self._ready) and self.is_source

    def _recorded_files(self, report: Report) -> SourceFiles:
        if self._view.files is None:
            report.notes.append("mirrord has no record of its config, hooks and description.")
        elif self._gets_hooks(report):
            return self._view.files
        return SourceFiles()

    def _write_files_of(
        self, snapshot: Contents, repo: Repo, report: Report, *, with_lfs: bool
    ) -> snapshot_files.HeldBack:
        return snapshot_files.write_new(
            repo.path, snapshot, report, with_lfs=with_lfs, is_owners=self._gets_hooks(report)
        )

    def _gets_hooks(self, report: Report) -> bool:
        """Hooks and config name commands, so they go only into a repository of the same owner."""
        owner = self._traits.owner if os.geteuid() == 0 else os.geteuid()
        if owner != self._view.traits.owner:
            report.notes.append(
                "This copy has another owner, so it did not get the source's config and hooks."
            )
        return owner == self._view.traits.owner

    def _refuse_other_user(self) -> None:
        """A destination must belong to the source's owner, or to the user who asks for a copy."""
        owner, shown = self._traits.owner, readable(self.path)
        present = os.stat(self.path).st_uid if self.existing else owner
        if present != owner and (self.in_place or present not in (os.geteuid(), _sudo_user())):
            raise _failed(f"{shown} belongs to another user than the source", _ELSEWHERE)
        if os.geteuid() not in (0, present) and (self.in_place or self.existing):
            raise _failed(f"{shown} belongs to another user", "Run this as that user, or as root.")

    def _choose_user(self, is_made: bool) -> tuple[int, int]:
        if os.geteuid() != 0:
            return os.geteuid(), os.getegid()
        uid, gid = self._traits.owner, self._traits.group
        if self.existing:
            uid, gid = os.stat(self.path).st_uid, os.stat(self.path).st_gid
        above = _nearest_directory(self.path)
        if not _may(uid, gid, above, os.X_OK):
            if not self.existing and not _may(uid, gid, _last_of_roots(above), os.X_OK):
                return 0, 0  # the owner cannot get there to interfere; see `_hand_over`
            cause = f"the owner of {readable(self.path)} may not enter {readable(above)}"
            if is_made:
                os.rmdir(self.path)
            raise _failed(cause, "Restore it to a directory that they can enter, or to root's own.")
        return uid, gid

    def _make_directories(self) -> bool:
        """Make the destination and its parents. Returns whether it was missing."""
        traits, is_root = self._traits, os.geteuid() == 0
        was_missing = not os.path.lexists(self.path)
        if self.existing or not (was_missing or is_root):
            return False
        # A parent with no record gets the repository's owner and mode, unless this is a copy.
        own = traits.owner, traits.group, traits.mode | 0o700
        usual = own if self.in_place else (os.geteuid(), os.getegid(), _PARENT_MODE)
        recorded = traits.parents if self.in_place else ()
        wanted = dict(zip(directories_above(self.path), recorded, strict=False)) | {self.path: own}
        with ExitStack() as closing:
            fcntl.lockf(_MAKING_DIRECTORIES, fcntl.LOCK_EX)
            closing.callback(fcntl.lockf, _MAKING_DIRECTORIES, fcntl.LOCK_UN)
            make_directories(self.path, wanted, usual)
        return was_missing

    def _refuse_other_files(self) -> None:
        if self.existing or not os.path.lexists(self.path):
            return
        if set(os.listdir(self.path)) - {WORK, b"lost+found"} and not os.path.isdir(self._ready):
            cause = f"{readable(self.path)} has files, and is not a git repository"
            raise _failed(cause, "Move it aside, or restore to another directory with --to.")
        if not self._dry_run:
            with suppress(PermissionError):  # the group is not one of this user's
                os.chown(self.path, -1, self._traits.group)
            os.chmod(self.path, self._traits.mode | 0o700)

    def _refuse_publishing(self) -> None:
        view = self._view
        is_other = view.directory_id is not None and not self.is_source
        if is_other and self.is_public and not view.traits.marked_public:
            mark = shell_word(os.path.join(self.path, PUBLIC_MARK))
            cause = f"{readable(self.path)} is marked public, and the source was not"
            raise _failed(cause, f"Restore it elsewhere with --to, or first run: rm {mark}")

    def _lock(self, stack: ExitStack) -> None:
        directory = os.open(self.path, os.O_DIRECTORY)
        stack.callback(os.close, directory)
        try:
            fcntl.flock(directory, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _failed(f"another restore of {readable(self.path)} is running") from None
        os.makedirs(self.work, 0o700, exist_ok=True)
        self._delete_scratch()
        stack.callback(self._delete_scratch)

    def _delete_scratch(self) -> None:
        for scratch in matching(self.work, b"scratch-*"):
            shutil.rmtree(scratch, ignore_errors=True)

    def _move_up(self) -> None:
        if os.path.isdir(self._ready):
            for name in sorted(os.listdir(self._ready), key=lambda name: name == b"HEAD"):
                _move(os.path.join(self._ready, name), os.path.join(self.path, name))
            os.rmdir(self._ready)

    def _remove_if_unused(self, made: bool) -> None:
        with suppress(OSError):
            os.rmdir(self.work)
            if made:
                with users.as_invoker():
                    os.rmdir(self.path)

    def _hand_over(self) -> None:
        """Give the owner what root has made in a directory that the owner cannot reach."""
        if self.existing:
            _chown_tree(self.path, self._traits.owner, self._traits.group)


def make_directories(path: bytes, wanted: Mapping[bytes, _Like], usual: _Like) -> None:
    """Make a directory and its parents. Those that are not in `wanted` are made like `usual`.

    Other users' symbolic links are not followed, since they could lead root anywhere.
    """
    with ExitStack() as closing:
        parent = os.open(b"/", os.O_PATH)
        closing.callback(os.close, parent)
        for directory in reversed([path, *directories_above(path)]):
            like = wanted.get(directory, usual)
            parent = _enter(parent, directory, like, takes_over=directory == path)
            closing.callback(os.close, parent)


def _enter(parent: int, directory: bytes, like: _Like, *, takes_over: bool) -> int:
    """Open a directory, which is made with this owner, group and mode if it is missing.

    With `takes_over`, an empty directory of root's gets them too, as a new mount point must.
    """
    name, (uid, gid, mode), is_made = os.path.basename(directory), like, False
    with suppress(FileExistsError):
        os.mkdir(name, 0o700, dir_fd=parent)
        is_made = True
    status = os.lstat(name, dir_fd=parent)
    is_trusted_link = status.st_uid in (0, os.geteuid()) and not is_made
    flags = os.O_DIRECTORY | (0 if is_trusted_link else os.O_NOFOLLOW)
    if stat.S_ISLNK(status.st_mode) and not is_trusted_link:
        cause = f"{readable(directory)} is another user's link, and is not followed"
        raise _failed(cause, _ELSEWHERE)
    if not (is_made or (takes_over and status.st_uid == 0)):
        return os.open(name, flags | os.O_PATH, dir_fd=parent)
    opened = os.open(name, flags, dir_fd=parent)
    if is_made or not set(os.listdir(opened)) - {"lost+found"}:
        with suppress(PermissionError):  # only root can give a directory away
            os.fchown(opened, uid if os.geteuid() == 0 else -1, gid)
        os.fchmod(opened, mode)
    return opened


def _move(old: bytes, new: bytes) -> None:
    """Rename. A read-only directory, as `hooks` may be, must be writable while it is moved."""
    mode = os.lstat(old).st_mode
    is_read_only = stat.S_ISDIR(mode) and not mode & stat.S_IWUSR
    if is_read_only:
        os.chmod(old, mode | stat.S_IWUSR)
    os.rename(old, new)
    if is_read_only:
        os.chmod(new, mode)


def _chown_tree(top: bytes, uid: int, gid: int) -> None:
    for _, directories, files, parent in os.fwalk(top, topdown=False):
        for name in (*directories, *files):
            os.chown(name, uid, gid, dir_fd=parent, follow_symlinks=False)
    os.chown(top, uid, gid, follow_symlinks=False)


def _as_private_as_before(traits: SourceTraits) -> SourceTraits:
    """The traits for a copy, closed to the users whom the source's parent directories shut out."""
    mode = traits.mode
    for _, group, parent_mode in traits.parents:
        if not parent_mode & stat.S_IXOTH:
            lets_group_in = group == traits.group and parent_mode & stat.S_IXGRP
            mode &= ~0o007 if lets_group_in else ~0o077
    return replace(traits, mode=mode)


def _nearest_directory(path: bytes) -> bytes:
    """The nearest directory above `path` that exists."""
    return next(filter(os.path.isdir, directories_above(path)), b"/")


def _sudo_user() -> int | None:
    typed = os.environ.get("SUDO_UID", "")
    return int(typed) if os.getuid() == 0 and typed.isdecimal() else None


def _may(uid: int, gid: int, path: bytes, how: int) -> bool:
    with users.acting_as(uid, gid):
        return os.access(path, how, effective_ids=True)


def _last_of_roots(path: bytes) -> bytes:
    """The last directory on the way to `path` before one that root does not own."""
    last = b"/"
    for directory in reversed([path, *directories_above(path)]):
        if os.lstat(directory).st_uid != 0:
            break
        last = directory
    return last


def _failed(cause: str, hint: str = "") -> Failure:
    return Failure(Code.RESTORE_FAILED, cause, hint)
