"""The lock that gives an output file or directory one writer at a time."""

import errno
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..errors import UserError

logger = logging.getLogger(__name__)

LOCK_SUFFIX = ".selfkd_lock"

# NFS reports EBADF for an exclusive lock on a directory, which cannot be opened for writing.
_UNSUPPORTED_ERRNOS = errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EBADF
_READ_ONLY_ERRNOS = errno.EACCES, errno.EPERM, errno.EROFS

_open_descriptors: set[int] = set()


@contextmanager
def lock_output(path: str | Path, wait: bool = False) -> Iterator[list[int]]:
    """Hold an exclusive lock on the file or directory `path`, which need not exist.

    If the lock is held already, raise UserError, or block if `wait` is true. The kernel releases
    the lock when the process ends, and forked children do not inherit it. On a file system
    without locks, log a warning and continue. Pipes and devices are not locked.

    Creates the parent of `path`. Yields the locked descriptors: a subprocess that is given
    duplicates of them shares the lock.
    """
    resolved = Path(os.path.realpath(path))
    if Path(path).exists() and not (resolved.is_file() or resolved.is_dir()):
        yield []
        return
    resolved.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        # An atomic write replaces the output's inode, so the lock is on a sibling file. A
        # directory is locked itself too: as a mount point, its parent is read-only or not shared.
        lock_file = resolved.parent / f".{resolved.name}{LOCK_SUFFIX}"
        locks = [stack.enter_context(_lock_file(lock_file, path, wait))]
        if resolved.is_dir():
            descriptor = stack.enter_context(_open_descriptor(resolved, os.O_RDONLY))
            locks.append(descriptor if _acquire_lock(descriptor, path, wait) else None)
        descriptors = [descriptor for descriptor in locks if descriptor is not None]
        if not descriptors:
            logger.warning("cannot lock %s; a second command writing it will go undetected", path)
        yield descriptors


@contextmanager
def _lock_file(lock_file: Path, output: str | Path, wait: bool) -> Iterator[int | None]:
    """Yield the locked descriptor of `lock_file`, or None if it cannot be created or locked."""
    owner_pid = os.getpid()
    while True:
        with ExitStack() as stack:
            try:
                flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
                descriptor = stack.enter_context(_open_descriptor(lock_file, flags))
            except OSError as error:
                if error.errno in _READ_ONLY_ERRNOS:
                    break
                raise
            is_locked = _acquire_lock(descriptor, output, wait)
            if is_locked and not _is_linked(descriptor, lock_file):
                continue  # The previous holder deleted the file after this process opened it.
            try:
                yield descriptor if is_locked else None
            finally:
                if os.getpid() == owner_pid:
                    with suppress(OSError):
                        lock_file.unlink()
            return
    yield None


def _acquire_lock(descriptor: int, output: str | Path, wait: bool) -> bool:
    """Lock `descriptor`. Return False if locks are unavailable."""
    try:
        # Unlike FileLock, this never falls back to a marker file, which a killed process leaves.
        from filelock import lock_descriptor
    except ImportError:  # --user-dir without installation: torch accepts any version of filelock.
        logger.warning("locking requires filelock >= 3.30; run `pip install --upgrade filelock`")
        return False
    try:
        if lock_descriptor(descriptor, blocking=False):
            return True
        if not wait:
            raise UserError(
                f"another process is writing {output}; wait for it to end, or choose another path"
            )
        logger.info("waiting for another command that is working in %s", output)
        return lock_descriptor(descriptor)
    except OSError as error:
        if error.errno in _UNSUPPORTED_ERRNOS:
            return False
        raise


def _is_linked(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


@contextmanager
def _open_descriptor(path: Path, flags: int) -> Iterator[int]:
    owner_pid, descriptor = os.getpid(), os.open(path, flags, 0o666)
    _open_descriptors.add(descriptor)
    try:
        yield descriptor
    finally:
        if os.getpid() == owner_pid:
            _open_descriptors.remove(descriptor)
            os.close(descriptor)


def _close_inherited_descriptors() -> None:
    """Keep a forked child, such as a data loader's worker, from holding a dead parent's lock."""
    while _open_descriptors:
        os.close(_open_descriptors.pop())


os.register_at_fork(after_in_child=_close_inherited_descriptors)
