"""Gives a fork a private, writable view of some folders, with Linux's overlay file system.

What the fork and its subprocesses write there stays in memory, and vanishes when they end.
"""

import ctypes
import errno
import functools
import os
import re
import shutil
import stat
import sys
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, suppress
from typing import Any

from pytest_llmfault._clock import Patches

__tracebackhide__ = True

_CLONE_NEWNS, _CLONE_NEWUSER, _CLONE_NEWNET = 0x00020000, 0x10000000, 0x40000000
_MS_BIND, _MS_REC, _MS_PRIVATE, _MNT_DETACH = 0x1000, 0x4000, 0x40000, 2
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1

_patches = Patches()


def is_inside(path: str, folders: Iterable[str]) -> bool:
    return any(f"{path}{os.sep}".startswith(os.path.join(folder, "")) for folder in folders)


def mount_over(folders: Collection[str], kept: Collection[str] = ()) -> dict[str, int]:
    """Returns the folders that now have an overlay. The `kept` paths in them stay real.

    With each comes a descriptor of its upper folder, which holds whatever is written there.
    """
    if sys.platform != "linux":
        return {}
    try:
        _unshare_mounts()
        kept = [os.path.realpath(path) for path in kept if os.path.exists(path)]
        mount_points, working_folder = set(_mount_points()) - set(kept), os.getcwd()
    except OSError:
        return {}
    mounted: dict[str, int] = {}
    with ExitStack() as exits:
        handles = {path: _handle(path, exits) for path in kept}
        for folder in sorted(folders):
            # An overlay would hide what is mounted further down.
            hides_a_mount = any(p != folder and is_inside(p, [folder]) for p in mount_points)
            if not hides_a_mount and not is_inside(folder, mounted):
                with suppress(OSError):
                    mounted[folder] = _mount_overlay(folder)
        for path, handle in handles.items():
            if is_inside(path, mounted):
                _mount(handle, path, flags=_MS_BIND)
    os.chdir(working_folder)  # This steps from the covered folder into its overlay.
    _allow_moves_across_overlays()
    return mounted


def join(namespaces: Iterable[int]) -> None:
    """Gives the process the overlays that another has mounted, by descriptors of its namespaces."""
    working_folder = os.getcwd()
    for descriptor in namespaces:
        _call("setns", descriptor, 0)
    os.chdir(working_folder)
    _allow_moves_across_overlays()


def _allow_moves_across_overlays() -> None:
    for name, fallback in ("rename", _move), ("replace", _move), ("link", _copy):
        _patches.wrap(os, name, functools.partial(_across_overlays, fallback))


def leave_network() -> bool:
    """Gives the process a network with nothing but a loopback of its own. False if it cannot."""
    if sys.platform == "linux":
        import fcntl
        import socket
        import struct

        with suppress(OSError):
            _call("unshare", _CLONE_NEWNET)
            with socket.socket() as control:
                fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sh22x", b"lo", _IFF_UP))
            return True
    return False


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _call(function: str, *arguments: object) -> None:
    if getattr(_libc(), function)(*arguments) != 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))


def _mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    paths = os.fsencode(source), os.fsencode(target)
    _call("mount", *paths, kind.encode(), ctypes.c_ulong(flags), options.encode())


def _unshare_mounts() -> None:
    try:
        _call("unshare", _CLONE_NEWNS)
    except PermissionError:
        # A user namespace grants the right to mount. Ubuntu lets anyone create one, but then denies
        # those rights, which would leave this process without its user and group ids. So try it in
        # a forked child first.
        if (pid := os.fork()) == 0:
            try:
                _enter_user_namespace()
                os._exit(0)
            finally:
                os._exit(1)
        if os.waitpid(pid, 0)[1] != 0:
            raise
        _enter_user_namespace()
    _mount("none", "/", flags=_MS_REC | _MS_PRIVATE)


def _enter_user_namespace() -> None:
    user, group = os.geteuid(), os.getegid()
    _call("unshare", _CLONE_NEWUSER | _CLONE_NEWNS)
    maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
    for name, text in maps.items():
        with open(f"/proc/self/{name}", "w", encoding="ascii") as file:
            file.write(text)
    _mount("none", "/", flags=_MS_REC | _MS_PRIVATE)


def _mount_points() -> list[str]:
    with open("/proc/self/mountinfo", "rb") as table:
        escaped = [line.split(b" ")[4] for line in table]
    return [os.fsdecode(re.sub(rb"\\(\d{3})", lambda m: bytes([int(m[1], 8)]), p)) for p in escaped]


def _handle(path: str, exits: ExitStack) -> str:
    """A name for the path that needs no escaping, and that no later mount can cover."""
    descriptor = os.open(path, os.O_PATH)
    exits.callback(os.close, descriptor)
    return f"/proc/self/fd/{descriptor}"


def _mount_overlay(folder: str) -> int:
    real = os.stat(folder)
    with ExitStack() as exits:
        lower = _handle(folder, exits)
        _mount("tmpfs", folder, "tmpfs")  # This holds the changes, out of sight under the overlay.
        try:
            os.mkdir(upper := os.path.join(folder, "upper"))
            os.mkdir(work := os.path.join(folder, "work"))
            os.chmod(upper, stat.S_IMODE(real.st_mode))
            # Before Linux 6.6 this fails, and the overlay could not replace a folder.
            os.setxattr(work, "user.llmfault", b"")
            upper = _handle(upper, exits)
            layers = f"upperdir={upper},workdir={_handle(work, exits)}"
            _mount("overlay", folder, "overlay", options=f"lowerdir={lower},{layers},userxattr")
            return os.open(upper, os.O_RDONLY)
        except OSError:
            _call("umount2", os.fsencode(folder), _MNT_DETACH)
            raise


def _across_overlays(fallback: Callable[[str, str], None], original: Any) -> Any:
    """Wraps a rename or a link so that it falls back on copying where the overlay refuses it.

    An overlay is a separate device, and cannot rename the folders that it began with. Without the
    fallback, the application would get errors that it never gets on the real folders.
    """

    def call(src: Any, dst: Any, **options: Any) -> None:
        try:
            original(src, dst, **options)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            paths = (src, options.get("src_dir_fd")), (dst, options.get("dst_dir_fd"))
            fallback(*(_joined(path, folder) for path, folder in paths))

    return functools.partial(call)  # Like a built-in, it does not bind as a class's attribute.


def _joined(path: Any, folder: int | None) -> str:
    return os.path.join("" if folder is None else f"/proc/self/fd/{folder}", os.fsdecode(path))


def _move(source: str, target: str) -> None:
    is_folder = os.path.isdir(source) and not os.path.islink(source)
    if os.path.lexists(target):
        (os.rmdir if is_folder else os.unlink)(target)  # These fail where a rename would.
    if is_folder:
        shutil.copytree(source, target, symlinks=True)
        shutil.rmtree(source)
    else:
        _copy(source, target)
        os.unlink(source)


def _copy(source: str, target: str) -> None:
    if os.path.lexists(target):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), target)
    shutil.copy2(source, target, follow_symlinks=False)
