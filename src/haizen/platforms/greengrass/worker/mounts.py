"""Mounts folders at the paths where a function expects them, visible to that function alone."""

import ctypes
import os
from collections.abc import Mapping
from pathlib import Path

from haizen.core.errors import SetupError
from haizen.host.lifetime import die_with

_NEW_MOUNTS, _NEW_USER = 0x00020000, 0x10000000
_BIND, _RECURSIVE, _SLAVE = 0x1000, 0x4000, 0x80000


def show_at_their_destinations(mounts: Mapping[str, str], scratch: Path, base: Path) -> None:
    """Mounts each source at its destination, and must be called before any thread starts.

    `scratch` is the function's own folder, which lies within the agent's folder `base`.
    """
    wanted = {
        Path(k): Path(v).resolve()
        for k, v in sorted(mounts.items())
        if Path(k).resolve() != Path(v).resolve()
    }
    if not wanted:
        return
    try:
        _enter_a_namespace()
    except (OSError, AttributeError):
        for destination, source in wanted.items():
            _link(destination, source, base)
        return
    for number, (destination, source) in enumerate(wanted.items()):
        try:
            if not destination.exists():
                _make_room_for(destination, scratch / f"mount-{number}", source.is_dir())
            _mount(source, destination, _BIND | _RECURSIVE)
        except OSError as error:
            raise SetupError(f"cannot show {source} at {destination}: {error.strerror}") from None


def _call(function: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _mount(source: Path | str, target: Path | str, flags: int = 0, kind: bytes | None = None) -> None:
    _call("mount", os.fsencode(source), os.fsencode(target), kind, ctypes.c_ulong(flags), None)


def _enter_a_namespace() -> None:
    parent, user, group = os.getppid(), os.geteuid(), os.getegid()
    try:
        _call("unshare", _NEW_MOUNTS)
    except PermissionError:
        _try_it_in_a_copy(user, group)
        _become_the_owner(user, group)
        die_with(parent)  # Changing credentials may clear the parent-death signal.
    _mount("none", "/", _RECURSIVE | _SLAVE)


def _become_the_owner(user: int, group: int) -> None:
    _call("unshare", _NEW_USER | _NEW_MOUNTS)
    for name, text in (
        ("setgroups", "deny"),
        ("uid_map", f"{user} {user} 1"),
        ("gid_map", f"{group} {group} 1"),
    ):
        Path("/proc/self", name).write_text(text)


def _try_it_in_a_copy(user: int, group: int) -> None:
    """Tries a user namespace in a fork first. Some systems let a process enter one and then deny it
    everything, and a process cannot leave again.
    """
    if not (copy := os.fork()):
        try:
            _become_the_owner(user, group)
            _mount("none", "/", _RECURSIVE | _SLAVE)
            os._exit(0)
        finally:
            os._exit(1)
    if os.waitpid(copy, 0)[1]:
        raise PermissionError


def _make_room_for(destination: Path, stand_in: Path, is_a_folder: bool) -> None:
    """Creates a mount point. If its nearest ancestor is `/` or is not writable, that ancestor is first
    covered with a tmpfs that mirrors its entries.
    """
    ancestor = next(each for each in destination.parents if each.exists()).resolve()
    if ancestor == Path("/") or not os.access(ancestor, os.W_OK):
        stand_in.mkdir(exist_ok=True)
        _mount("tmpfs", stand_in, kind=b"tmpfs")
        for entry in list(ancestor.iterdir()):
            if entry.is_symlink():
                (stand_in / entry.name).symlink_to(entry.readlink())
            else:
                _make(stand_in / entry.name, entry.is_dir())
                _mount(entry, stand_in / entry.name, _BIND | _RECURSIVE)
        if ancestor == Path("/"):
            os.chroot(stand_in)
            os.chdir("/")
        else:
            _mount(stand_in, ancestor, _BIND | _RECURSIVE)
    _make(destination, is_a_folder)


def _make(path: Path, is_a_folder: bool) -> None:
    (path if is_a_folder else path.parent).mkdir(parents=True, exist_ok=True)
    if not is_a_folder:
        path.touch()


def _link(destination: Path, source: Path, base: Path) -> None:
    """Falls back on a symlink, visible to every process, where there are no mount namespaces."""
    # This marker records that the link is ours, since no other may be replaced.
    mark = base / "links" / str(destination).replace("/", "%")
    try:
        if destination.is_symlink() and mark.exists():
            destination.unlink()
        destination.parent.mkdir(parents=True, exist_ok=True)
        destination.symlink_to(source)
        _make(mark, is_a_folder=False)
    except OSError as error:
        if destination.resolve() != source:  # Another instance may have made the link first.
            raise SetupError(
                f"cannot show {source} at {destination}: this system allows no mount namespace, and a link "
                f"fails too ({error.strerror}). Choose a new path that this user can write"
            ) from None
