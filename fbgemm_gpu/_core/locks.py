"""A lock that a forked process does not inherit held, by a thread that it does not have."""

import os
import threading
import weakref


class ForkSafeLock:
    """`was_abandoned` tells the child that what the lock guards may be half written."""

    def __init__(self) -> None:
        self._lock, self.was_abandoned = threading.Lock(), False
        _LOCKS.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def _renew(self) -> None:
        self.was_abandoned |= not self._lock.acquire(blocking=False)
        self._lock = threading.Lock()


_LOCKS: weakref.WeakSet[ForkSafeLock] = weakref.WeakSet()


def _renew_all() -> None:
    for lock in _LOCKS:
        lock._renew()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_all)
