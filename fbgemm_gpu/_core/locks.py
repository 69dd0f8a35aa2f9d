"""A lock that a forked process does not inherit held, by a thread that it does not have."""

import _thread
import os

from fbgemm_gpu._weak import WeakValues

_LOCKS: "WeakValues[ForkSafeLock]" = WeakValues()


class ForkSafeLock(_thread.RLock):  # type: ignore[misc]
    """It is taken and released in C, where Ctrl-C cannot come between."""

    def __init__(self) -> None:
        _LOCKS.add(self)


def _renew_all() -> None:
    for lock in _LOCKS:
        lock._at_fork_reinit()  # type: ignore[attr-defined]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_all)
